"""What every update rule has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from bellwire.errors import invalid
from bellwire_server.experience.tape import Lacks, Tape
from bellwire_server.models.model import Model, ModelSettings

Columns = dict[str, Tensor]
Given = Mapping[str, Any]

REMEDIES = {
    Lacks.ORDER: "loose transitions; send trajectories, or use td with another backup than sarsa",
    Lacks.ENDING: "parts of episodes; give it whole ones, or make it the run's own rule",
    Lacks.LOG_PROBS: "actions without log_probs; send the log of the probability with which each was chosen",
}


def features_of(model: Model, tape: Tape) -> Tensor:
    return model.unroll(tape.observations, tape.states, tape.firsts())


def rewards_of(model: Model, tape: Tape, gamma: float) -> tuple[Tensor, Tensor]:
    """The rewards and the discounts for each head of each arm."""
    return model.arms.by_head(tape.rewards), tape.discounts(model.arms.gammas(gamma))


@dataclass(frozen=True, kw_only=True)
class Rule(ABC):
    """A rule's fields are its settings. Its maths is pure tensor code, which CUDA graphs capture."""

    # The critics that it can use, with its default first.
    critics: ClassVar[tuple[str, ...]]
    trains_policy: ClassVar[bool] = False

    gamma: float = 0.99
    learning_rate: float = 1e-3
    step_size_power: float = 0.0
    max_grad_norm: float = 0.5
    epochs: int = 1
    minibatch_size: int = 256
    max_minibatches: int = 8

    @classmethod
    def defaults(cls, given: Given) -> dict[str, Any]:
        """Defaults that depend on what is `given`, which includes the model, the critic and the learning.

        They may be for the rule, the model or the run. One that learns by itself also has "observation_size".
        """
        if given["model"] != "table":
            return {}
        power = 0.0 if "learning_rate" in given else 0.7
        return {"learning_rate": 1.0, "step_size_power": power, "max_minibatches": 1}

    def check(self, model: ModelSettings, discrete_observations: bool) -> None:
        """Refuses settings that do not go together, or with this model."""
        if 0 < self.step_size_power <= 0.5:
            raise invalid("step_size_power must be 0 or above 0.5, or the table would not converge")

    def unused(self, model: ModelSettings) -> set[str]:
        """Its settings that it does not read with this model."""
        return {"max_grad_norm"} if model.model == "table" else {"step_size_power"}

    def needs(self) -> Lacks:
        """What experience must not lack. A rule that needs endings is given only whole episodes."""
        return Lacks.NOTHING

    def objection(self, lacks: Lacks) -> str | None:
        """Why it cannot learn from experience that lacks this."""
        return next((remedy for lack, remedy in REMEDIES.items() if lack & lacks & self.needs()), None)

    def evaluated(self, model: ModelSettings) -> str:
        """The policy whose values a Q critic learns: "greedy", "epsilon_greedy" or "network"."""
        return model.policy

    def off_policy(self, model: ModelSettings) -> bool:
        """Whether it learns Q for a policy of its own from what any other did, as arms need."""
        return False

    def rate(self, part: str) -> float:
        """The learning rate of the "policy", the "critic" or what they share."""
        return 0.0 if part == "policy" else self.learning_rate

    @abstractmethod
    def targets(self, model: Model, target: Model, tape: Tape) -> Columns:
        """What to learn from each row, with no gradient. `target` is the target network, or else `model`.

        For each head: "values", "next_values" and the critic's "targets". For their mix: "advantages".
        Also "traces", and anything that `losses` needs. Rows whose "counted" is 0 are left out.
        """

    def losses(self, model: Model, rows: Mapping[str, Tensor]) -> Columns:
        """For each of some rows: "loss", which is minimised, and any other measurements.

        `rows` has the columns of `targets`, and "features", "masks" and "actions".
        """
        assert model.critic is not None
        loss = model.critic.loss(rows["features"], rows["actions"], rows["targets"])
        return {"loss": loss, "critic_loss": loss}
