"""Encoders with weights, which the policy and the critic share: the built-in one, and installed ones."""

import functools
import threading
from importlib.metadata import EntryPoint, entry_points
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.errors import not_now
from bellwire.spaces import Dict, Nest, Path, Space
from bellwire.tensors import Array
from bellwire_server.models.approximators import draw, limit, served_on_cpu, summed_rows
from bellwire_server.models.encoders import Indices, Vectors
from bellwire_server.models.images import Convolutions, Pixels
from bellwire_server.models.layout import Layout

GROUP = "bellwire.networks"
EMBEDDING = 64
# A CPU takes a batch in pieces of about this many numbers, which stay in its cache.
CACHED = 2**21
# Installed networks are built one at a time, as they draw their weights from torch's global generator.
ONE_BUILD = threading.Lock()


class Torso(nn.Module):
    """Standardises an observation's floats and images. A subclass turns them into features."""

    lookup = False
    size: int
    activations: int  # How many numbers a forward pass holds for each row.

    def __init__(self, layout: Layout, normalize: bool, padded: bool) -> None:
        super().__init__()
        self._layout = layout
        self.vectors = Vectors(layout.numbers, normalize) if layout.numbers else None
        self.pixels = cast(
            list[Pixels], nn.ModuleList(Pixels(part.space.shape, normalize, padded) for part in layout.images)
        )

    def observe(self, observations: Tensor, weights: Tensor, pace: Tensor) -> None:
        layout = self._layout
        if self.vectors:
            self.vectors.observe(layout.take(observations, layout.numeric), weights, pace)
        for pixels, part in zip(self.pixels, layout.images, strict=True):
            pixels.observe(layout.take(observations, [part]), weights, pace)

    def shift_images(self, observations: Tensor, draws: Tensor, share: float) -> Tensor:
        """Returns a copy of the observations, with their images moved as `Pixels.shift` describes."""
        layout, shifted = self._layout, observations.clone()
        for pixels, part in zip(self.pixels, layout.images, strict=True):
            layout.take(shifted, [part]).copy_(pixels.shift(layout.take(observations, [part]), draws, share))
        return shifted

    def _scaled(self, observations: Tensor) -> tuple[Tensor | None, Tensor | None, list[Tensor]]:
        layout = self._layout
        return (
            layout.take(observations, layout.indexed).long() if layout.indexed else None,
            self.vectors.forward(layout.take(observations, layout.numeric)) if self.vectors else None,
            [
                pixels.forward(layout.take(observations, [p]))
                for pixels, p in zip(self.pixels, layout.images, strict=True)
            ],
        )


