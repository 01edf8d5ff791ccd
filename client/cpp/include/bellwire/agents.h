// Steps many agents in one message, or one agent with plain numbers.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bellwire/options.h"
#include "bellwire/tensor.h"
#include "bellwire/v1/learning_service.pb.h"

namespace bellwire {

class Connection;
class StepStream;

// Where in its episode an agent is.
enum class Kind : uint8_t {
  kFirst = v1::STEP_KIND_FIRST,
  kMid = v1::STEP_KIND_MID,
  // The episode has no future.
  kTerminated = v1::STEP_KIND_TERMINATED,
  // The episode was stopped, by a time limit say. Learning bootstraps from this observation.
  kTruncated = v1::STEP_KIND_TRUNCATED,
};

// The optional columns of a step, as StepRequest in the contract describes them.
struct Extras {
  // Integers that name the agents: 0, 1, 2... if left out.
  Tensor agent_ids;
  // True where an action is allowed.
  Tensor masks;
  Tensor intrinsic_rewards;
  // What agents did in place of their last actions, in the rows where `overridden` is true, or in all.
  Tensor taken_actions;
  Tensor overridden;
  Tensor taken_log_probs;
};

// The agents of one simulator, for one thread at a time. Each tensor has a row for each agent.
class Agents {
 public:
  // With an `action_space`, a run of that name that has another refuses the first step.
  Agents(std::shared_ptr<Connection> connection, const std::string& run, Mode mode,
         std::optional<v1::Space> action_space = {});
  Agents(Agents&&) noexcept;
  Agents& operator=(Agents&&) noexcept;
  ~Agents();

  // Begins an episode for each of `count` agents, and returns their actions.
  Tensor Reset(std::size_t count, Tensor observations, Extras extras = {});
  // Reports what followed each agent's last action, and returns the next ones. Ignore the actions of
  // rows that end an episode.
  Tensor Step(const std::vector<Kind>& kinds, Tensor observations, Tensor rewards, Extras extras = {});
  // Leaves the run, as destruction does. Open episodes are cut, and bootstrap.
  void Close();

  // The version that chose the latest actions, and their log-probabilities.
  uint64_t version() const { return version_; }
  const Tensor& log_probs() const { return log_probs_; }

 private:
  std::unique_ptr<StepStream> stream_;
  uint64_t version_ = 0;
  Tensor log_probs_;
};

// A simulator with one agent.
class Agent {
 public:
  explicit Agent(Agents agents) : agents_(std::move(agents)) {}

  // Begins an episode, and returns its first action.
  Tensor Reset(Tensor observation, Extras extras = {});
  // Reports what followed the last action, and returns the next, which is empty at the episode's end.
  Tensor Step(Tensor observation, double reward, bool terminated = false, bool truncated = false,
              Extras extras = {});
  void Close() { agents_.Close(); }

  uint64_t version() const { return agents_.version(); }
  double log_prob() const { return agents_.log_probs().Scalar(); }

 private:
  Agents agents_;
};

}  // namespace bellwire
