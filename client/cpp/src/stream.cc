#include "stream.h"

#include "bellwire/error.h"

namespace bellwire {
namespace {

bool IsRefusal(grpc::StatusCode code) {
  return code == grpc::INVALID_ARGUMENT || code == grpc::FAILED_PRECONDITION ||
         code == grpc::RESOURCE_EXHAUSTED || code == grpc::NOT_FOUND;
}

}  // namespace

StepStream::StepStream(std::shared_ptr<Connection> connection, std::string run, Mode mode,
                       std::optional<v1::Space> action_space)
    : connection_(std::move(connection)),
      run_(std::move(run)),
      mode_(std::move(mode)),
      action_space_(std::move(action_space)) {}

StepStream::~StepStream() {
  if (call_) {
    context_->TryCancel();
    call_->Finish();
  }
  if (sequence_ == 1) return;
  v1::StepRequest request;
  request.set_run(run_);
  request.set_run_id(run_id_);
  request.set_simulator_id(simulator_id_);
  request.set_leave(true);
  const auto context = connection_->NewContext();
  context->set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(2));
  // A failure is harmless, because the server drops a simulator that is silent for long.
  v1::StepResponse reply;
  connection_->stub<v1::LearningService::Stub>().Step(context.get(), request, &reply);
}

v1::StepResponse StepStream::Send(v1::StepRequest request) {
  request.set_run(run_);
  request.set_run_id(run_id_);
  if (run_id_.empty() && action_space_) *request.mutable_action_space() = *action_space_;
  request.set_simulator_id(simulator_id_);
  request.set_sequence(sequence_);
  request.set_realtime(mode_.realtime);
  request.set_evaluate(mode_.evaluate);
  request.set_arm(mode_.arm);
  request.set_checkpoint(mode_.checkpoint);
  v1::StepResponse reply;
  try {
    connection_->Retry([&] { return Exchange(request, &reply); });
  } catch (const Error& error) {
    // The server may have applied this step, and would take the next one for a retry of it.
    // With a new simulator id, the episodes continue as they do after a server's restart.
    if (!IsRefusal(error.code())) simulator_id_ = NewId();
    throw;
  }
  ++sequence_;
  if (run_id_.empty()) run_id_ = reply.run_id();
  return reply;
}

grpc::Status StepStream::Exchange(const v1::StepRequest& request, v1::StepResponse* reply) {
  if (!call_) {
    context_ = connection_->NewContext();
    call_ = connection_->stub<v1::LearningService::Stub>().StepStream(context_.get());
  }
  if (call_->Write(request) && call_->Read(reply)) return grpc::Status::OK;
  const grpc::Status status = call_->Finish();
  call_.reset();
  return status.ok() ? grpc::Status(grpc::UNAVAILABLE, "the stream ended without a reply") : status;
}

}  // namespace bellwire