class Composite(Torso):
    """Concatenates each image's convolutional features, the summed embeddings of choices, and the floats."""

    def __init__(self, layout: Layout, normalize: bool, padded: bool) -> None:
        super().__init__(layout, normalize, padded)
        self.convolutions = cast(
            list[Convolutions], nn.ModuleList(Convolutions(*each.shape, padded) for each in self.pixels)
        )
        self.size = layout.numbers + sum(each.size for each in self.convolutions)
        self.activations = len(layout.sizes) * EMBEDDING + sum(each.activations for each in self.convolutions)
        if layout.indexed:
            limit(layout.choices * EMBEDDING)
            self.indices = Indices(layout.sizes, joint=False)
            self.embeddings = nn.Parameter(torch.zeros(layout.choices, EMBEDDING))
            self.size += EMBEDDING

    def forward(self, observations: Tensor) -> Tensor:
        rows = max(CACHED // self.activations, 1)
        if served_on_cpu(observations) and len(observations) > rows:
            return torch.cat([self.forward(piece) for piece in torch.split(observations, rows)])
        indices, numbers, images = self._scaled(observations)
        features = [each.forward(image) for each, image in zip(self.convolutions, images, strict=True)]
        if indices is not None:
            features.append(summed_rows(self.embeddings, self.indices.forward(indices)))
        if numbers is not None:
            # A few numbers would be drowned out by the features beside them.
            features.append(numbers * max(EMBEDDING / numbers.shape[1], 1) ** 0.5)
        return torch.cat(features, 1)

    def initialize(self, random: np.random.Generator) -> None:
        for each in self.convolutions:
            each.initialize(random)
        if self._layout.indexed:
            draw(self.embeddings, random, len(self._layout.sizes) ** -0.5)


class Installed(Torso):
    """Encodes observations with a network that a package provides as a "bellwire.networks" entry point.

    The network maps observations, nested like their space, to [rows, features]. It runs in evaluation mode,
    so that a version always gives the same answer. Recurrent layers run in training mode, with no dropout.
    """

    def __init__(self, layout: Layout, normalize: bool, padded: bool, name: str, seed: int) -> None:
        super().__init__(layout, normalize, padded)
        try:
            with ONE_BUILD, torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(seed)
                self.network: nn.Module = installed()[name].load()(layout.space).eval()
                for module in self.network.modules():
                    # cuDNN refuses a backward pass through a recurrent layer in evaluation mode.
                    if isinstance(module, nn.RNNBase):
                        module.train().dropout = 0.0
                features = self.forward(torch.from_numpy(layout.blank(3)))
            if features.ndim != 2 or len(features) != 3 or features.dtype != torch.float32:
                raise ValueError(f"for 3 rows it gave {features.dtype} of shape {tuple(features.shape)}")
            if any(parameter.dtype != torch.float32 for parameter in self.network.parameters()):
                raise ValueError("its parameters are not all float32")
        except Exception as error:
            raise not_now(
                f"the installed network {name} must turn this space into [rows, features] of float32, "
                f"but {type(error).__name__}: {error}"
            ) from error
        self.size = features.shape[1]
        self.activations = self.size + 2 * layout.space.size

    def forward(self, observations: Tensor) -> Tensor:
        layout, (indices, numbers, images) = self._layout, self._scaled(observations)
        arrays = {part.path: image.contiguous() for part, image in zip(layout.images, images, strict=True)}
        for parts, columns in ((layout.indexed, indices), (layout.numeric, numbers)):
            if columns is not None:
                for part, array in zip(parts, columns.split([p.space.size for p in parts], 1), strict=True):  # type: ignore[no-untyped-call]
                    arrays[part.path] = array.reshape(-1, *part.space.shape)
        features: Tensor = self.network(_nested(layout.space, (), arrays))
        return features


def built_in(layout: Layout, normalize: bool, padded: bool) -> Vectors | Indices | Composite:
    if layout.discrete:
        return Indices(layout.sizes, joint=False)
    return (
        Composite(layout, normalize, padded)
        if layout.indexed or layout.images
        else Vectors(layout.numbers, normalize)
    )


def padded_weights(encoder: nn.Module, named: dict[str, Array]) -> dict[str, Array]:
    """Converts weights made for images="cropped" to fit `encoder`, which pads images, with the same answers.

    Returns all of `named`. The tensors that need no conversion are unchanged.
    """
    fitted = dict(named)
    for index, pixels in enumerate(encoder.pixels if isinstance(encoder, Torso) else ()):
        for statistic in ("mean", "std"):
            name = f"encoder.pixels.{index}.moments.{statistic}"
            if name in named and named[name].shape == (1,):
                fitted[name] = named[name].repeat(pixels.shape[0])
    for index, layers in enumerate(encoder.convolutions if isinstance(encoder, Composite) else ()):
        # The padding is below and to the right, so the cropped network's outputs are a corner of these.
        name = f"encoder.convolutions.{index}.dense.weight"
        height, width = layers.cropped
        weight = np.zeros((layers.size, *layers.outputs), np.float32)
        corner = weight[:, :height, :width]
        if name in named and named[name].shape == (layers.size, corner[0].size):
            corner[...] = named[name].reshape(corner.shape)
            fitted[name] = weight.reshape(layers.size, -1)
    return fitted


@functools.cache
def installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}


def _nested(space: Space, path: Path, arrays: dict[Path, Tensor]) -> Any:
    if not isinstance(space, Nest):
        return arrays[path]
    members = {key: _nested(member, (*path, key), arrays) for key, member in space.members.items()}
    return members if isinstance(space, Dict) else tuple(members.values())
