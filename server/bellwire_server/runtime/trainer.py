"""One update: a rule's targets for a tape, and gradient steps toward them."""

import functools
from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.experience.tape import STEP, Draw, Tape
from bellwire_server.models.answers import by_head
from bellwire_server.operators.backups import td_errors
from bellwire_server.operators.returns import lambda_returns
from bellwire_server.rules.bounds import bounded, extremes
from bellwire_server.rules.rule import Columns, Rule, rewards_of
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.devices import Graphed, to_array
from bellwire_server.runtime.optimizers import Adam, TableSteps, gradients, state_of


class Trainer:
    """Has the model that learns, its target network and its optimisers.

    `state` is all of their tensors, and `published` is the weights that others see.
    """

    def __init__(self, blueprint: Blueprint, device: torch.device, random: np.random.Generator) -> None:
        self._random, self._prioritized = random, bool(blueprint.replay.priority_exponent)
        self.model = self.target = blueprint.build(device)
        self._parts = self.model.parts()
        optimizer = TableSteps if blueprint.model.model == "table" else Adam
        self._optimizers = {part: optimizer(flat) for part, (_, flat) in self._parts.items()}
        self.state = state_of(self._optimizers)
        if blueprint.model.target_period:
            self.target = blueprint.build(device)
            self.state["target"] = self.target.flat
        if blueprint.model.bound_values:
            self.state["rewards"] = torch.zeros(2, 2, blueprint.model.heads, device=device)
        self.published = self.model.flat
        if blueprint.model.average_period:
            self.published, self.state["online"] = self.model.flat.clone(), self.model.flat
        self.state["model"] = self.published
        self._prepare = Graphed(self._prepare_batch, device, list(self.state.values()))
        self._descend = Graphed(self._gradient_step, device, list(self.state.values()))
        self._explain = Graphed(self._explain_batch, device)

    def save(self) -> dict[str, Array]:
        """The published weights go under their own names, so that any program can read a checkpoint."""
        tensors = {name: to_array(tensor) for name, tensor in self.state.items()}
        named = self.model.named(tensors.pop("model"))
        return tensors | {f"model/{name}": array for name, array in named.items()}

    def restore(self, tensors: dict[str, Array]) -> None:
        """A checkpoint may have only the published weights. The optimisers then start afresh."""
        flat = to_array(self.published)
        for name, view in self.model.named(flat).items():
            view[...] = tensors[f"model/{name}"]
        tensors = dict.fromkeys(("online", "target"), flat) | tensors | {"model": flat}
        for name, tensor in self.state.items():
            tensor.copy_(torch.from_numpy(tensors[name])) if name in tensors else tensor.zero_()

    def refresh_target(self) -> None:
        self.target.flat.copy_(self.model.flat)

    def publish(self, averaged_updates: int = 0, all_updates: int = 0) -> Tensor:
        """Moves the published weights toward the learner's: by that many updates' worth, or all the way."""
        # A young run averages over less, or its first weights would linger.
        period = min(self.model.settings.average_period, 1 + (all_updates / 200) ** 2)
        share = 1 - (1 - 1 / period) ** averaged_updates if period and averaged_updates else 1
        return self.published.lerp_(self.model.flat, share) if period else self.published

    def learn(self, rule: Rule, draw: Draw) -> Generator[None, None, tuple[dict[str, float], Array | None]]:
        """Pauses after each gradient step. Returns their mean measurements and, for priorities, each |δ|."""
        counted = draw.tape.roles == STEP
        weights = counted.astype(np.float32) if draw.importance is None else counted * draw.importance
        batch = self._prepare(rule, weights, *draw.tape)
        self._latest = batch["targets"], batch["values"], weights
        errors = to_array(batch["errors"])[: len(weights)] if "errors" in batch else None
        totals: dict[str, float] = {}
        for _ in range(rule.epochs):
            pieces = self._minibatches(rule, weights)
            for rows, shares in pieces:
                for name, value in self._descend.fetch(rule, batch, rows, shares).items():
                    totals[name] = totals.get(name, 0) + value.item() / (rule.epochs * len(pieces))
                yield
        return totals, errors

    def fit(self) -> dict[str, float]:
        """The share of the last batch's targets' variance that the critic explained, in its first head."""
        if self.model.critic is None:
            return {}
        *columns, weights = self._latest
        targets, values = (to_array(column[:, 0])[weights.nonzero()[0]].astype(float) for column in columns)
        variance = targets.var()
        return {"explained_variance": 1 - float((targets - values).var() / variance)} if variance > 0 else {}

    def explain(self, rule: Rule, tape: Tape, arm: int = 0) -> dict[str, Array]:
        """What `learn` would aim at, for each transition."""
        rows = np.flatnonzero(tape.roles == STEP)
        return {name: column[rows] for name, column in self._explain.fetch(rule, arm, *tape).items()}

    def _minibatches(self, rule: Rule, weights: Array) -> list[tuple[Array, Array]]:
        """Rows, and their shares of the loss. A model with memory takes whole lanes of them."""
        lane, counted = self.model.memory.lane if self.model.memory else 1, np.flatnonzero(weights)
        lanes = np.unique(counted // lane) if lane > 1 else counted
        count = min(max(round(len(counted) / rule.minibatch_size), 1), rule.max_minibatches, len(lanes))
        lanes = self._random.permutation(lanes) if count > 1 else lanes
        # The last lane may run past the tape, whose last row has no weight.
        rows = np.minimum(lanes[:, None] * lane + np.arange(lane), len(weights) - 1)
        pieces = [(piece, weights[piece]) for piece in map(np.ravel, np.array_split(rows, count))]
        return [(piece, shares / np.float32(np.count_nonzero(shares))) for piece, shares in pieces]

    def _targets(self, rule: Rule, tape: Tape) -> Columns:
        batch = rule.targets(self.model, self.target, tape)
        if "rewards" in self.state:
            batch["extremes"] = extremes(self.state["rewards"], tape)
            batch["targets"] = bounded(batch["targets"], batch["extremes"], self.model.arms, rule.gamma)
        return batch

    @torch.no_grad()
    def _explain_batch(self, rule: Rule, arm: int, *columns: Tensor) -> Columns:
        model, tape = self.model, Tape(*columns)
        batch, terms = self._targets(rule, tape), rewards_of(model, tape, rule.gamma)
        heads = {
            "values": batch["values"],
            "returns": lambda_returns(*terms, batch["next_values"], tape.lambdas(1)),
            "td_errors": td_errors(batch["values"], *terms, batch["next_values"]),
        }
        mixed = {name: model.arms.mix(column)[:, arm] for name, column in heads.items()}
        mixed |= {name: batch[name][:, arm] for name in ("advantages", "traces")}
        return mixed | by_head(model, arm, "targets", batch["targets"])

    @torch.no_grad()
    def _prepare_batch(self, rule: Rule, weights: Tensor, *columns: Tensor) -> Columns:
        """Works out the targets, and then lets the normalisers see the batch."""
        model, tape = self.model, Tape(*columns)
        batch = self._targets(rule, tape)
        if "rewards" in self.state:
            self.state["rewards"].copy_(batch.pop("extremes"))
        if model.critic is not None and rule.rate("critic"):
            model.critic.observe(batch["targets"], batch["values"], weights)
        if model.critic is not None and self._prioritized:
            batch["errors"] = (
                model.critic.inside(batch["targets"]) - model.critic.inside(batch["values"])
            ).norm(dim=1)
        if model.advantages is not None and rule.rate("policy"):
            model.advantages.observe(batch["advantages"], weights)
        if any(map(rule.rate, self._parts)):
            model.encoder.observe(tape.observations, weights)
        return batch | tape._asdict() | {"firsts": tape.firsts()}

    def _gradient_step(self, rule: Rule, batch: Columns, rows: Tensor, shares: Tensor) -> Columns:
        minibatch = Minibatch(batch, rows)
        recurrent = [minibatch["states"], minibatch["firsts"]] if self.model.memory else []
        minibatch["features"] = self.model.unroll(minibatch["observations"], *recurrent)
        if "counted" in batch:
            shares = shares * minibatch["counted"]
        losses = rule.losses(self.model, minibatch)
        parts = {part: each for part, each in self._parts.items() if part != "policy" or rule.trains_policy}
        found = gradients(torch.dot(losses["loss"].squeeze(1), shares.squeeze(1)), parts)
        with torch.no_grad():
            norms = []
            for part, gradient in found.items():
                norms.append(norm := torch.linalg.vector_norm(gradient))
                optimizer = self._optimizers[part]
                if isinstance(optimizer, TableSteps):
                    visited = self._visited(part, minibatch)[shares[:, 0] > 0].ravel()
                    optimizer.step(gradient * len(rows), visited, rule.rate(part), rule.step_size_power)
                else:
                    excess = (norm / rule.max_grad_norm).clamp_(min=1) if rule.max_grad_norm else None
                    optimizer.step(gradient, rule.rate(part), excess)
            means = torch.cat(list(losses.values()), 1).t() @ shares
            norm = functools.reduce(torch.hypot, norms)[None]
            return dict(zip(losses, means.unbind(), strict=True)) | {"gradient_norm": norm}

    def _visited(self, part: str, rows: "Minibatch") -> Tensor:
        """For each row, the entries of a table that it trains."""
        model, states = self.model, rows["features"]
        if part == "policy":
            return states * model.choices + torch.arange(model.choices)
        if model.settings.critic == "q":
            states = states * model.choices + rows["actions"]
        heads = model.settings.heads * model.settings.arms
        return states * heads + torch.arange(heads)


class Minibatch(dict[str, Tensor]):
    """Some rows of a batch. Only the columns that a rule asks for are gathered."""

    def __init__(self, batch: Columns, rows: Tensor) -> None:
        self._batch, self._rows = batch, rows

    def __missing__(self, name: str) -> Tensor:
        return self.setdefault(name, self._batch[name].index_select(0, self._rows))
