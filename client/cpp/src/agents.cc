#include "bellwire/agents.h"

#include "bellwire/error.h"
#include "columns.h"
#include "stream.h"

namespace bellwire {

Agents::Agents(std::shared_ptr<Connection> connection, const std::string& run, Mode mode,
               std::optional<v1::Space> action_space)
    : stream_(std::make_unique<StepStream>(std::move(connection), run, mode, std::move(action_space))) {}
Agents::Agents(Agents&&) noexcept = default;
Agents& Agents::operator=(Agents&&) noexcept = default;
Agents::~Agents() = default;

Tensor Agents::Reset(std::size_t count, Tensor observations, Extras extras) {
  return Step(std::vector<Kind>(count, Kind::kFirst), std::move(observations), {}, std::move(extras));
}

Tensor Agents::Step(const std::vector<Kind>& kinds, Tensor observations, Tensor rewards, Extras extras) {
  if (!stream_) throw Error(grpc::FAILED_PRECONDITION, "these agents are closed; open new ones");
  v1::StepRequest request;
  *request.mutable_kinds() = Tensor(kinds).message();
  BELLWIRE_PUT(request, observations, observations);
  BELLWIRE_PUT(request, rewards, rewards);
  BELLWIRE_PUT(request, agent_ids, extras.agent_ids);
  BELLWIRE_PUT(request, masks, extras.masks);
  BELLWIRE_PUT(request, intrinsic_rewards, extras.intrinsic_rewards);
  BELLWIRE_PUT(request, taken_actions, extras.taken_actions);
  BELLWIRE_PUT(request, overridden, extras.overridden);
  BELLWIRE_PUT(request, taken_log_probs, extras.taken_log_probs);
  v1::StepResponse reply = stream_->Send(std::move(request));
  version_ = reply.version();
  log_probs_ = Take(reply.mutable_log_probs());
  return Take(reply.mutable_actions());
}

void Agents::Close() { stream_.reset(); }

Tensor Agent::Reset(Tensor observation, Extras extras) {
  return agents_.Reset(1, std::move(observation), std::move(extras));
}

Tensor Agent::Step(Tensor observation, double reward, bool terminated, bool truncated, Extras extras) {
  const Kind kind = terminated ? Kind::kTerminated : truncated ? Kind::kTruncated : Kind::kMid;
  Tensor action = agents_.Step({kind}, std::move(observation), reward, std::move(extras));
  return kind == Kind::kMid ? std::move(action) : Tensor();
}

}  // namespace bellwire
