"""What the rules that learn only values share: reading the critic, and defaults for their models."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bellwire_server.experience.tape import Tape
from bellwire_server.models.model import Model
from bellwire_server.operators import backups
from bellwire_server.rules.rule import Columns, Given, features_of


class Estimates(NamedTuple):
    """A critic's view of each row. For a V critic, what was taken is worth what the state is."""

    values: Tensor  # Of what was done, by the model that learns.
    taken: Tensor  # The same, by the target network. This and the next are within the range of values.
    expected: Tensor  # Of the state under the policy, by the target network.
    chances: Tensor  # Of the action under the policy.
    advantages: Tensor | None  # Q(s, a) − V(s).

    def columns(self, model: Model, next_values: Tensor, targets: Tensor, traces: Tensor) -> Columns:
        advantages = targets - self.values if self.advantages is None else self.advantages
        return {
            "values": self.values,
            "next_values": next_values,
            "targets": targets,
            "advantages": model.arms.mix(advantages),
            "traces": traces,
        }


def estimate(model: Model, target: Model, tape: Tape, policy: str, target_chooses: bool = False) -> Estimates:
    """An arm's policy is the same for both its heads. It follows the model's Q, unless `target_chooses`."""
    assert model.critic is not None and target.critic is not None  # noqa: PT018
    features = features_of(model, tape)
    if model.settings.critic == "v":
        values = model.critic(features)
        stale = model.bounded(values if target is model else target.critic(features_of(target, tape)))
        return Estimates(values, stale, stale, torch.ones_like(tape.log_probs), None)
    q = model.q(features)
    stale = q if target is model else target.q(features_of(target, tape))
    probs = model.arms.by_arm(model.probs(policy, features, tape.masks, stale if target_chooses else q))
    values, chances = backups.taken(q, tape.actions), backups.taken(probs, tape.actions)
    advantages = values - backups.expectation(q, probs)
    stale = model.bounded(stale)
    return Estimates(
        values, backups.taken(stale, tape.actions), backups.expectation(stale, probs), chances, advantages
    )


def steps_to_a_sample(given: Given) -> int:
    """Gradient steps, by default. On small observations, much of a sample's cost is the same at any size."""
    by_itself = given["model"] != "table" and given["learning"] != "manual"
    return 4 if by_itself and given["observation_size"] <= 1024 and "replay_sequences" not in given else 1


def replay_defaults(given: Given) -> dict[str, Any]:
    """For a network that learns from a replay."""
    if given["model"] == "table":
        return {}
    steps = steps_to_a_sample(given)
    length, sequences, pace = (4, 128, 32.0) if given["memory"] == "none" else (12, 20, 8.0)
    defaults = {
        "hidden_size": 128,
        "batch_size": 256,
        "max_minibatches": steps,
        "minibatch_size": length * sequences,
    }
    defaults |= {"sequence_length": length, "replay_sequences": steps * sequences}
    if given["critic"] == "q":
        defaults |= {"target_period": 32 // steps, "average_period": 200}
    if given["learning"] != "manual":
        # A log is kept whole, while a run that improves by itself has more use for what is recent.
        defaults["replay_size"] = 200_000
    return defaults | {"samples_per_insert": pace, "burn_in": 0 if given["memory"] == "none" else 2}
