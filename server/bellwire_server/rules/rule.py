"""What every update rule has: its declarations, its networks, and the loop around its gradient step."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Hashable, Set
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bellwire.settings import bad_settings
from bellwire.tensors import Array
from bellwire_server.devices import Graphs, to_array
from bellwire_server.experience.tape import STEP, Draw, Lacks, Tape
from bellwire_server.models.model import Model
from bellwire_server.models.networks import Networks
from bellwire_server.models.optimizers import gradients
from bellwire_server.models.precision import reduced_precision
from bellwire_server.rules import explanations, scaling, trust_region
from bellwire_server.rules.batches import Columns, Minibatch, split_into_minibatches
from bellwire_server.settings.table import ROWS, Call, Draft, Settings

Defaults = dict[str, Any]

# The settings whose values a CUDA graph of an update holds. Rates are tensors, and are not among them.
CAPTURED = [name for name, row in ROWS.items() if Call.UPDATE in row.calls and "learning_rate" not in name]


class Outcome(NamedTuple):
    """What one update measured."""

    metrics: dict[str, float]
    errors: Array | None  # Each row's |δ|, if the replay has priorities.
    gradient_steps: int


class Rule(ABC):
    """An algorithm. Its class declares its settings and needs, and an instance updates a run's networks.

    A subclass writes `targets` and `gradient_step` in tensor operations alone, with no `.item()`, so that a
    CUDA graph can hold them.
    """

    # The critics that it can use.
    critics: ClassVar[tuple[str, ...]]
    trains_policy: ClassVar[bool] = False
    # A rule that needs another policy network or further critics brings a subclass.
    model_class: ClassVar[type[Model]] = Model
    # Whether the rule has a target network that it moves itself, and not by `target_period`.
    has_slow_target: ClassVar[bool] = False
    # Whether its updates may compute the networks' inner layers in bfloat16.
    allows_bfloat16: ClassVar[bool] = False
    # One minibatch in this many has `policy_turn` set, for a policy that steps less often than its critic.
    policy_period: ClassVar[int] = 1

    @classmethod
    @abstractmethod
    def defaults(cls, run: Draft) -> Defaults:
        """Returns defaults for the rule's own settings, and any that override those in `settings.table`."""

    @classmethod  # noqa: B027
    def check(cls, run: Draft) -> None:
        """Refuses settings or spaces that the rule cannot serve."""

    @classmethod
    def check_change(cls, before: Draft, after: Draft, changed: Set[str]) -> None:
        """Refuses a change to the run's stored settings that the rule cannot follow. `changed` names them."""
        if cls.evaluated_policy(before) != cls.evaluated_policy(after):
            names = sorted(changed)
            raise bad_settings(
                f"changing {', '.join(names)} would change whose values the run answers with; "
                "create a new run, and give it this one's weights",
                *names,
            )

    @classmethod
    def needs(cls, settings: Settings) -> Lacks:
        """What experience must not lack. A rule that needs endings is given only whole episodes."""
        return Lacks.NOTHING

    @classmethod
    def evaluated_policy(cls, settings: Settings) -> str:
        """The policy whose values a Q critic learns: "greedy", "epsilon_greedy" or "network"."""
        return settings.policy

    @classmethod
    def serves_arms(cls, settings: Settings) -> bool:
        """Whether it learns each arm's Q from the steps of any other arm."""
        return False

    def __init__(
        self,
        settings: Settings,
        networks: Networks,
        build_model: Callable[[], Model],
        graphs: Graphs,
        random: np.random.Generator,
    ) -> None:
        """Takes the rule's networks from `networks`, and builds those that are not there yet.

        All rules of a run share one `networks`: the run's own rule, and any other that an Update call names.
        """
        self.settings = settings
        self.networks = networks
        self._random = random
        self.model = networks.trained("online", build_model)
        self.target = self.model
        if settings.target_period or self.has_slow_target:
            self.target = networks.copy("target", self.model, build_model)

        # A kernel on the CPU reads a rate as a double, and one on a GPU as a float.
        dtype = torch.float64 if graphs.device.type == "cpu" else torch.float32
        self._rates: dict[str, float] = {}
        self._rate_tensors = {
            part: torch.zeros((), dtype=dtype, device=graphs.device) for part in self.learning_rates()
        }
        self._graph_key: Hashable = None
        self.configure(settings)
        self._prepare = graphs.wrap(self._prepare_batch, networks.state, self._current_key)
        self._step = graphs.wrap(self._step_on_rows, networks.state, self._current_key)
        self._explain = graphs.wrap(self._explain_batch, key=self._current_key)
        self._describe_policy = graphs.wrap(functools.partial(trust_region.describe_policy, self.model))

    def learning_rates(self) -> dict[str, float]:
        """The rate of each part of the networks that the rule trains."""
        settings = self.settings
        rate = 1.0 if settings.learning_rate is None else settings.learning_rate
        rates = {"encoder": rate, "memory": rate}
        if self.trains_policy:
            rates["policy"] = rate
        if self.model.critic is not None:
            rates["critic"] = rate if settings.critic_learning_rate is None else settings.critic_learning_rate
        return rates

    def noise(self, rows: int, random: np.random.Generator) -> dict[str, Array]:
        """Random columns to add to a tape, since a CUDA graph cannot draw them."""
        return {}

    @abstractmethod
    def targets(self, tape: Tape) -> Columns:
        """What to learn from each row. It runs once for each batch, with no gradient.

        For each head: "values", "next_values" and the critic's "targets". For their mix: "advantages".
        Also "traces", and anything that `gradient_step` needs. Rows whose "counted" is 0 are left out.
        """

    def td_columns(self, tape: Tape, batch: Columns) -> Columns:
        """Returns the exact "values" and "advantages", if `targets` left them out of `batch` to save time.

        Only priorities and the answers to callers need them.
        """
        return {}

    def inputs(self, rows: Minibatch) -> Tensor:
        """The observations from which a gradient step's "features" are made."""
        return rows["observations"]

    @abstractmethod
    def gradient_step(self, rows: Minibatch) -> Columns:
        """Calls `descend` for each loss, and returns metrics. `rows` has the tape and its `targets`."""

    def descend(self, losses: Tensor, rows: Minibatch, parts: Collection[str] | None = None) -> Tensor:
        """Steps those parts, or all, down the gradient of the mean loss. Returns the gradient's norm."""
        loss = torch.dot(losses.squeeze(1), rows["shares"].squeeze(1))
        parts = parts or self._rates
        optimizers = {part: each for part, each in self.networks.optimizers.items() if part in parts}
        norms = []
        for part, gradient in gradients(loss, optimizers).items():
            norms.append(torch.linalg.vector_norm(gradient))
            if self._rates[part]:
                optimizers[part].step(gradient, norms[-1], self._rate_tensors[part], self.settings, rows)
        norm: Tensor = functools.reduce(torch.hypot, norms)
        return norm[None]

    def configure(self, settings: Settings) -> None:
        """Takes on the settings for the next updates. A new rate needs no new CUDA graph, unless it is 0."""
        if self._rates and (settings is self.settings or settings == self.settings):
            return
        self.settings = settings
        self._rates = self.learning_rates()
        for part, rate in self._rates.items():
            self._rate_tensors[part].fill_(rate)
        self._graph_key = *(getattr(settings, name) for name in CAPTURED), *map(bool, self._rates.values())
        # Whether an update would change any weight.
        self.learns = any(self._rates.get(part) for part in self.networks.optimizers)

    def update(self, draw: Draw, number: int) -> Generator[None, None, Outcome]:
        """Makes one update from `draw`, yields after each gradient step, and returns what it measured.

        `number` is the run's count of updates, with this one. It decides when the target network is copied.
        """
        settings = self.settings
        steps = draw.tape.roles == STEP
        weights = steps.astype(np.float32) if draw.importance is None else steps * draw.importance
        batch = self._prepare(weights, **draw.tape.columns, **self.noise(len(weights), self._random))
        self._latest = batch["targets"], batch["values"], weights
        errors = to_array(batch["errors"])[: len(weights)] if "errors" in batch else None

        metrics: dict[str, float] = {}
        measured: defaultdict[str, list[float]] = defaultdict(list)
        minibatches = split_into_minibatches(weights, self.model.lane, settings, self._random)
        sample = minibatches[0][0]
        with trust_region.bounded(self.model, self._describe_policy, batch, sample, settings.max_kl, metrics):
            for epoch in range(settings.epochs):
                if epoch:
                    minibatches = split_into_minibatches(weights, self.model.lane, settings, self._random)
                for index, (rows, shares) in enumerate(minibatches):
                    policy_turn = index % self.policy_period == 0
                    for name, value in self._step.fetch(batch, rows, shares, policy_turn).items():
                        measured[name].append(value.item())
                    yield
        metrics |= {name: sum(values) / len(values) for name, values in measured.items()}
        if self.learns and settings.target_period and number % settings.target_period == 0:
            self.target.flat.copy_(self.model.flat)
        return Outcome(metrics, errors, settings.epochs * len(minibatches))

    def explained_variance(self) -> dict[str, float]:
        """Returns the latest update's "explained_variance", or {} with no critic or with constant targets."""
        return explanations.explained_variance(*self._latest) if self.model.critic is not None else {}

    def explain(self, tape: Tape, rows: Array, arm: int = 0) -> dict[str, Array]:
        """Returns the columns of a ComputeTargets answer for `arm`, at those `rows` of the tape.

        It changes nothing in the run. A row that was taken out as an outlier has zeros.
        """
        noise = self.noise(len(tape.roles), np.random.default_rng(0))
        columns = self._explain.fetch(arm, rows=None, **tape.columns, **noise)
        kept = tape.roles[rows, 0] == STEP
        return {name: np.where(kept, column[rows], np.float32(0)) for name, column in columns.items()}

    def _current_key(self) -> Hashable:
        return self._graph_key

    @torch.no_grad()
    def _prepare_batch(self, weights: Tensor, **columns: Tensor) -> Columns:
        """Works out the targets, and then lets the normalisers see the batch."""
        model = self.model
        tape = Tape(**columns)
        rates = {part: tensor for part, tensor in self._rate_tensors.items() if self._rates[part]}
        with (
            scaling.covering_rewards(model, tape, self.settings.gamma, keep="critic" in rates),
            reduced_precision(self.allows_bfloat16),
        ):
            batch = self.targets(tape)
        scaling.observe_targets(model, batch, weights, rates)
        if self.learns:
            model.encoder.observe(tape.observations, weights, scaling.pace(self._rate_tensors["encoder"]))
        if model.critic is not None and self.settings.priority_exponent:
            batch |= self.td_columns(tape, batch)
            errors = model.critic.inside(batch["targets"]) - model.critic.inside(batch["values"])
            batch["errors"] = errors.norm(dim=1)
        return batch | columns | {"firsts": tape.firsts()}

    def _step_on_rows(self, batch: Columns, rows: Tensor, shares: Tensor, policy_turn: bool) -> Columns:
        minibatch = Minibatch(batch, rows, policy_turn)
        minibatch["shares"] = shares * minibatch["counted"] if "counted" in batch else shares
        recurrent = [minibatch["states"], minibatch["firsts"]] if self.model.memory else []
        with reduced_precision(self.allows_bfloat16):
            minibatch["features"] = self.model.unroll(self.inputs(minibatch), *recurrent)
            return self.gradient_step(minibatch)

    @torch.no_grad()
    def _explain_batch(self, arm: int, **columns: Tensor) -> Columns:
        tape = Tape(**columns)
        with scaling.covering_rewards(self.model, tape, self.settings.gamma, keep=False):
            batch = self.targets(tape)
        batch |= self.td_columns(tape, batch)
        return explanations.columns_for_arm(self.model, tape, batch, self.settings.gamma, arm)
