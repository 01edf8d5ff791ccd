"""A module whose tensors are all views of one vector."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from bellwire.tensors import Array


class Flat(nn.Module):
    """One copy of `flat` publishes or restores all its weights and normalisers. What learns comes first."""

    def flatten(self, device: torch.device) -> None:
        """A subclass calls this once it has all its parts."""
        self.to(device)
        tensors: dict[str, Tensor] = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self.learned_size = sum(tensor.numel() for tensor in tensors.values())
        placed = set(map(id, tensors.values()))
        # An installed network may have tied tensors, and constants of other types.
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
        for module in self.modules():
            # On a few rows, nn.Module's way of finding an attribute takes longer than using it.
            if type(module).__module__.startswith(__package__):
                vars(module).update(module.named_children(), **dict(module.named_buffers(recurse=False)))

    def parts(self) -> dict[str, tuple[list[nn.Parameter], Tensor]]:
        """The parameters of each child that learns, as a list and as one flat view."""
        parts = {}
        for part, module in self.named_children():
            if named := {name: p for name, p in module.named_parameters(part) if p.requires_grad}:
                spans = [self._layout[name][0] for name in named]
                parts[part] = list(named.values()), self.flat[spans[0].start : spans[-1].stop]
        return parts

    def tracked(self) -> dict[str, Tensor]:
        """The buffers that its parts list as `TRACKED`. A checkpoint has them, and a version does not."""
        return {
            f"tracked/{path}.{name}": module.get_buffer(name)
            for path, module in self.named_modules()
            for name in getattr(module, "TRACKED", ())
        }

    def named(self, flat: Array) -> dict[str, Array]:
        """Splits a copy of `flat` into views of its tensors."""
        return {name: flat[span].reshape(shape) for name, (span, shape) in self._layout.items()}

    def assign(self, named: Mapping[str, Array]) -> None:
        """Overwrites the tensors of those names."""
        for name, array in named.items():
            self.flat[self._layout[name][0]].copy_(torch.from_numpy(array).ravel())
