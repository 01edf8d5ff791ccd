#include "bellwire/client.h"

#include "bellwire/connection.h"
#include "columns.h"

namespace bellwire {
namespace {

template <typename Request>
Request Query(const std::string& run, Tensor observations, Question question) {
  Request request;
  request.set_run(run);
  BELLWIRE_PUT(request, observations, observations);
  BELLWIRE_PUT(request, masks, question.masks);
  BELLWIRE_PUT(request, states, question.states);
  BELLWIRE_PUT(request, lengths, question.lengths);
  request.set_arm(question.arm);
  request.set_checkpoint(question.checkpoint);
  return request;
}

}  // namespace

Client::Client(const std::string& address, const Options& options)
    : connection_(std::make_shared<Connection>(address, options)) {}

Run Client::CreateRun(const std::string& name, const Space& observations, const Space& actions,
                      const Settings& settings) const {
  v1::CreateRunRequest request;
  request.set_name(name);
  *request.mutable_observation_space() = observations;
  *request.mutable_action_space() = actions;
  *request.mutable_settings() = settings;
  connection_->Call(&v1::RunService::Stub::CreateRun, request);
  return Run(connection_, name, actions);
}

Run Client::FindRun(const std::string& name) const {
  return Run(connection_, name, Run(connection_, name).Info().action_space());
}

v1::Run Run::Info() const {
  v1::GetRunRequest request;
  request.set_run(name_);
  return connection_->Call(&v1::RunService::Stub::GetRun, request).run();
}

Values Run::GetValues(Tensor observations, Question question, Tensor actions) const {
  auto request = Query<v1::GetValuesRequest>(name_, std::move(observations), std::move(question));
  BELLWIRE_PUT(request, actions, actions);
  auto reply = connection_->Call(&v1::QueryService::Stub::GetValues, request);
  return {reply.version(),
          Take(reply.mutable_v()),
          Take(reply.mutable_q()),
          Take(reply.mutable_advantages()),
          Take(reply.mutable_extrinsic_v()),
          Take(reply.mutable_intrinsic_v()),
          Take(reply.mutable_extrinsic_q()),
          Take(reply.mutable_intrinsic_q()),
          Take(reply.mutable_states())};
}

Policy Run::GetPolicy(Tensor observations, Question question) const {
  const auto request = Query<v1::GetPolicyRequest>(name_, std::move(observations), std::move(question));
  auto reply = connection_->Call(&v1::QueryService::Stub::GetPolicy, request);
  return {reply.version(),
          Take(reply.mutable_actions()),
          Take(reply.mutable_probs()),
          Take(reply.mutable_mean()),
          Take(reply.mutable_std()),
          Take(reply.mutable_states())};
}

uint64_t Run::Send(Trajectories given, std::optional<uint64_t> version) const {
  v1::Experience experience;
  v1::Trajectories& message = *experience.mutable_trajectories();
  *message.mutable_endings() = Tensor(given.endings).message();
  BELLWIRE_PUT(message, lengths, given.lengths);
  BELLWIRE_PUT(message, observations, given.observations);
  BELLWIRE_PUT(message, actions, given.actions);
  BELLWIRE_PUT(message, rewards, given.rewards);
  BELLWIRE_PUT(message, log_probs, given.log_probs);
  BELLWIRE_PUT(message, masks, given.masks);
  BELLWIRE_PUT(message, intrinsic_rewards, given.intrinsic_rewards);
  for (const std::string& episode : given.episodes) message.add_episodes(episode);
  return Upload(std::move(experience), version);
}

uint64_t Run::Send(Transitions given, std::optional<uint64_t> version) const {
  v1::Experience experience;
  v1::Transitions& message = *experience.mutable_transitions();
  BELLWIRE_PUT(message, observations, given.observations);
  BELLWIRE_PUT(message, actions, given.actions);
  BELLWIRE_PUT(message, next_observations, given.next_observations);
  BELLWIRE_PUT(message, rewards, given.rewards);
  BELLWIRE_PUT(message, terminated, given.terminated);
  BELLWIRE_PUT(message, log_probs, given.log_probs);
  BELLWIRE_PUT(message, intrinsic_rewards, given.intrinsic_rewards);
  BELLWIRE_PUT(message, masks, given.masks);
  BELLWIRE_PUT(message, next_masks, given.next_masks);
  return Upload(std::move(experience), version);
}

uint64_t Run::Upload(v1::Experience experience, std::optional<uint64_t> version) const {
  v1::SendTrajectoriesRequest request;
  request.set_run(name_);
  // Every attempt has this id, so the upload counts once.
  request.set_request_id(NewId());
  *request.mutable_experience() = std::move(experience);
  if (version) request.set_version(*version);
  v1::SendTrajectoriesResponse reply;
  connection_->Retry([&] {
    const auto context = connection_->NewContext();
    const auto call = connection_->stub<v1::LearningService::Stub>().SendTrajectories(context.get());
    call->WriteLast(request, {});
    const bool answered = call->Read(&reply);
    const grpc::Status status = call->Finish();
    if (answered) return grpc::Status::OK;
    return status.ok() ? grpc::Status(grpc::UNAVAILABLE, "the stream ended without a reply") : status;
  });
  return reply.transitions();
}

}  // namespace bellwire
