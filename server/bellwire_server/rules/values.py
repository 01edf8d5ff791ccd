"""What the rules that learn only values share: reading the critic, its gradient step, and their defaults."""

from typing import NamedTuple

import torch
from torch import Tensor

from bellwire_server.experience.tape import Tape
from bellwire_server.models.model import Model
from bellwire_server.operators import backups
from bellwire_server.rules.batches import Columns, Minibatch, features_of, means
from bellwire_server.rules.rule import Defaults, Rule
from bellwire_server.settings.table import Draft

# Observations of up to this many numbers are small: much of a sample's cost is then the same at any size.
SMALL_OBSERVATION = 1024


class Estimates(NamedTuple):
    """What the critic says of each row. For a V critic, an action is worth what its state is."""

    values: Tensor  # Q(s, a) by the online network.
    taken: Tensor  # Q(s, a) by the target network, within the range of values.
    expected: Tensor  # E_π Q(s, ·) by the target network, within the range of values.
    probs: Tensor  # π(a|s).
    advantages: Tensor | None  # Q(s, a) − E_π Q(s, ·) by the online network, if the critic is Q.

    def columns(self, model: Model, next_values: Tensor, targets: Tensor, traces: Tensor) -> Columns:
        """What `Rule.targets` returns."""
        advantages = targets - self.values if self.advantages is None else self.advantages
        return {
            "values": self.values,
            "next_values": next_values,
            "targets": targets,
            "advantages": model.arms.mix(advantages),
            "traces": traces,
        }


def estimate(rule: Rule, tape: Tape, target_chooses: bool = False) -> Estimates:
    """Reads the critic under the rule's evaluated policy π, which is the same for both heads of an arm.

    A π that follows Q follows the online network's, or the target network's if `target_chooses`.
    """
    model, target = rule.model, rule.target
    assert model.critic is not None and target.critic is not None  # noqa: PT018
    features = features_of(model, tape)
    if rule.settings.critic == "v":
        values = model.critic(features)
        slow = model.bounded(values if target is model else target.critic(features_of(target, tape)))
        return Estimates(values, slow, slow, torch.ones_like(tape.log_probs), None)

    q = model.q(features)
    slow_q = q if target is model else target.q(features_of(target, tape))
    policy = rule.evaluated_policy(rule.settings)
    probs = model.arms.by_arm(model.probs(policy, features, tape.masks, slow_q if target_chooses else q))
    values = backups.taken(q, tape.actions)
    slow_q = model.bounded(slow_q)
    return Estimates(
        values=values,
        taken=backups.taken(slow_q, tape.actions),
        expected=backups.expectation(slow_q, probs),
        probs=backups.taken(probs, tape.actions),
        advantages=values - backups.expectation(q, probs),
    )


def regress_on_targets(rule: Rule, rows: Minibatch) -> Columns:
    """A gradient step on (target − value)² / 2."""
    assert rule.model.critic is not None
    loss = rule.model.critic.loss(rows["features"], rows["actions"], rows["targets"])
    norm = rule.descend(loss, rows)
    return means(rows, loss=loss, critic_loss=loss) | {"gradient_norm": norm}


def value_defaults(run: Draft) -> Defaults:
    """Returns the value rules' defaults for `critic` and `policy`.

    A run with a Q critic acts ε-greedily. A V critic only evaluates a policy network, which is not trained.
    """
    return {"critic": "q", "policy": "epsilon_greedy" if run.critic == "q" else "network"}


def steps_per_sample(run: Draft) -> int:
    """How many gradient steps a sample of the replay is drawn for, by default."""
    cheap = not run.tabular and run.observation_size <= SMALL_OBSERVATION
    return 4 if cheap and run.learning != "manual" and "replay_sequences" not in run.customized else 1


def replay_defaults(run: Draft) -> Defaults:
    """The defaults of a network that learns from a replay."""
    if run.tabular:
        return {}
    steps = steps_per_sample(run)
    length, sequences = (12, 20) if run.state_size else (4, 128)
    defaults: Defaults = {
        "hidden_size": 128,
        "max_minibatches": steps,
        "minibatch_size": length * sequences,
        "sequence_length": length,
        "replay_sequences": steps * sequences,
        "samples_per_insert": 8.0 if run.state_size else 32.0,
        "burn_in": 2,
    }
    if "horizon" not in run.customized:
        defaults["batch_size"] = 256
    if run.critic == "q":
        defaults |= {"target_period": 32 // steps, "average_period": 200}
    if run.learning != "manual":
        # A run that learns by itself has more use for recent experience, so its replay is smaller. A manual
        # run keeps the larger default, to hold a whole uploaded data set.
        defaults["replay_size"] = 200_000
    return defaults
