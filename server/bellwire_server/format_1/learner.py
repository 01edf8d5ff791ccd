"""Upgrades the learner's part of a checkpoint.

Format 1 has the published weights by name, but the other networks and the optimisers' state as flat vectors
with no layout. `ORDER` records the layout, so the order of today's modules does not matter.
"""

import numpy as np
import torch

from bellwire_server.devices import to_array
from bellwire_server.experience.outliers import no_magnitudes
from bellwire_server.exploration.novelty import Novelty
from bellwire_server.learning.symptoms import Symptoms
from bellwire_server.learning.versions import anchor_inputs
from bellwire_server.models.flat import Flat
from bellwire_server.models.model import Model
from bellwire_server.models.ranges import return_if_repeated
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Contents, Tensors, under, within

CPU = torch.device("cpu")
# A flat vector has the trained tensors and then the others. Within both, names are sorted by their dotted
# words in this order, and by number. An installed network's tensors keep their own order.
ORDER = [
    "epsilon",
    "embeddings",
    "log_std",
    "extra",
    "entries",
    "weight",
    "bias",
    "weight_ih",
    "weight_hh",
    "bias_ih",
    "bias_hh",
    "count",
    "mean",
    "std",
    "embedding",
    "guess",
    "predictor",
    "fixed",
    "errors",
    "encoder",
    "vectors",
    "pixels",
    "convolutions",
    "network",
    "memory",
    "stem",
    "cell",
    "policy",
    "critic",
    "approximator",
    "extrinsic",
    "intrinsic",
    "layers",
    "dense",
    "moments",
    "advantages",
]


def upgrade_learner(checkpoint: Contents, spec: RunSpec) -> Contents:
    old = checkpoint.tensors
    model = spec.build_model(CPU)
    # The range of values is new. It starts empty, so that queries get the same answers.
    empty_range = {
        name: array
        for name, array in model.named(to_array(model.flat)).items()
        if name.startswith("value_range.")
    }
    replaced = ("online", "target", "rewards", "optimizer/", "novelty/weights", "novelty/optimizer/")
    tensors = {name: array for name, array in old.items() if not name.startswith(replaced)}
    tensors |= under("model", empty_range)
    for network in ("online", "target"):
        if network in old:
            tensors |= under(network, _split(old[network], _shapes(model)) | empty_range)
    tensors |= _optimizers(within("optimizer", old), model)
    model.assign(within("online", tensors) or within("model", tensors))
    tensors |= under("tracked/online", _tracked(model, old, spec.settings.gamma))
    tensors["magnitudes"] = no_magnitudes(spec.settings.heads)
    if novelty := within("novelty", old):
        networks = Novelty(spec.observations, spec.actions, spec.settings, CPU)
        tensors |= under("novelty/online", _split(novelty["weights"], _shapes(networks)))
        tensors |= under("novelty", _optimizers(within("optimizer", novelty), networks))

    metadata = dict(checkpoint.metadata)
    added = {"outliers": 0, "outlier": "", "outlier_steps": 0, "symptoms": Symptoms().save()}
    metadata["progress"] = metadata["progress"] | added
    if spec.settings.replay:
        metadata["experience"] = metadata["experience"] | {"base": 0}
    return checkpoint._replace(tensors=tensors, metadata=metadata)


def _shapes(network: Flat) -> dict[str, torch.Size]:
    """The shapes of the tensors in the network's flat vector of format 1, in order."""
    trained = {name for part in network.parts.values() for name in part.parameters}

    def place(name: str) -> tuple[bool, list[int]]:
        words = ["encoder", "network"] if name.startswith("encoder.network.") else name.split(".")
        return name not in trained, [int(word) if word.isdecimal() else ORDER.index(word) for word in words]

    tensors = network.named(network.flat)
    names = sorted((name for name in tensors if not name.startswith("value_range.")), key=place)
    return {name: tensors[name].shape for name in names}


def _split(vector: np.ndarray, shapes: dict[str, torch.Size]) -> Tensors:
    ends = np.cumsum([shape.numel() for shape in shapes.values()])
    pieces = np.split(vector, ends[:-1])
    return {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def _optimizers(old: Tensors, network: Flat) -> Tensors:
    """Converts the optimisers' state of format 1 to today's tensors, with one for each parameter and slot.

    Format 1 names an optimiser's tensors PART.steps, and PART.SLOT for a vector over the whole part.
    """
    shapes = _shapes(network)
    tensors = {}
    for key, array in old.items():
        part, slot = key.split(".")
        if slot == "steps":
            tensors[f"{part}/steps"] = array
        else:
            in_part = {
                name: shape for name, shape in shapes.items() if name in network.parts[part].parameters
            }
            tensors |= {f"{name}/{slot}": piece for name, piece in _split(array, in_part).items()}
    return under("optimizer/online", tensors)


def _tracked(model: Model, old: Tensors, gamma: float) -> Tensors:
    """Sets up the model's tracked statistics from a checkpoint of format 1, and returns them.

    Format 1 tracked nothing of the inputs, so their scale is anchored. Of the values it tracked only the
    least and the most reward, from which the pending bounds of the range of values are worked out.
    """
    anchor_inputs(model)
    if model.value_range is not None:
        going, ending = (model.arms.by_head(each) for each in torch.from_numpy(old["rewards"]).unbind(1))
        returns = torch.cat([return_if_repeated(going, model.arms.gammas(gamma)), ending])
        model.value_range.pending.copy_(torch.stack(returns.aminmax(dim=0)))
    return {name: to_array(tensor) for name, tensor in model.tracked().items()}
