"""One update: a rule's targets for a tape, and gradient steps toward them."""

import contextlib
import functools
from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.devices import Graphs, to_array
from bellwire_server.experience.tape import STEP, Draw, Tape
from bellwire_server.models.answers import by_head
from bellwire_server.models.approximators import is_blank
from bellwire_server.models.inputs import InputMoments
from bellwire_server.operators.backups import td_errors
from bellwire_server.operators.returns import lambda_returns
from bellwire_server.rules.optimizers import Adam, TableSteps, gradients, restore_state, state_of
from bellwire_server.rules.policies import PolicyRule
from bellwire_server.rules.rule import Columns, Rule, rewards_of
from bellwire_server.rules.trust_region import TrustRegion
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.upgrades import upgraded_checkpoint
from bellwire_storage.records import within

# Below this learning rate, what moves a model without a gradient slows down with it.
FULL_PACE = 1e-4


class Trainer:
    """Has the model that learns, its target network and its optimisers.

    `state` is all of their tensors, and `published` is the weights that others see.
    """

    def __init__(self, spec: RunSpec, device: torch.device, random: np.random.Generator) -> None:
        self._random, self._prioritized = random, bool(spec.settings.priority_exponent)
        self._gamma = spec.settings.gamma
        self.model = self.target = spec.build_model(device)
        self._parts = self.model.parts()
        optimizer = TableSteps if spec.settings.model == "table" else Adam
        self._optimizers = {part: optimizer(flat) for part, (_, flat) in self._parts.items()}
        self.state = state_of(self._optimizers) | self.model.tracked()
        if spec.settings.target_period:
            self.target = spec.build_model(device)
            self.state["target"] = self.target.flat
        self._average = None
        if spec.settings.average_period:
            self._average, self.state["online"] = spec.build_model(device), self.model.flat
        self.state["model"] = self.published = (self._average or self.model).flat
        self._trust_region = TrustRegion(self.model, device)
        self._prepare = Graphs(device).wrap(self._prepare_batch, list(self.state.values()))
        self._descend = Graphs(device).wrap(self._gradient_step, list(self.state.values()))
        self._explain = Graphs(device).wrap(self._explain_batch)

    def save(self) -> dict[str, Array]:
        """The published weights go under their own names, so that any program can read a checkpoint."""
        tensors = {name: to_array(tensor) for name, tensor in self.state.items()}
        named = self.model.named(tensors.pop("model"))
        return tensors | {f"model/{name}": array for name, array in named.items()}

    def restore(self, tensors: dict[str, Array]) -> None:
        """A checkpoint may have only the published weights. The optimisers then start afresh."""
        flat, tracked = to_array(self.published), within("tracked", tensors)
        tensors = upgraded_checkpoint(tensors, self.model, self._gamma)
        for name, view in self.model.named(flat).items():
            view[...] = tensors[f"model/{name}"]
        restore_state(self.state, dict.fromkeys(("online", "target"), flat) | tensors | {"model": flat})
        if not tracked:
            self.anchor()

    def assign(self, named: dict[str, Array]) -> None:
        """Lays these tensors over the published weights, and learns on from the result."""
        model = self.model
        model.assign(model.named(to_array(self.published)) | named)
        self.anchor()
        if model.value_range and any(name.startswith("critic.") for name in named):
            known = "value_range.low" in named and (model.value_range.low <= model.value_range.high).all()
            if not (known or is_blank(model.critic)):
                model.value_range.open()
        self.refresh_target()
        self.publish()

    def anchor(self) -> None:
        """Holds the inputs' scale where it is, unless the weights have learned nothing that depends on it."""
        if not (is_blank(self.model.policy) and is_blank(self.model.critic)):
            for module in self.model.modules():
                if isinstance(module, InputMoments):
                    module.anchor()

    def learns(self, rule: Rule) -> bool:
        return any(map(rule.rate, self._parts))

    def refresh_target(self) -> None:
        self.target.flat.copy_(self.model.flat)

    def publish(self, averaged_updates: int = 0, all_updates: int = 0) -> Tensor:
        """Moves the published weights toward the learner's: by that many updates' worth, or all the way.

        Only what gradients train is averaged. Normalisers, the range of values and ε are the learner's.
        """
        model, average = self.model, self._average
        if average is None or not averaged_updates:
            return self.published.copy_(model.flat)
        # A young run averages over less, or its first weights would linger.
        period = min(model.settings.average_period, 1 + (all_updates / 200) ** 2)
        kept = (1 - 1 / period) ** averaged_updates
        if average.critic and model.critic:
            # The old average also counts for less once the values have changed their scale.
            kept *= min(1.1 * average.critic.rescale_to(model.critic), 1)
        learned = model.learned_size
        average.flat[:learned].lerp_(model.flat[:learned], 1 - kept)
        average.flat[learned:].copy_(model.flat[learned:])
        return self.published

    def learn(self, rule: Rule, draw: Draw) -> Generator[None, None, tuple[dict[str, float], Array | None]]:
        """Pauses after each gradient step. Returns their mean measurements and, for priorities, each |δ|."""
        counted = draw.tape.roles == STEP
        weights = counted.astype(np.float32) if draw.importance is None else counted * draw.importance
        batch = self._prepare(rule, weights, *(draw.tape[name] for name in Tape.__annotations__))
        self._latest = batch["targets"], batch["values"], weights
        errors = to_array(batch["errors"])[: len(weights)] if "errors" in batch else None
        totals: dict[str, float] = {}
        with contextlib.ExitStack() as stack:
            for epoch in range(rule.epochs):
                pieces = self._minibatches(rule, weights)
                if not epoch and isinstance(rule, PolicyRule) and rule.max_kl:
                    stack.enter_context(self._trust_region.bounding(rule.max_kl, batch, pieces[0][0], totals))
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

    def explain(self, rule: Rule, tape: Tape, steps: Array, arm: int = 0) -> dict[str, Array]:
        """What `learn` would aim at, for the rows that are `steps`. One that was set aside has zeros."""
        kept, columns = (
            tape.roles[steps, 0] == STEP,
            self._explain.fetch(rule, arm, *(tape[name] for name in Tape.__annotations__)),
        )
        return {name: np.where(kept, column[steps], np.float32(0)) for name, column in columns.items()}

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

    def _targets(self, rule: Rule, tape: Tape, learning: bool) -> Columns:
        """The range of values takes the tape's rewards in, for good only if the critic is `learning`."""
        if (value_range := self.model.value_range) is None:
            return rule.targets(self.model, self.target, tape)
        earlier = [] if learning else [(end, end.clone()) for end in value_range.buffers()]
        try:
            value_range.cover(*rewards_of(self.model, tape, rule.gamma))
            return rule.targets(self.model, self.target, tape)
        finally:
            for end, before in earlier:
                end.copy_(before)

    @torch.no_grad()
    def _explain_batch(self, rule: Rule, arm: int, *columns: Tensor) -> Columns:
        model, tape = self.model, Tape(**dict(zip(Tape.__annotations__, columns, strict=True)))
        batch, terms = self._targets(rule, tape, learning=False), rewards_of(model, tape, rule.gamma)
        values = model.bounded(batch["values"])
        heads = {
            "values": values,
            "returns": lambda_returns(*terms, batch["next_values"], tape.lambdas(1)),
            "td_errors": td_errors(values, *terms, batch["next_values"]),
        }
        mixed = {name: model.arms.mix(column)[:, arm] for name, column in heads.items()}
        mixed |= {name: batch[name][:, arm] for name in ("advantages", "traces")}
        return mixed | by_head(model, arm, "targets", batch["targets"])

    @torch.no_grad()
    def _prepare_batch(self, rule: Rule, weights: Tensor, *columns: Tensor) -> Columns:
        """Works out the targets, and then lets the normalisers see the batch."""
        model, tape = self.model, Tape(**dict(zip(Tape.__annotations__, columns, strict=True)))
        batch = self._targets(rule, tape, learning=bool(rule.rate("critic")))
        if model.critic is not None and rule.rate("critic"):
            model.critic.observe(batch["targets"], batch["values"], weights, _pace(rule.rate("critic")))
        if model.critic is not None and self._prioritized:
            batch["errors"] = (
                model.critic.inside(batch["targets"]) - model.critic.inside(batch["values"])
            ).norm(dim=1)
        if model.advantages is not None and rule.rate("policy"):
            model.advantages.observe(batch["advantages"], weights)
        if self.learns(rule):
            model.encoder.observe(tape.observations, weights, _pace(rule.learning_rate))
        return batch | dict(tape.columns) | {"firsts": tape.firsts()}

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
                if not rule.rate(part):
                    continue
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


def _pace(learning_rate: float) -> float:
    return min(learning_rate / FULL_PACE, 1)


class Minibatch(dict[str, Tensor]):
    """Some rows of a batch. Only the columns that a rule asks for are gathered."""

    def __init__(self, batch: Columns, rows: Tensor) -> None:
        self._batch, self._rows = batch, rows

    def __missing__(self, name: str) -> Tensor:
        return self.setdefault(name, self._batch[name].index_select(0, self._rows))
