"""A run's policy and critic, with everything that one version consists of."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.errors import too_much
from bellwire.tensors import Array
from bellwire_server.models.approximators import Network, Shape
from bellwire_server.models.critics import BoxQ, Critic, DiscreteQ
from bellwire_server.models.distributions import NEVER, Categorical, Distribution
from bellwire_server.models.encoders import Indices, Vectors
from bellwire_server.models.layout import Layout
from bellwire_server.models.moments import Moments
from bellwire_server.models.policies import Policy
from bellwire_server.models.torsos import Composite, Installed, Torso
from bellwire_server.operators import backups, transforms

BUILT_IN = "table", "mlp", "cnn"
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
        self, observations: Layout, actions: Layout, settings: ModelSettings, device: torch.device
    ) -> None:
        super().__init__()
        self.settings = settings
        table = settings.model == "table"
        self.encoder = _encoder(observations, settings)
        hidden = [settings.hidden_size] * settings.hidden_layers
        shape = Shape(self.encoder.size, self.encoder.lookup, None if table else hidden)
        self.policy = Policy(shape, actions) if settings.policy == "network" else None
        self.critic = _critic(shape, actions, settings)
        self.advantages = Moments(1, memory=256) if self.policy and not table else None
        if self.policy is None:
            self.register_buffer("epsilon", torch.tensor([settings.epsilon_start]))
        self.to(device)

        # The width of a mask, and the most rows that one pass may have.
        self.choices = actions.choices
        lookups = len(observations.sizes) if shape.lookup else 1
        outputs = (actions.grid + actions.numbers) * settings.heads
        width = max(outputs, sum(shape.hidden or []), lookups * (shape.hidden or [outputs])[0])
        width += self.encoder.activations if isinstance(self.encoder, Torso) else 0
        self.max_rows = min(MAX_ROWS, MAX_ACTIVATIONS // width)
        if self.max_rows < 2:
            raise too_much(f"the model holds {width:,} numbers for each row, which is too many to learn with")

        # What learns comes first. An installed network may also have tied, frozen and constant tensors.
        tensors: dict[str, Tensor] = {n: p for n, p in self.named_parameters() if p.requires_grad}
        placed = set(map(id, tensors.values()))
        for name, tensor in self.state_dict(keep_vars=True).items():
            if tensor.dtype == torch.float32 and id(tensor) not in placed:
                tensors[name] = tensor
                placed.add(id(tensor))
        self.flat = torch.cat([tensor.detach().ravel() for tensor in tensors.values()])
        self._layout: dict[str, tuple[slice, torch.Size]] = {}
        start = 0
        for name, tensor in tensors.items():
            span = slice(start, start := start + tensor.numel())
            tensor.data = self.flat[span].view(tensor.shape)
            self._layout[name] = span, tensor.shape

    def initialize(self, random: np.random.Generator) -> None:
        for module in self.modules():
            if isinstance(module, Network | Composite):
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
            assert self.policy is not None
            return self.policy.forward(features, masks).describe()["probs"]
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
        """The parameters of the encoder, the policy and the critic, each as a list and as one flat view."""
        parts = {}
        for part, module in self.named_children():
            if named := {name: p for name, p in module.named_parameters(part) if p.requires_grad}:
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


def _encoder(layout: Layout, settings: ModelSettings) -> Vectors | Indices | Torso:
    normalize = settings.normalize_observations
    if settings.model not in BUILT_IN:
        return Installed(layout, normalize, settings.model, settings.seed)
    if layout.discrete:
        return Indices(layout.sizes, joint=settings.model == "table")
    return (
        Composite(layout, normalize)
        if layout.indexed or layout.images
        else Vectors(layout.numbers, normalize)
    )


def _critic(shape: Shape, actions: Layout, settings: ModelSettings) -> Critic | None:
    common = shape, settings.heads, settings.normalize_returns, settings.value_transform
    if settings.critic == "q":
        return BoxQ(*common, actions) if actions.numbers else DiscreteQ(*common, actions)
    return Critic(*common) if settings.critic == "v" else None
