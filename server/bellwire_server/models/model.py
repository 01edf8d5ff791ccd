"""A run's policy and critic, with everything that one version consists of."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.errors import too_much
from bellwire.spaces import Box, Discrete, Space
from bellwire.tensors import Array
from bellwire_server.models.approximators import Network, Shape
from bellwire_server.models.critics import BoxQ, Critic, DiscreteQ
from bellwire_server.models.distributions import NEVER, Categorical, Distribution
from bellwire_server.models.encoders import Indices, Vectors
from bellwire_server.models.moments import Moments
from bellwire_server.models.policies import NormalPolicy, SoftmaxPolicy
from bellwire_server.operators import backups, transforms

MAX_ROWS = 2**21
# The numbers that a forward pass holds.
MAX_ACTIVATIONS = 2**28


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: str
    critic: str
    policy: str
    hidden_layers: int = 2
    hidden_size: int = 64
    normalize_observations: bool = True
    normalize_returns: bool = True
    value_transform: bool = False
    intrinsic_weight: float | None = None
    target_period: int = 0
    average_period: int = 0
    epsilon: float = 0.01
    epsilon_start: float = 1.0
    epsilon_steps: int = 30_000

    @property
    def heads(self) -> int:
        return 1 if self.intrinsic_weight is None else 2


class Model(nn.Module):
    """All weights and normalisers are views of `flat`, so one copy publishes or restores a version."""

    epsilon: Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Box | Discrete,
        settings: ModelSettings,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.settings = settings
        table = settings.model == "table"
        self.encoder: Vectors | Indices = (
            Vectors(observation_space, settings.normalize_observations)
            if isinstance(observation_space, Box)
            else Indices(observation_space, joint=table)
        )
        hidden = [settings.hidden_size] * settings.hidden_layers
        shape = Shape(self.encoder.size, self.encoder.lookup, None if table else hidden)
        self.policy = _policy(shape, action_space) if settings.policy == "network" else None
        self.critic = _critic(shape, action_space, settings)
        self.advantages = Moments(1, memory=256) if self.policy and not table else None
        if self.policy is None:
            self.register_buffer("epsilon", torch.tensor([settings.epsilon_start]))
        self.to(device)

        # The width of a mask, and the most rows that one pass may have.
        self.choices = action_space.n if isinstance(action_space, Discrete) else 0
        lookups = len(self.encoder.offsets) if isinstance(self.encoder, Indices) else 1
        outputs = action_space.size if isinstance(action_space, Box) else self.choices * settings.heads
        width = max(outputs, sum(shape.hidden or []), lookups * (shape.hidden or [outputs])[0])
        self.max_rows = min(MAX_ROWS, MAX_ACTIVATIONS // width)
        if self.max_rows < 2:
            raise too_much(f"the model holds {width:,} numbers for each row, which is too many to learn with")

        tensors = dict(self.named_parameters()) | self.state_dict(keep_vars=True)
        self.flat = torch.cat([tensor.detach().ravel() for tensor in tensors.values()])
        self._layout: dict[str, tuple[slice, torch.Size]] = {}
        start = 0
        for name, tensor in tensors.items():
            span = slice(start, start := start + tensor.numel())
            tensor.data = self.flat[span].view(tensor.shape)
            self._layout[name] = span, tensor.shape

    def initialize(self, random: np.random.Generator) -> None:
        for module in self.modules():
            if isinstance(module, Network):
                module.initialize(random)

    def anneal(self, transitions: int) -> None:
        """Sets ε for a run that has had this much experience."""
        if self.policy is None:
            settings, left = self.settings, max(1 - transitions / self.settings.epsilon_steps, 0)
            self.epsilon.fill_(settings.epsilon + left * (settings.epsilon_start - settings.epsilon))

    def mix(self, values: Tensor) -> Tensor:
        """The heads as the one value that the policy follows."""
        return transforms.mix(values, self.settings.intrinsic_weight)

    def q(self, features: Tensor) -> Tensor:
        """[rows, actions, heads]."""
        assert isinstance(self.critic, DiscreteQ)
        return self.critic.all(features)

    def probs(self, policy: str, features: Tensor, masks: Tensor | None, q: Tensor) -> Tensor:
        """The "greedy", "epsilon_greedy" or "network" policy. The first two follow the mix of `q`."""
        if policy == "network":
            assert isinstance(self.policy, SoftmaxPolicy)
            return self.policy.forward(features, masks).log_probs.exp()
        scores = self.mix(q)[:, :, 0]
        return (
            backups.greedy(scores, masks)
            if policy == "greedy"
            else backups.epsilon_greedy(scores, masks, self.epsilon)
        )

    def distribution(self, features: Tensor, masks: Tensor | None) -> Distribution:
        """The policy that acts."""
        if (policy := self.policy) is not None:
            return policy.forward(features, masks)
        return Categorical(
            self.probs("epsilon_greedy", features, masks, self.q(features)).log().clamp_(min=NEVER)
        )

    def parts(self) -> dict[str, tuple[list[nn.Parameter], Tensor]]:
        """The policy's and the critic's parameters, each as a list and as one flat view."""
        parts = {}
        for part, module in (("policy", self.policy), ("critic", self.critic)):
            if module is not None:
                named = dict(module.named_parameters(part))
                spans = [self._layout[name][0] for name in named]
                parts[part] = list(named.values()), self.flat[spans[0].start : spans[-1].stop]
        return parts

    def named(self, flat: Array) -> dict[str, Array]:
        """Splits a copy of `flat` into views of its tensors."""
        return {name: flat[span].reshape(shape) for name, (span, shape) in self._layout.items()}

    def assign(self, named: Mapping[str, Array]) -> None:
        """Overwrites the tensors of those names."""
        for name, array in named.items():
            self.flat[self._layout[name][0]].copy_(torch.from_numpy(array).ravel())


def _policy(shape: Shape, space: Box | Discrete) -> NormalPolicy | SoftmaxPolicy:
    return NormalPolicy(shape, space) if isinstance(space, Box) else SoftmaxPolicy(shape, space)


def _critic(shape: Shape, space: Box | Discrete, settings: ModelSettings) -> Critic | None:
    common = shape, settings.heads, settings.normalize_returns, settings.value_transform
    if settings.critic == "q":
        return BoxQ(*common, space) if isinstance(space, Box) else DiscreteQ(*common, space)
    return Critic(*common) if settings.critic == "v" else None
