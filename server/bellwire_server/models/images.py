"""Scaling an image, and the convolutions that turn it into features."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bellwire_server.models.approximators import draw, limit
from bellwire_server.models.layout import image_shape
from bellwire_server.models.moments import Moments

# Wider than that for numbers, as all that matters in a sparse picture lies far from its mean.
CLIP = 100.0
# For at least that many pixels a side: the features, and each layer's channels, kernel and stride.
PLANS: dict[int, list[Any]] = {
    64: [256, (32, 8, 4), (64, 4, 2), (64, 3, 1)],
    32: [256, (16, 8, 4), (32, 3, 1)],
    16: [128, (16, 4, 2), (32, 3, 1)],
    0: [128, (16, 3, 1)],
}


class Pixels(nn.Module):
    """Gives [rows, channels, height, width], standardised by the mean and deviation of all pixels."""

    def __init__(self, shape: tuple[int, ...], normalize: bool) -> None:
        super().__init__()
        self._axes = before, height, width, after = image_shape(shape)
        self.shape = before * after, height, width
        self.moments = Moments(1, memory=1e9) if normalize else None

    def forward(self, rows: Tensor) -> Tensor:
        # Convolutions are fastest with the channels last in memory.
        image = torch.unflatten(rows, 1, self._axes).permute(0, 2, 3, 1, 4).flatten(3).contiguous()
        if self.moments is None:
            return image.float().permute(0, 3, 1, 2)
        return (image - self.moments.mean).div_(self.moments.std).clamp_(-CLIP, CLIP).permute(0, 3, 1, 2)

    def observe(self, rows: Tensor, weights: Tensor) -> None:
        """A few images have pixels enough."""
        if self.moments is not None:
            some = slice(0, 100, 7)
            self.moments.observe(
                rows[some].reshape(-1, 1), weights[some].expand_as(rows[some]).reshape(-1, 1)
            )


class Convolutions(nn.Module):
    """From 64 pixels a side, the network of Mnih et al. 2015 with a smaller last layer. Below, less of it."""

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        side = min(height, width)
        size, *plan = next(plan for least, plan in PLANS.items() if side >= least)
        # Larger pictures are halved until they are no larger than Atari's.
        plan[2:2] = [(64, 4, 2)] * (side // 128).bit_length()
        self.size: int = size
        self.activations = channels * height * width
        self.layers = nn.ModuleList()
        for outputs, kernel, stride in plan:
            limit(channels * outputs * kernel**2)
            self.layers.append(nn.Conv2d(channels, outputs, kernel, stride))
            channels, height, width = outputs, (height - kernel) // stride + 1, (width - kernel) // stride + 1
            self.activations += channels * height * width
        limit(channels * height * width * self.size)
        self.dense = nn.Linear(channels * height * width, self.size)

    def forward(self, image: Tensor) -> Tensor:
        for layer in self.layers:
            image = layer(image).relu_()
        return torch.relu_(self.dense(image.permute(0, 2, 3, 1).flatten(1)))

    def initialize(self, random: np.random.Generator) -> None:
        """He et al. 2015."""
        for tensor in self.parameters():
            draw(tensor, random, (2 / tensor[0].numel()) ** 0.5 if tensor.ndim > 1 else 0)
