"""Scaling an image, and the convolutions that turn it into features."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from bellwire_server.models.approximators import draw, limit
from bellwire_server.models.inputs import InputMoments
from bellwire_server.models.layout import image_shape
from bellwire_server.models.precision import inner_dtype

# Pixels are clipped at this many deviations. In a sparse image, all that matters lies far from the mean.
CLIP = 100.0
# The network for each size of image, keyed by the least length of the image's shorter side. A plan has the
# number of output features, and then each convolution's channels, kernel size and stride.
PLANS: dict[int, list[Any]] = {
    64: [256, (32, 8, 4), (64, 4, 2), (64, 3, 1)],
    32: [256, (16, 8, 4), (32, 3, 1)],
    16: [128, (16, 4, 2), (32, 3, 1)],
    0: [128, (16, 3, 1)],
}


class Pixels(nn.Module):
    """Turns rows into images of [rows, channels, height, width], and standardises them if `normalize`.

    With `apart`, each channel has its own mean and deviation. Otherwise all channels share one of each.
    """

    def __init__(self, shape: tuple[int, ...], normalize: bool, apart: bool) -> None:
        super().__init__()
        self._axes = before, height, width, after = image_shape(shape)
        self.shape = before * after, height, width
        self.moments = InputMoments(before * after if apart else 1) if normalize else None

    def forward(self, rows: Tensor) -> Tensor:
        image = self._channels_last(rows)
        if self.moments is None:
            return image.float().permute(0, 3, 1, 2)
        # Over whole rows of pixels the arithmetic is vectorised, which over a few channels it is not.
        repeats = image.shape[2] * image.shape[3] // len(self.moments.mean)
        mean, std = self.moments.mean.repeat(repeats), self.moments.std.repeat(repeats)
        return (image.flatten(2) - mean).div_(std).clamp_(-CLIP, CLIP).view_as(image).permute(0, 3, 1, 2)

    def observe(self, rows: Tensor, weights: Tensor, pace: Tensor) -> None:
        """Updates the moments from up to 29 images, which have pixels enough to stand for the batch."""
        if self.moments is not None:
            some = slice(0, 200, 7)
            images = self._channels_last(rows[some])
            pixels = (
                images.view(len(images), -1, len(self.moments.mean)).transpose(1, 2).contiguous().double()
            )
            means = pixels.mean(2, keepdim=True)
            stds = (pixels - means).square_().mean(2).sqrt_()
            weights = weights[some] * (weights.sum() / weights[some].sum().clamp(min=1e-9))
            self.moments.follow(means[:, :, 0], weights, pace, stds)

    def shift(self, rows: Tensor, draws: Tensor, share: float) -> Tensor:
        """Moves all images by up to `share` of each side, by two `draws` from 0 to 1. Edges repeat."""
        images = torch.unflatten(rows, 1, self._axes)
        for axis, uniform in zip((2, 3), draws.unbind(), strict=True):
            side = images.shape[axis]
            if reach := int(share * side):
                sources = (
                    torch.arange(-reach, side - reach, device=rows.device)
                    + (uniform * (2 * reach + 1)).long()
                )
                images = images.index_select(axis, sources.clamp(0, side - 1))
        return images.flatten(1)

    def _channels_last(self, rows: Tensor) -> Tensor:
        """Returns [rows, height, width, channels], which is the fastest layout for convolutions."""
        return torch.unflatten(rows, 1, self._axes).permute(0, 2, 3, 1, 4).flatten(3).contiguous()


class Convolutions(nn.Module):
    """Turns an image into `size` features, by convolutions and then one dense layer.

    The network is that of Mnih et al. 2015, with a smaller dense layer. An image below 64 pixels a side gets
    fewer convolutions, and one of 128 or more gets further ones that halve it.

    If `padded`, an image is extended below and to the right until the last windows reach all its pixels.
    """

    def __init__(self, channels: int, height: int, width: int, padded: bool) -> None:
        super().__init__()
        side = min(height, width)
        size, *plan = next(plan for least, plan in PLANS.items() if side >= least)
        # Larger pictures are halved until they are no larger than Atari's.
        plan[2:2] = [(64, 4, 2)] * (side // 128).bit_length()
        self.size: int = size
        # `field` is the side of the last layer's receptive field, and `jump` is its stride, both in pixels.
        field = jump = 1
        for _, kernel, stride in plan:
            field += (kernel - 1) * jump
            jump *= stride
        self.cropped = (height - field) // jump + 1, (width - field) // jump + 1
        self._below, self._right = ((field - height) % jump, (field - width) % jump) if padded else (0, 0)
        height, width = height + self._below, width + self._right
        self.activations = channels * height * width
        self.layers = nn.ModuleList()
        for outputs, kernel, stride in plan:
            limit(channels * outputs * kernel**2)
            self.layers.append(nn.Conv2d(channels, outputs, kernel, stride))
            channels, height, width = outputs, (height - kernel) // stride + 1, (width - kernel) // stride + 1
            self.activations += channels * height * width
        self.outputs = height, width, channels
        limit(channels * height * width * self.size)
        self.dense = nn.Linear(channels * height * width, self.size)

    def forward(self, image: Tensor) -> Tensor:
        if self._below or self._right:
            image = nn.functional.pad(image, (0, self._right, 0, self._below))
        dtype = inner_dtype(image)
        image = image.to(dtype)
        for layer in cast(list[nn.Conv2d], self.layers):
            bias = cast(Tensor, layer.bias)
            image = nn.functional.conv2d(image, layer.weight.to(dtype), bias.to(dtype), layer.stride).relu_()
        flat = image.permute(0, 2, 3, 1).flatten(1)
        return (
            nn.functional.linear(flat, self.dense.weight.to(dtype), self.dense.bias.to(dtype)).relu_().float()
        )

    def initialize(self, random: np.random.Generator) -> None:
        """Draws the weights as in He et al. 2015."""
        for tensor in self.parameters():
            draw(tensor, random, (2 / tensor[0].numel()) ** 0.5 if tensor.ndim > 1 else 0)
