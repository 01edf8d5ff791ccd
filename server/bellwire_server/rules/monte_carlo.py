"""Monte Carlo: V(s) += α (G_t − V(s)), or the same for Q(s, a)  (Sutton and Barto, ch. 5).

It learns the values of whichever policy acted. With Q, and acting ε-greedily on it, that is control.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bellwire.errors import invalid
from bellwire_server.experience.tape import Lacks, Tape, following
from bellwire_server.models.encoders import Indices
from bellwire_server.models.model import Model, ModelSettings
from bellwire_server.operators.returns import lambda_returns
from bellwire_server.rules.rule import Columns, Given, Rule
from bellwire_server.rules.values import estimate


@dataclass(frozen=True, kw_only=True)
class MonteCarlo(Rule):
    critics = "q", "v"

    lambda_: float = 1.0
    first_visit: bool = False

    @classmethod
    def defaults(cls, given: Given) -> dict[str, Any]:
        sample_mean = given["model"] == "table" and "learning_rate" not in given
        return super().defaults(given) | ({"step_size_power": 1.0} if sample_mean else {})

    def check(self, model: ModelSettings, discrete_observations: bool) -> None:
        super().check(model, discrete_observations)
        if self.lambda_ != 1:
            raise invalid("monte_carlo looks to the episode's end, so its lambda_ is 1; for less, use td")
        if self.first_visit and not discrete_observations:
            raise invalid("first_visit needs discrete observations, to tell when a state comes again")

    def needs(self) -> Lacks:
        return Lacks.ORDER | Lacks.ENDING

    def targets(self, model: Model, target: Model, tape: Tape) -> Columns:
        critic = estimate(model, target, tape, self.evaluated(model.settings))
        next_values, traces = following(critic.expected), tape.lambdas(1)
        returns = lambda_returns(tape.rewards, tape.discounts(self.gamma), next_values, traces)
        columns = critic.columns(model, next_values, returns, traces)
        return columns | {"counted": _first_visits(model, tape)} if self.first_visit else columns


def _first_visits(model: Model, tape: Tape) -> Tensor:
    assert isinstance(model.encoder, Indices)
    entries = model.encoder.states(tape.observations)
    if model.settings.critic == "q":
        entries = entries * model.choices + tape.actions
    # A stable sort leaves an entry's visits in the order of time, and so grouped by episode.
    entries, order = entries[:, 0].sort(stable=True)
    episodes = tape.starts()[order, 0]
    first = (entries[1:] != entries[:-1]) | (episodes[1:] != episodes[:-1])
    return torch.ones_like(tape.log_probs).index_copy_(0, order[1:], first.float()[:, None])
