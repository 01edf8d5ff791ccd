"""Temporal differences: V(s) += α (r + γ V(s') − V(s)), or the same for Q  (Sutton and Barto, ch. 6, 7, 12).

For Q, the backup says what stands for V(s'). Beyond one step, the off-policy backups follow an action
only as far as their policy would have (tree backup, which for a greedy policy is Watkins's Q(λ)).
So none of them needs the probabilities of the policy that acted.
"""

from dataclasses import dataclass
from typing import Any

from bellwire_server.experience.tape import PAUSE, Lacks, Tape, following
from bellwire_server.models.model import Model, ModelSettings
from bellwire_server.operators.returns import traced_returns
from bellwire_server.rules.rule import Columns, Given, Rule, rewards_of
from bellwire_server.rules.values import estimate, replay_defaults, steps_to_a_sample


@dataclass(frozen=True, kw_only=True)
class TD(Rule):
    critics = "q", "v"

    backup: str = "q_learning"
    n_steps: int = 1
    lambda_: float = 1.0

    @classmethod
    def defaults(cls, given: Given) -> dict[str, Any]:
        # A table learns as in the textbook, as experience comes. SARSA's next action must be a recent one.
        online = given.get("backup") == "sarsa" or (
            given["model"] == "table" and given["learning"] != "manual"
        )
        defaults = super().defaults(given) | {"replay": not online}
        if replay := given.get("replay", not online):
            defaults |= replay_defaults(given)
        if "lambda_" in given:
            defaults["n_steps"] = 0
        if (steps := given.get("n_steps", defaults.get("n_steps", 1))) != 1:
            # A target ends where its sequence does, so sequences must be well longer than it.
            length = 4 * steps or 32
            defaults |= {
                "horizon": length,
                "sequence_length": length,
                "replay_sequences": max(256 // length, 8) * steps_to_a_sample(given),
                "minibatch_size": 256,
            }
        elif (
            replay and given["critic"] == "q" and given["model"] != "table" and given["learning"] != "manual"
        ):
            # With one-step targets, a Q network's greedy policy is too often poor when training looks good.
            defaults["n_steps"] = 4
        return defaults

    def unused(self, model: ModelSettings) -> set[str]:
        return super().unused(model) | ({"backup"} if model.critic == "v" else set())

    def needs(self) -> Lacks:
        return Lacks.ORDER if self.backup == "sarsa" else Lacks.NOTHING

    def off_policy(self, model: ModelSettings) -> bool:
        return model.policy == "epsilon_greedy" and self.backup != "sarsa"

    def evaluated(self, model: ModelSettings) -> str:
        return "greedy" if self.backup.endswith("q_learning") else model.policy

    def targets(self, model: Model, target: Model, tape: Tape) -> Columns:
        policy = self.evaluated(model.settings)
        critic = estimate(model, target, tape, policy, target_chooses=self.backup == "q_learning")
        values, traces = critic.expected, tape.lambdas(self.lambda_ if self.n_steps != 1 else 0)
        if self.backup == "sarsa":
            # Where a sequence is cut no next action was chosen, and its expectation stands in.
            values = critic.taken.where(tape.roles >= PAUSE, values)
        else:
            traces = traces * following(critic.chances)
        next_values = following(values)
        targets = traced_returns(
            *rewards_of(model, tape, self.gamma), next_values, following(critic.taken), traces, self.n_steps
        )
        return critic.columns(model, next_values, targets, traces)
