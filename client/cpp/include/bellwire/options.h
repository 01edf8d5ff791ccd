#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace bellwire {

// How to reach a server.
struct Options {
  std::string token;
  // If unset, TLS is used when there is a `certificate`, or a token that is to go to another machine.
  std::optional<bool> tls;
  // The path of a PEM certificate to trust in place of the system's.
  std::string certificate;
  // The name in the server's certificate, if that is not the address.
  std::string server_name;
  // How long a call waits for a server that has gone away.
  std::chrono::milliseconds patience = std::chrono::seconds(30);
};

// How a simulator takes part in a run.
struct Mode {
  // The simulator never waits for the learner.
  bool realtime = false;
  // The agents act greedily, and the run does not learn from their steps.
  bool evaluate = false;
  // With `evaluate`, the arm that acts. 0 exploits.
  uint32_t arm = 0;
  // The name or the version of a checkpoint that is to act. It implies `evaluate`.
  std::string checkpoint = {};
};

}  // namespace bellwire
