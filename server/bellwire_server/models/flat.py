"""A module whose tensors are all views of one vector."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.tensors import Array
from bellwire_server.models.approximators import Network
from bellwire_server.models.ensembles import Ensemble
from bellwire_server.models.memory import Memory
from bellwire_server.models.optimizers import Adam, Optimizer, Part
from bellwire_server.models.torsos import Composite

Vector = TypeVar("Vector", Array, Tensor)


class Flat(nn.Module):
    """Keeps a module's weights and normalisers in the vector `flat`, so one copy publishes or restores all.

    The order within the vector is private to a process. Files have each tensor under its name.
    """

    def flatten(self, device: torch.device) -> None:
        """Moves the tensors into the vector, trained ones first. A subclass's `__init__` ends with this."""
        self.to(device)
        tensors: dict[str, Tensor] = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self.trained_size = sum(tensor.numel() for tensor in tensors.values())
        placed = set(map(id, tensors.values()))
        # An installed network may have tied tensors, and constants of other types.
        for name, tensor in self.state_dict(keep_vars=True).items():
            if tensor.dtype == torch.float32 and id(tensor) not in placed:
                tensors[name] = tensor
                placed.add(id(tensor))
        self.flat = torch.cat([tensor.detach().ravel() for tensor in tensors.values()])

        self._spans: dict[str, tuple[slice, torch.Size]] = {}
        start = 0
        for name, tensor in tensors.items():
            span = slice(start, start + tensor.numel())
            tensor.data = self.flat[span].view(tensor.shape)
            self._spans[name] = span, tensor.shape
            start = span.stop

        # Each child with parameters is a part, which has an optimiser and a learning rate of its own.
        self.parts: dict[str, Part] = {}
        for child, module in self.named_children():
            if parameters := {name: p for name, p in module.named_parameters(child) if p.requires_grad}:
                spans = [self._spans[name][0] for name in parameters]
                self.parts[child] = Part(parameters, self.flat[spans[0].start : spans[-1].stop])

        for module in self.modules():
            # On a few rows, nn.Module's way of finding an attribute takes longer than using it.
            if type(module).__module__.startswith(__package__):
                vars(module).update(module.named_children(), **dict(module.named_buffers(recurse=False)))

    def initialize(self, random: np.random.Generator) -> None:
        """Draws the first weights."""
        for module in self.modules():
            if isinstance(module, Network | Ensemble | Composite | Memory):
                module.initialize(random)

    def optimizer_for(self, part: str) -> Optimizer:
        return Adam(self.parts[part])

    def tracked(self) -> dict[str, Tensor]:
        """The buffers that modules list as `TRACKED`: statistics that learning needs and answers do not."""
        return {
            f"{path}.{name}": module.get_buffer(name)
            for path, module in self.named_modules()
            for name in getattr(module, "TRACKED", ())
        }

    def named(self, flat: Vector) -> dict[str, Vector]:
        """Splits `flat`, or a copy of it, into a view for each tensor."""
        return {name: flat[span].reshape(shape) for name, (span, shape) in self._spans.items()}

    def assign(self, named: Mapping[str, Array]) -> None:
        """Overwrites the tensors of those names."""
        for name, array in named.items():
            self.flat[self._spans[name][0]].copy_(torch.from_numpy(array).ravel())
