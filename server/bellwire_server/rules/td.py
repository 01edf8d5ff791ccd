"""Temporal differences: V(s) += α (r + γ V(s') − V(s)), or the same for Q  (Sutton and Barto, ch. 6, 7, 12).

For Q, the backup says what stands for V(s'). Beyond one step, the off-policy backups follow an action
only as far as their policy would have (tree backup, which for a greedy policy is Watkins's Q(λ)).
So none of them needs the probabilities of the policy that acted.
"""

from collections.abc import Set

from bellwire.settings import bad_settings
from bellwire_server.experience.tape import PAUSE, Lacks, Tape, following
from bellwire_server.operators.returns import traced_returns
from bellwire_server.rules import values
from bellwire_server.rules.batches import Columns, Minibatch, rewards_and_discounts
from bellwire_server.rules.rule import Defaults, Rule
from bellwire_server.settings.table import Draft, Settings


class TD(Rule):
    critics = "q", "v"

    @classmethod
    def defaults(cls, run: Draft) -> Defaults:
        automatic = run.learning != "manual"
        # A table learns as in the textbook, as experience comes. SARSA's next action must be a recent one.
        online = run.backup == "sarsa" or (run.tabular and automatic)
        defaults = values.value_defaults(run)
        defaults |= {"backup": "q_learning", "replay": not online, "lambda_": None, "n_steps": 1}
        if run.replay:
            defaults |= values.replay_defaults(run)
        if run.lambda_ is not None:
            defaults["n_steps"] = 0
        elif run.replay and run.critic == "q" and automatic and not run.tabular:
            # With one-step targets, a Q network's greedy policy is too often poor when training looks good.
            defaults["n_steps"] = 4
        if run.n_steps != 1 and run.customized & {"n_steps", "lambda_"}:
            # A target ends where its sequence does, so sequences must be well longer than n.
            length = 4 * run.n_steps or 32
            defaults |= {
                "horizon": length,
                "sequence_length": length,
                "replay_sequences": max(256 // length, 8) * values.steps_per_sample(run),
                "minibatch_size": 256,
            }
        return defaults

    @classmethod
    def check_change(cls, before: Draft, after: Draft, changed: Set[str]) -> None:
        super().check_change(before, after, changed)
        if after.learning == "manual" or not changed & {"n_steps", "lambda_"}:
            return
        length = after.sequence_length if after.replay else max(after.horizon, after.batch_size)
        # With no limit on n, λ needs a second step to have any effect.
        if (after.n_steps or 2) > length:
            raise bad_settings(
                f"no target looks past its sequence, and this run's sequences have a length of {length}; "
                "create a new run with these settings, and give it this one's weights",
                *sorted(changed & {"n_steps", "lambda_"}),
            )

    @classmethod
    def needs(cls, settings: Settings) -> Lacks:
        return Lacks.ORDER if settings.backup == "sarsa" else Lacks.NOTHING

    @classmethod
    def evaluated_policy(cls, settings: Settings) -> str:
        return "greedy" if settings.backup.endswith("q_learning") else settings.policy

    @classmethod
    def serves_arms(cls, settings: Settings) -> bool:
        return settings.policy == "epsilon_greedy" and settings.backup != "sarsa"

    def targets(self, tape: Tape) -> Columns:
        settings = self.settings
        critic = values.estimate(self, tape, target_chooses=settings.backup == "q_learning")
        traces = tape.lambdas(0 if settings.n_steps == 1 else settings.lambda_)
        if settings.backup == "sarsa":
            # Where a sequence is cut no next action was chosen, and its expectation stands in.
            next_values = following(critic.taken.where(tape.roles >= PAUSE, critic.expected))
        else:
            next_values = following(critic.expected)
            traces = traces * following(critic.probs)
        rewards, discounts = rewards_and_discounts(self.model, tape, settings.gamma)
        next_taken = following(critic.taken)
        targets = traced_returns(rewards, discounts, next_values, next_taken, traces, settings.n_steps)
        return critic.columns(self.model, next_values, targets, traces)

    def gradient_step(self, rows: Minibatch) -> Columns:
        return values.regress_on_targets(self, rows)
