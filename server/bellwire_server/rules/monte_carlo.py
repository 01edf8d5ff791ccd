"""Monte Carlo: V(s) += α (G_t − V(s)), or the same for Q(s, a)  (Sutton and Barto, ch. 5).

It learns the values of whichever policy acted. With Q, and acting ε-greedily on it, that is control.
"""

import torch
from torch import Tensor

from bellwire.settings import bad_settings
from bellwire_server.experience.tape import Lacks, Tape, following
from bellwire_server.models.encoders import Indices
from bellwire_server.operators.returns import lambda_returns
from bellwire_server.rules import values
from bellwire_server.rules.batches import Columns, Minibatch
from bellwire_server.rules.rule import Defaults, Rule
from bellwire_server.settings.table import Draft, Settings


class MonteCarlo(Rule):
    critics = "q", "v"

    @classmethod
    def defaults(cls, run: Draft) -> Defaults:
        defaults = values.value_defaults(run) | {"lambda_": 1.0, "first_visit": False}
        if run.learning_rate is None:
            # With α = 1/N, each entry of a table is the mean of its returns.
            defaults["step_size_power"] = 1.0
        return defaults

    @classmethod
    def check(cls, run: Draft) -> None:
        if run.lambda_ != 1:
            message = "monte_carlo looks to the episode's end, so its lambda_ is 1; for less, use td"
            raise bad_settings(message, "lambda_")
        if run.first_visit and not run.discrete_observations:
            message = "first_visit needs discrete observations, to tell when a state comes again"
            raise bad_settings(message, "first_visit")

    @classmethod
    def needs(cls, settings: Settings) -> Lacks:
        return Lacks.ORDER | Lacks.ENDING

    def targets(self, tape: Tape) -> Columns:
        critic = values.estimate(self, tape)
        next_values = following(critic.expected)
        traces = tape.lambdas(1)
        returns = lambda_returns(tape.rewards, tape.discounts(self.settings.gamma), next_values, traces)
        columns = critic.columns(self.model, next_values, returns, traces)
        return columns | {"counted": self._first_visits(tape)} if self.settings.first_visit else columns

    def gradient_step(self, rows: Minibatch) -> Columns:
        return values.regress_on_targets(self, rows)

    def _first_visits(self, tape: Tape) -> Tensor:
        """1 for an episode's first visit to a state, or to a state and action, and 0 for later visits."""
        assert isinstance(self.model.encoder, Indices)
        entries = self.model.encoder.states(tape.observations)
        if self.settings.critic == "q":
            entries = entries * self.model.choices + tape.actions
        # A stable sort leaves an entry's visits in the order of time, and so grouped by episode.
        entries, order = entries[:, 0].sort(stable=True)
        episodes = tape.starts()[order, 0]
        first = (entries[1:] != entries[:-1]) | (episodes[1:] != episodes[:-1])
        return torch.ones_like(tape.log_probs).index_copy_(0, order[1:], first.float()[:, None])
