#pragma once

#include <memory>
#include <optional>
#include <string>

#include "bellwire/connection.h"

namespace bellwire {

// One simulator's numbered step messages, on a stream that is reopened whenever it breaks.
class StepStream {
 public:
  StepStream(std::shared_ptr<Connection> connection, std::string run, Mode mode,
             std::optional<v1::Space> action_space);
  // Tells the server that the simulator has left, and waits up to two seconds for its answer.
  ~StepStream();

  v1::StepResponse Send(v1::StepRequest request);

 private:
  grpc::Status Exchange(const v1::StepRequest& request, v1::StepResponse* reply);

  const std::shared_ptr<Connection> connection_;
  const std::string run_;
  const Mode mode_;
  // Requests identify the run by its action space until a reply gives its id, and then by that id.
  const std::optional<v1::Space> action_space_;
  std::string run_id_;
  std::string simulator_id_ = NewId();
  uint64_t sequence_ = 1;
  std::unique_ptr<grpc::ClientContext> context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::StepRequest, v1::StepResponse>> call_;
};

}  // namespace bellwire
