"""A run's policy and critic, with everything that one version consists of."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.spaces import Box, Space
from bellwire.tensors import Array
from bellwire_server.models.critics import Critic
from bellwire_server.models.distributions import Distribution
from bellwire_server.models.encoders import encoder_for
from bellwire_server.models.moments import Moments
from bellwire_server.models.network import Network
from bellwire_server.models.policies import policy_for


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: str = "mlp"
    critic: str = "v"
    hidden_layers: int = 2
    hidden_size: int = 64
    normalize_observations: bool = True
    normalize_returns: bool = True


class Model(nn.Module):
    """All weights and normalisers are views of `flat`, so one copy publishes or restores a version."""

    def __init__(
        self, observation_space: Space, action_space: Space, settings: ModelSettings, device: torch.device
    ) -> None:
        super().__init__()
        self.encoder = encoder_for(observation_space, settings.normalize_observations)
        sizes = [self.encoder.size] + [settings.hidden_size] * settings.hidden_layers
        self.policy = policy_for(action_space, sizes, self.encoder.lookup)
        self.critic = Critic(sizes, self.encoder.lookup, settings.normalize_returns)
        self.width = max(
            *sizes[1:], action_space.size if isinstance(action_space, Box) else action_space.n, 1
        )
        self.choices = 0 if isinstance(action_space, Box) else action_space.n
        self.advantages = Moments(1, memory=256)
        self.to(device)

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

    def distribution(self, features: Tensor, masks: Tensor | None) -> Distribution:
        return self.policy.forward(features, masks)

    def parts(self) -> dict[str, tuple[list[nn.Parameter], Tensor]]:
        """The policy's and the critic's parameters, each as a list and as one flat view."""
        parts = {}
        for part in ("policy", "critic"):
            named = dict(self.get_submodule(part).named_parameters(part))
            spans = [self._layout[name][0] for name in named]
            parts[part] = list(named.values()), self.flat[spans[0].start : spans[-1].stop]
        return parts

    def named(self, flat: Array) -> dict[str, Array]:
        """Splits a copy of `flat` into its tensors."""
        return {name: flat[span].reshape(shape) for name, (span, shape) in self._layout.items()}

    def joined(self, named: Mapping[str, Array]) -> Array:
        """The inverse of `named`."""
        return np.concatenate([named[name].ravel() for name in self._layout])
