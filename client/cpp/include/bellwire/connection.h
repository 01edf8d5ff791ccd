// The channel to a server, and the one place where calls are retried and failures translated.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <tuple>

#include "bellwire/options.h"
#include "bellwire/v1/learning_service.grpc.pb.h"
#include "bellwire/v1/query_service.grpc.pb.h"
#include "bellwire/v1/run_service.grpc.pb.h"

namespace bellwire {

// Returns a random id for a simulator or a request.
std::string NewId();

// Whether only this machine can reach the address.
bool IsLocal(const std::string& address);

class Connection {
 public:
  Connection(const std::string& address, const Options& options);

  // Makes any unary call, with the token and with retries: Call(&v1::RunService::Stub::ListRuns, request).
  template <typename Stub, typename Request, typename Reply>
  Reply Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Reply*),
             const Request& request) {
    Reply reply;
    Retry([&] { return (stub<Stub>().*method)(NewContext().get(), request, &reply); });
    return reply;
  }

  // A generated stub. Its calls carry the token only if their context is from NewContext.
  template <typename Stub>
  Stub& stub() {
    return std::get<Stub>(stubs_);
  }
  std::unique_ptr<grpc::ClientContext> NewContext() const;

  // Repeats `attempt` until the server answers or patience runs out. Throws Error unless it ends in OK.
  void Retry(const std::function<grpc::Status()>& attempt);

 private:
  const std::string address_;
  const std::string token_;
  const std::chrono::milliseconds patience_;
  const std::shared_ptr<grpc::Channel> channel_;
  std::tuple<v1::RunService::Stub, v1::LearningService::Stub, v1::QueryService::Stub> stubs_;
  std::atomic<bool> reached_ = false;
};

}  // namespace bellwire
