// The client of a server, and handles on its runs.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bellwire/agents.h"
#include "bellwire/options.h"
#include "bellwire/spaces.h"
#include "bellwire/tensor.h"
#include "bellwire/v1/run_service.pb.h"

namespace bellwire {

using v1::Settings;

// Trajectories laid end to end, as the contract describes them. Each has one more observation and mask
// than it has actions. Those from `log_probs` on are optional.
struct Trajectories {
  Tensor lengths;
  std::vector<Kind> endings;
  Tensor observations, actions, rewards;
  Tensor log_probs, masks, intrinsic_rewards;
  std::vector<std::string> episodes;
};

// Transitions that have no order. Those from `log_probs` on are optional.
struct Transitions {
  Tensor observations, actions, next_observations, rewards, terminated;
  Tensor log_probs, intrinsic_rewards, masks, next_masks;
};

// The optional parts of a query.
struct Question {
  // True where an action is allowed.
  Tensor masks = {};
  // A run with memory goes on from the `states` of an earlier answer, or takes histories of these `lengths`.
  Tensor states = {}, lengths = {};
  uint32_t arm = 0;
  // The name or the version of a checkpoint to ask, in place of the version that is acting.
  std::string checkpoint = {};
};

// The critic's estimates, in the units of the rewards. What the run does not have is empty.
struct Values {
  uint64_t version;
  Tensor v, q, advantages;
  Tensor extrinsic_v, intrinsic_v, extrinsic_q, intrinsic_q;
  Tensor states;
};

// The greedy actions, with the probabilities of integer ones and the normal distribution of the others.
struct Policy {
  uint64_t version;
  Tensor actions, probs, mean, stddev;
  Tensor states;
};

// A handle on a run. Threads may share it, and it keeps its connection open.
class Run {
 public:
  Run(std::shared_ptr<Connection> connection, std::string name, std::optional<Space> action_space = {})
      : connection_(std::move(connection)), name_(std::move(name)), action_space_(std::move(action_space)) {}

  const std::string& name() const { return name_; }

  Agents OpenAgents(Mode mode = {}) const { return Agents(connection_, name_, mode, action_space_); }
  Agent OpenAgent(Mode mode = {}) const { return Agent(OpenAgents(mode)); }

  // Adds the experience to the run, all or nothing, and returns its number of transitions.
  // If one of this run's versions chose the actions, `version` says which.
  uint64_t Send(Trajectories trajectories, std::optional<uint64_t> version = {}) const;
  uint64_t Send(Transitions transitions, std::optional<uint64_t> version = {}) const;

  // A Q critic over Box actions gives `q` for the `actions` that are passed.
  Values GetValues(Tensor observations, Question question = {}, Tensor actions = {}) const;
  Policy GetPolicy(Tensor observations, Question question = {}) const;
  // The run's spaces, settings and progress.
  v1::Run Info() const;

 private:
  uint64_t Upload(v1::Experience experience, std::optional<uint64_t> version) const;

  std::shared_ptr<Connection> connection_;
  std::string name_;
  std::optional<Space> action_space_;
};

// One connection, which threads may share.
class Client {
 public:
  // The address is HOST:PORT or unix:PATH. Nothing is sent until the first call.
  explicit Client(const std::string& address, const Options& options = {});

  Run CreateRun(const std::string& name, const Space& observations, const Space& actions,
                const Settings& settings = {}) const;
  Run FindRun(const std::string& name) const;

  // For the rest of the contract. Include bellwire/connection.h to use it.
  Connection& connection() const { return *connection_; }

 private:
  std::shared_ptr<Connection> connection_;
};

}  // namespace bellwire
