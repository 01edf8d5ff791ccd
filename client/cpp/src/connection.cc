#include "bellwire/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <random>
#include <regex>
#include <sstream>
#include <thread>

#include "bellwire/error.h"

namespace bellwire {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxMessageBytes = 256 << 20;
// The wait is short if the server has never answered, because the address is then probably wrong.
constexpr std::chrono::milliseconds kFirstPatience = 2s;

// gRPC aborts the process on metadata that is not printable.
std::string CleanToken(std::string token) {
  token.erase(token.find_last_not_of(" \t\r\n") + 1);
  if (std::any_of(token.begin(), token.end(), [](char c) { return c < ' ' || c > '~'; })) {
    throw Error(grpc::INVALID_ARGUMENT, "a token must be printable ASCII text");
  }
  return token;
}

std::shared_ptr<grpc::ChannelCredentials> Credentials(const std::string& address, const Options& options) {
  // TLS is the default when a token would leave this machine.
  const bool needed = !options.certificate.empty() || (!options.token.empty() && !IsLocal(address));
  if (!options.tls.value_or(needed)) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions tls;
  if (!options.certificate.empty()) {
    std::ostringstream text;
    if (!(text << std::ifstream(options.certificate).rdbuf())) {
      throw Error(grpc::INVALID_ARGUMENT, "cannot read " + options.certificate +
                                              "; certificate must be the path of a PEM certificate");
    }
    tls.pem_root_certs = text.str();
  }
  return grpc::SslCredentials(tls);
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const Options& options) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxSendMessageSize(kMaxMessageBytes);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // With a shared pool, a new client would inherit the back-off of an earlier one to the same address.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Calls have no deadline, as an update may be long. Pings find a server that has gone silent.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (!options.server_name.empty()) arguments.SetSslTargetNameOverride(options.server_name);
  return grpc::CreateCustomChannel(address, Credentials(address, options), arguments);
}

}  // namespace

std::string NewId() {
  std::random_device random;
  std::ostringstream id;
  id << std::hex << random() << '-' << random() << '-' << random() << '-' << random();
  return id.str();
}

bool IsLocal(const std::string& address) {
  static const std::regex local(
      R"(unix:.*|(localhost|\[::1\]|127(\.(25[0-5]|(2[0-4]|1\d|[1-9])?\d)){3}):\d+)");
  return std::regex_match(address, local);
}

Connection::Connection(const std::string& address, const Options& options)
    : address_(address),
      token_(CleanToken(options.token)),
      patience_(options.patience),
      channel_(OpenChannel(address, options)),
      stubs_(channel_, channel_, channel_) {}

std::unique_ptr<grpc::ClientContext> Connection::NewContext() const {
  auto context = std::make_unique<grpc::ClientContext>();
  if (!token_.empty()) context->AddMetadata("authorization", "Bearer " + token_);
  return context;
}

void Connection::Retry(const std::function<grpc::Status()>& attempt) {
  std::optional<std::chrono::steady_clock::time_point> deadline;
  while (true) {
    const grpc::Status status = attempt();
    // A server that is stopping cancels the calls that it will not finish.
    if (status.error_code() != grpc::UNAVAILABLE && status.error_code() != grpc::CANCELLED) {
      reached_ = true;
      if (status.ok()) return;
      throw Error(status.error_code(), status.error_message());
    }
    const auto now = std::chrono::steady_clock::now();
    if (!deadline) {
      deadline = now + (reached_ ? patience_ : std::min(patience_, kFirstPatience));
    } else if (now < *deadline) {
      // A channel reconnects promptly only while someone waits on it.
      channel_->WaitForConnected(std::chrono::system_clock::now() + 100ms);
      std::this_thread::sleep_until(now + 100ms);
    } else {
      const char* hint = reached_ ? "" : " (check the address, and whether it needs TLS)";
      throw Error(grpc::UNAVAILABLE,
                  "the server at " + address_ + " is unavailable" + hint + ": " + status.error_message());
    }
  }
}

}  // namespace bellwire
