"""The side of a run that changes the weights."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bellwire.errors import not_now
from bellwire.tensors import Array
from bellwire_server.experience.queue import Queue
from bellwire_server.experience.tape import STEP, Tape
from bellwire_server.rules.rule import Columns, Rule
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.devices import Graphed
from bellwire_server.runtime.optimizers import Adam

Work = Generator[None, None, "Progress"]


@dataclass
class Progress:
    """Where a learner stands after a piece of work. The counts are of transitions."""

    version: int = 0
    updates: int = 0
    learned: int = 0
    waiting: int = 0
    dropped: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    problem: str = ""
    weights: Array | None = None  # Only if they are new.


@dataclass
class Saved:
    """A learner, as a checkpoint holds it."""

    tensors: dict[str, Array]
    facts: dict[str, Any]


class Learner:
    """Tapes and commands go in, and versions come out.

    Long work is a generator that pauses after each gradient step, so that one host can take many
    learners in turn.
    """

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self._blueprint = blueprint
        self._random = np.random.default_rng([blueprint.run.seed, 0])
        self._model = blueprint.build(device)
        self._parts = self._model.parts()
        self._optimizers = {part: Adam(flat) for part, (_, flat) in self._parts.items()}
        self._optimizer_state = {
            f"optimizer/{part}.{name}": tensor
            for part, optimizer in self._optimizers.items()
            for name, tensor in optimizer.state.items()
        }
        self._state = [self._model.flat, *self._optimizer_state.values()]
        self._prepare = Graphed(self._prepare_batch, device, self._state)
        self._descend = Graphed(self._gradient_step, device, self._state)
        self._experience = Queue(blueprint.run.experience_bytes)
        self._progress = Progress()
        self._last_version = 0

    def start(self, saved: Saved | None, last_version: int) -> Progress:
        """Begins afresh or from a checkpoint. New versions will be numbered after `last_version`."""
        self._last_version = last_version
        if saved is None:
            self._model.initialize(self._random)
        else:
            named = {name.removeprefix("model/"): array for name, array in saved.tensors.items()}
            self._model.flat.copy_(torch.from_numpy(self._model.joined(named)))
            for name, tensor in self._optimizer_state.items():
                tensor.copy_(torch.from_numpy(saved.tensors[name]))
            self._random.bit_generator.state = saved.facts["random"]
            self._progress = Progress(**saved.facts["progress"])
            self._progress.dropped += self._progress.waiting
        return self._report(_array(self._model.flat))

    def save(self) -> Saved:
        named = self._model.named(_array(self._model.flat))
        tensors = {f"model/{name}": array for name, array in named.items()}
        tensors |= {name: _array(tensor) for name, tensor in self._optimizer_state.items()}
        return Saved(tensors, {"random": self._random.bit_generator.state, "progress": vars(self._report())})

    def receive(self, tape: Tape) -> Work:
        """Keeps new experience, and learns if that is due."""
        lag = self._progress.version - float(tape.versions[tape.roles == STEP].mean())
        self._progress.metrics = self._progress.metrics | {"policy_lag": lag}
        self._progress.dropped += self._experience.add(tape)
        run = self._blueprint.run
        if run.learning == "manual" or self._experience.waiting < run.batch_size:
            return self._report()
        return (yield from self.update())

    def update(self) -> Work:
        """Learns from the experience that waits. An update that diverges is undone."""
        if not self._experience.waiting:
            raise not_now("the run has no experience to learn from; step it first")
        progress, tape = self._progress, self._experience.draw()
        before = [tensor.clone() for tensor in self._state]
        metrics = yield from self._learn(self._blueprint.rule, tape)
        weights = _array(self._model.flat)
        if not (np.isfinite(weights).all() and all(map(math.isfinite, metrics.values()))):
            for tensor, copy in zip(self._state, before, strict=True):
                tensor.copy_(copy)
            progress.dropped += tape.transitions
            progress.problem = (
                "the last update was undone, as its loss or gradient was not finite; "
                "look for huge rewards or observations, or lower learning_rate"
            )
            return self._report()
        self._last_version = progress.version = self._last_version + 1
        progress.updates += 1
        progress.learned += tape.transitions
        progress.metrics = progress.metrics | metrics
        progress.problem = ""
        return self._report(weights)

    def _report(self, weights: Array | None = None) -> Progress:
        return replace(self._progress, waiting=self._experience.waiting, weights=weights)

    def _learn(self, rule: Rule, tape: Tape) -> Generator[None, None, dict[str, float]]:
        batch = self._prepare(rule, *tape)
        rows = np.flatnonzero(tape.roles == STEP)
        pieces = min(max(round(len(rows) / rule.minibatch_size), 1), rule.max_minibatches)
        totals: dict[str, float] = {}
        for _ in range(rule.epochs):
            for piece in np.array_split(self._random.permutation(rows), pieces):
                shares = np.full(len(piece), 1 / len(piece), np.float32)
                for name, value in self._descend.fetch(rule, batch, piece, shares).items():
                    totals[name] = totals.get(name, 0) + value.item() / (rule.epochs * pieces)
                yield
        return totals

    def _prepare_batch(self, rule: Rule, *columns: Tensor) -> Columns:
        """Works out the targets, and then lets the normalisers see the batch."""
        model, tape = self._model, Tape(*columns)
        with torch.no_grad():
            batch, weights = rule.targets(model, tape), tape.weights()
            if rule.rate("critic"):
                model.critic.observe(batch["targets"], batch["targets"] - batch["values"], weights)
            if rule.rate("policy") or rule.rate("critic"):
                model.encoder.observe(tape.observations, weights)
                model.advantages.observe(batch["advantages"], weights)
            features = model.encoder(tape.observations)
        return batch | {"features": features, "masks": tape.masks, "actions": tape.actions}

    def _gradient_step(self, rule: Rule, batch: Columns, rows: Tensor, shares: Tensor) -> Columns:
        minibatch = {name: column.index_select(0, rows) for name, column in batch.items()}
        losses = rule.losses(self._model, minibatch)
        parameters = [parameter for listed, _ in self._parts.values() for parameter in listed]
        gradients = iter(torch.autograd.grad(losses["loss"], parameters, shares[:, None]))
        with torch.no_grad():
            norms = []
            for part, (listed, _) in self._parts.items():
                gradient = torch.cat([next(gradients).ravel() for _ in listed])
                norms.append(norm := gradient.norm())
                if rule.max_grad_norm:
                    gradient /= (norm / rule.max_grad_norm).clamp_(min=1)
                self._optimizers[part].step(gradient, rule.rate(part))
            means = shares @ torch.cat(list(losses.values()), 1)
            return dict(zip(losses, means[:, None].unbind(), strict=True)) | {
                "gradient_norm": torch.stack(norms).norm(dim=0, keepdim=True)
            }


def _array(tensor: Tensor) -> Array:
    return tensor.to("cpu", copy=True).numpy()
