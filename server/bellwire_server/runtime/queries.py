"""Answers questions from the published version."""

from typing import NamedTuple

import torch
from torch import Tensor

from bellwire.errors import not_now
from bellwire.tensors import Array
from bellwire_server.models import answers
from bellwire_server.models.model import Model
from bellwire_server.runtime.devices import Graphed


class Question(NamedTuple):
    """A query, decoded and checked. With `lengths` its observations are histories, end to end."""

    arm: int
    observations: Array
    masks: Array | None = None
    actions: Array | None = None
    states: Array | None = None
    lengths: Array | None = None


class Queries:
    """`evaluated` names the policy whose values a Q critic learns."""

    def __init__(self, model: Model, evaluated: str) -> None:
        self._model, self._evaluated = model, evaluated
        self._answer = Graphed(self._answer_rows, model.flat.device)

    def policy(self, question: Question) -> dict[str, Array]:
        return self._ask("policy", question)

    def values(self, question: Question) -> dict[str, Array]:
        if self._model.critic is None:
            raise not_now("the run has no critic, and so no values; create one with critic=v")
        return self._ask("values", question)

    def _ask(self, what: str, question: Question) -> dict[str, Array]:
        arm, observations, masks, actions, states, lengths = question
        if lengths is not None and states is not None:
            last = lengths.cumsum() - 1
            observations, states = observations[last], self._model.recall(observations, lengths, states)[last]
        return self._answer.fetch(what, arm, observations, masks, actions, states, rows=len(observations))

    @torch.inference_mode()
    def _answer_rows(
        self,
        what: str,
        arm: int,
        observations: Tensor,
        masks: Tensor | None,
        actions: Tensor | None,
        states: Tensor | None,
    ) -> dict[str, Tensor]:
        features, answer = self._model.step(observations, states)
        if what == "policy":
            return answer | answers.policy(self._model, arm, features, masks)
        return answer | answers.values(self._model, self._evaluated, arm, features, masks, actions)
