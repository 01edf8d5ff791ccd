"""A run's policy and critic, with everything that one version consists of."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bellwire.errors import too_much
from bellwire.tensors import Array
from bellwire_server.models.approximators import Network, Shape
from bellwire_server.models.arms import Arms
from bellwire_server.models.critics import BoxQ, Critic, DiscreteQ
from bellwire_server.models.distributions import NEVER, Categorical, Distribution
from bellwire_server.models.flat import Flat
from bellwire_server.models.layout import Layout
from bellwire_server.models.memory import Memory
from bellwire_server.models.moments import Moments
from bellwire_server.models.policies import Policy
from bellwire_server.models.ranges import ValueRange
from bellwire_server.models.torsos import Composite, Installed, Torso, built_in
from bellwire_server.operators import backups

BUILT_IN = "table", "mlp", "cnn"
# How many different ε there are, where it is spread.
LEVELS = 64
MAX_ROWS = 2**21
# The numbers that a forward pass holds.
MAX_ACTIVATIONS = 2**28


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: str
    critic: str
    policy: str
    seed: int
    hidden_layers: int = 2
    hidden_size: int = 64
    normalize_observations: bool = True
    images: str = "padded"
    action_scale: float | None = None
    normalize_returns: bool = True
    value_transform: bool = False
    intrinsic_weight: float | None = None
    target_period: int = 0
    average_period: int = 0
    epsilon: float = 0.01
    epsilon_start: float = 1.0
    epsilon_steps: int = 30_000
    epsilon_spread: float = 0.0
    memory: str = "none"
    memory_size: int = 64
    duelling: bool = False
    bound_values: bool = True
    arms: int = 1
    gamma_min: float

    @property
    def heads(self) -> int:
        return 1 if self.intrinsic_weight is None else 2

    @property
    def state_size(self) -> int:
        return 0 if self.memory == "none" else self.memory_size

    def epsilon_after(self, transitions: int) -> float:
        left = max(1 - transitions / self.epsilon_steps, 0)
        return self.epsilon + left * (self.epsilon_start - self.epsilon)


class Model(Flat):
    """`lane` is how many rows in a row the gradient of a recurrent core flows through."""

    epsilon: Tensor
    exponents: Tensor

    def __init__(
        self, observations: Layout, actions: Layout, settings: ModelSettings, lane: int, device: torch.device
    ) -> None:
        super().__init__()
        self.settings = settings
        table, normalize = settings.model == "table", settings.normalize_observations
        padded = settings.images == "padded"
        self.encoder = encoder = (
            built_in(observations, normalize, padded, joint=table)
            if settings.model in BUILT_IN
            else Installed(observations, normalize, padded, settings.model, settings.seed)
        )
        hidden = [settings.hidden_size] * settings.hidden_layers
        shape = Shape(encoder.size, encoder.lookup, None if table else hidden)
        self.memory = None
        if settings.state_size:
            self.memory = Memory(
                encoder.size, encoder.lookup, settings.hidden_size, settings.state_size, lane
            )
            shape = Shape(self.memory.size, False, hidden, first=False)
        self.arms = Arms(settings.arms, settings.intrinsic_weight, settings.gamma_min)
        self.policy = Policy(shape, actions, settings.action_scale) if settings.policy == "network" else None
        self.critic = _critic(shape, self.arms, actions, settings)
        self.advantages = Moments(1, memory=256) if self.policy and not table else None
        # It comes last, so that the flat vectors of format 1 are the beginning of today's.
        self.value_range = ValueRange(self.critic.heads) if self.critic and settings.bound_values else None
        if self.policy is None:
            self.register_buffer("epsilon", torch.tensor([settings.epsilon_start]))
        spread = torch.linspace(0, settings.epsilon_spread, LEVELS if settings.epsilon_spread else 1)
        self.register_buffer("exponents", 1 + spread, persistent=False)

        # The width of a mask, and the most rows that one pass may have.
        self.choices = actions.choices
        lookups = len(observations.sizes) if encoder.lookup else 1
        outputs = (actions.grid + actions.numbers) * settings.heads * settings.arms
        width = max(outputs, sum(shape.hidden or []), lookups * (shape.hidden or [outputs])[0])
        width += 8 * settings.state_size + (encoder.activations if isinstance(encoder, Torso) else 0)
        self.max_rows = min(MAX_ROWS, MAX_ACTIVATIONS // width)
        if self.max_rows < 2:
            raise too_much(f"the model holds {width:,} numbers for each row, which is too many to learn with")
        self.flatten(device)

    def initialize(self, random: np.random.Generator) -> None:
        for module in self.modules():
            if isinstance(module, Network | Composite | Memory):
                module.initialize(random)

    def bounded(self, values: Tensor) -> Tensor:
        """Estimates of the critic's, held within what the rewards allow."""
        return values if self.value_range is None else self.value_range.clamp(values)

    def step(self, observations: Tensor, states: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """The features of one observation of each agent and, if there is memory, its next "states"."""
        features = self.encoder.forward(observations)
        if states is None or self.memory is None:
            return features, {}
        features, states = self.memory.step(features, states)
        return features, {"states": states}

    def unroll(
        self, observations: Tensor, states: Tensor | None = None, starts: Tensor | None = None
    ) -> Tensor:
        """The features of sequences that lie end to end. Only memory needs the `states` and `starts`."""
        features = self.encoder.forward(observations)
        if self.memory is None:
            return features
        assert states is not None and starts is not None  # noqa: PT018
        return self.memory.unroll(features, states, starts, self.memory.lane)[0]

    @torch.no_grad()
    def recall(self, observations: Array, lengths: Array, first: Array) -> Array:
        """Every row's state, for sequences of these lengths and these first states."""
        assert self.memory is not None
        features = self.encoder.forward(torch.from_numpy(observations).to(self.flat.device))
        return self.memory.recall(features, lengths, first)

    def q(self, features: Tensor) -> Tensor:
        """[rows, actions, heads]."""
        assert isinstance(self.critic, DiscreteQ)
        return self.critic.all(features)

    def probs(self, policy: str, features: Tensor, masks: Tensor | None, q: Tensor) -> Tensor:
        """[rows, actions, arms] of the "greedy", "epsilon_greedy" or "network" policy.

        The first two follow the mix of `q`. Where ε is spread, it is that of an episode on average.
        """
        if policy == "network":
            assert self.policy is not None
            return self.policy.forward(features, masks).describe()["probs"][:, :, None]
        scores, masks = self.arms.mix(q), None if masks is None else masks[:, :, None]
        if policy == "greedy":
            return backups.greedy(scores, masks)
        return backups.epsilon_greedy(scores, masks, (self.epsilon**self.exponents).mean())

    def distribution(
        self, features: Tensor, masks: Tensor | None, arms: Tensor | None = None, levels: Tensor | None = None
    ) -> Distribution:
        """The policy that acts, by each row's arm and level of ε. Without them it is the first of both."""
        if (policy := self.policy) is not None:
            return policy.forward(features, masks)
        scores = self.arms.mix(self.q(features))
        scores = scores[:, :, 0] if arms is None else scores.take_along_dim(arms[:, None], 2)[:, :, 0]
        epsilon = self.epsilon if levels is None else self.epsilon ** self.exponents[levels]
        return Categorical(backups.epsilon_greedy(scores, masks, epsilon).log().clamp_(min=NEVER))


def _critic(shape: Shape, arms: Arms, actions: Layout, settings: ModelSettings) -> Critic | None:
    common = shape, arms, settings.normalize_returns, settings.value_transform
    if settings.critic == "q":
        return (
            BoxQ(*common, actions, settings.action_scale)
            if actions.numbers
            else DiscreteQ(*common, actions, settings.duelling)
        )
    return Critic(*common) if settings.critic == "v" else None
