"""One version of a run's model, which draws actions and answers queries."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bellwire.errors import not_now
from bellwire.tensors import Array
from bellwire_server.devices import Graphs, to_array
from bellwire_server.models import answers
from bellwire_server.models.model import Model
from bellwire_server.settings.spec import RunSpec


class Query(NamedTuple):
    """A GetValues or GetPolicy request, decoded and checked."""

    observations: Array
    masks: Array | None = None
    actions: Array | None = None
    states: Array | None = None
    # If these are given, the observations are histories laid end to end, and each history gets one answer.
    lengths: Array | None = None
    arm: int = 0


class Snapshot:
    """Holds a model that does not learn, and the CUDA graphs that run it."""

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        self.model = spec.build_model(device).requires_grad_(False)
        self.version = 0
        self._evaluated_policy = spec.evaluated_policy
        self._device = device
        self._graphs = Graphs(device)
        functions: list[Callable[..., dict[str, Tensor]]] = [_draw, _policy, _values]
        self._graphed = {each: self._graphs.wrap(functools.partial(each, self.model)) for each in functions}

    def weights(self) -> Array:
        return to_array(self.model.flat)

    def named_weights(self) -> dict[str, Array]:
        return self.model.named(self.weights())

    def draw(
        self,
        observations: Array,
        masks: Array | None,
        noise: Array,
        *,
        arms: Array | None = None,
        levels: Array | None = None,
        states: Array | None = None,
    ) -> dict[str, Array]:
        """Samples "actions", and returns them with their "log_probs" and, with memory, the next "states"."""
        return self._run(_draw, observations, states, masks, noise, arms, levels)

    def policy(self, query: Query) -> dict[str, Array]:
        """Returns the fields of a GetPolicy reply, among them the best "actions"."""
        observations, states = self._last_observations(query)
        return self._run(_policy, observations, states, query.masks, query.arm)

    def values(self, query: Query) -> dict[str, Array]:
        """Returns the fields of a GetValues reply."""
        if self.model.critic is None:
            raise not_now("the run has no critic, and so no values; create one with critic=v")
        observations, states = self._last_observations(query)
        return self._run(
            _values, observations, states, query.masks, query.actions, query.arm, self._evaluated_policy
        )

    def close(self) -> None:
        """Frees the CUDA graphs. A call that already holds this snapshot can still get its answer."""
        self._graphed.clear()
        self._graphs.close()

    def _last_observations(self, query: Query) -> tuple[Array, Array | None]:
        """Returns the observations to answer for, with the recurrent state before each."""
        if query.lengths is None or query.states is None:
            return query.observations, query.states
        last = query.lengths.cumsum() - 1
        states = self.model.recall(query.observations, query.lengths, query.states)
        return query.observations[last], states[last]

    def _run(
        self, function: Callable[..., dict[str, Tensor]], observations: Array, *others: object
    ) -> dict[str, Array]:
        if function in self._graphed:
            return self._graphed[function].fetch(observations, *others, rows=len(observations))
        # The snapshot has been closed, so nothing would free a graph that outlived this call.
        with contextlib.closing(Graphs(self._device)) as graphs:
            graphed = graphs.wrap(functools.partial(function, self.model))
            return graphed.fetch(observations, *others, rows=len(observations))


def _draw(
    model: Model,
    observations: Tensor,
    states: Tensor | None,
    masks: Tensor | None,
    noise: Tensor,
    arms: Tensor | None,
    levels: Tensor | None,
) -> dict[str, Tensor]:
    features, outputs = model.step(observations, states)
    policy = model.distribution(features, masks, arms, levels)
    outputs["actions"] = policy.sample(noise)
    outputs["log_probs"] = policy.log_prob(outputs["actions"])
    return outputs


def _policy(
    model: Model, observations: Tensor, states: Tensor | None, masks: Tensor | None, arm: int
) -> dict[str, Tensor]:
    features, outputs = model.step(observations, states)
    return outputs | answers.policy(model, arm, features, masks)


def _values(
    model: Model,
    observations: Tensor,
    states: Tensor | None,
    masks: Tensor | None,
    actions: Tensor | None,
    arm: int,
    evaluated_policy: str,
) -> dict[str, Tensor]:
    features, outputs = model.step(observations, states)
    return outputs | answers.values(model, evaluated_policy, arm, features, masks, actions)
