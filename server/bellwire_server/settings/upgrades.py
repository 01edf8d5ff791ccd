"""Brings what Bellwire 0.1 stored up to date: a run's settings, its checkpoints and its weights files."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from bellwire.tensors import Array
from bellwire_server.devices import to_array
from bellwire_server.models.layout import Layout
from bellwire_server.models.model import Model
from bellwire_server.models.ranges import ValueRange, return_if_repeated
from bellwire_server.models.torsos import Composite


def upgraded_settings(stored: Mapping[str, Any], observations: Layout) -> Mapping[str, Any]:
    """A run keeps the shape of its networks. Since 0.2, a run with images has always stored `images`."""
    return {"images": "cropped", **stored} if observations.images else stored


def upgraded_checkpoint(tensors: dict[str, Array], model: Model, gamma: float) -> dict[str, Array]:
    """Format 1 has the least and the most reward where today's has a range of values.

    The range starts empty, so that queries get the same answers, and takes those rewards in at the next
    update. It comes last in a flat vector of the model's.
    """
    if model.value_range is None or "model/value_range.low" in tensors:
        return tensors
    empty = {name: end.numpy() for name, end in ValueRange(len(model.value_range.low)).state_dict().items()}
    upgraded = tensors | {f"model/value_range.{name}": end for name, end in empty.items()}
    for name in tensors.keys() & {"online", "target"}:
        upgraded[name] = np.concatenate([tensors[name], *empty.values()])
    going, ending = torch.from_numpy(tensors["rewards"]).to(model.flat.device).unbind(1)
    going, ending = (
        return_if_repeated(model.arms.by_head(going), model.arms.gammas(gamma)),
        model.arms.by_head(ending),
    )
    known = torch.stack(torch.cat([going, ending]).aminmax(dim=0))
    return upgraded | {"tracked/value_range.inherited": to_array(known)}


def upgraded_weights(named: dict[str, Array], model: Model) -> dict[str, Array]:
    """Fits the weights of a run that cropped its images to one that pads them, with the same answers."""
    if model.settings.images != "padded":
        return named
    upgraded = dict(named)
    for index, pixels in enumerate(getattr(model.encoder, "pixels", ())):
        for statistic in ("mean", "std"):
            name = f"encoder.pixels.{index}.moments.{statistic}"
            if name in named and named[name].shape == (1,):
                upgraded[name] = named[name].repeat(pixels.shape[0])
    for index, layers in enumerate(
        model.encoder.convolutions if isinstance(model.encoder, Composite) else ()
    ):
        # The padding is below and to the right, so the cropped network's outputs are a corner of these.
        name, (height, width) = f"encoder.convolutions.{index}.dense.weight", layers.cropped
        weight = np.zeros((layers.size, *layers.outputs), np.float32)
        corner = weight[:, :height, :width]
        if name in named and named[name].shape == (layers.size, corner[0].size):
            corner[...] = named[name].reshape(corner.shape)
            upgraded[name] = weight.reshape(layers.size, -1)
    return upgraded
