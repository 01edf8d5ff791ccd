"""Answers questions from a version."""

from typing import NamedTuple

import torch
from torch import Tensor

from bellwire.errors import not_now
from bellwire.tensors import Array
from bellwire_server.devices import Graphs, to_array
from bellwire_server.models import answers
from bellwire_server.settings.spec import RunSpec


class Question(NamedTuple):
    """A query, decoded and checked. With `lengths` its observations are histories, end to end."""

    arm: int
    observations: Array
    masks: Array | None = None
    actions: Array | None = None
    states: Array | None = None
    lengths: Array | None = None


class Snapshot:
    """Has one version's model, which does not learn."""

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        self.model, self.version = spec.build_model(device).requires_grad_(False), 0
        self._evaluated = spec.evaluated_policy
        self._answer = Graphs(device).wrap(self._answer_rows)

    def weights(self) -> Array:
        return to_array(self.model.flat)

    def policy(self, question: Question) -> dict[str, Array]:
        return self._ask("policy", question)

    def values(self, question: Question) -> dict[str, Array]:
        if self.model.critic is None:
            raise not_now("the run has no critic, and so no values; create one with critic=v")
        return self._ask("values", question)

    def _ask(self, what: str, question: Question) -> dict[str, Array]:
        arm, observations, masks, actions, states, lengths = question
        if lengths is not None and states is not None:
            last = lengths.cumsum() - 1
            observations, states = observations[last], self.model.recall(observations, lengths, states)[last]
        return self._answer.fetch(what, arm, observations, masks, actions, states, rows=len(observations))

    def _answer_rows(
        self,
        what: str,
        arm: int,
        observations: Tensor,
        masks: Tensor | None,
        actions: Tensor | None,
        states: Tensor | None,
    ) -> dict[str, Tensor]:
        features, answer = self.model.step(observations, states)
        if what == "policy":
            return answer | answers.policy(self.model, arm, features, masks)
        return answer | answers.values(self.model, self._evaluated, arm, features, masks, actions)
