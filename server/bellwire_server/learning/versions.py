"""Makes the weights of a version from those that a rule trains, and takes weights in from outside."""

from torch import nn

from bellwire.errors import invalid
from bellwire.tensors import Array
from bellwire_server.models.approximators import Network, Table
from bellwire_server.models.ensembles import Ensemble
from bellwire_server.models.inputs import InputMoments
from bellwire_server.models.model import Model
from bellwire_server.models.torsos import padded_weights

# The least value allowed in a given tensor, by the last dotted word of the tensor's name.
LEAST = {"std": 1e-12, "count": 0, "epsilon": 0}
FLOAT32_MAX = 3e38


def publish(online: Model, published: Model, averaged_updates: int = 0, all_updates: int = 0) -> None:
    """Updates the published model, whose weights are a moving average of the online model's.

    `averaged_updates` is how many new updates to average in. If it is 0, the online model is copied instead.
    `all_updates` is the run's total, which shortens the average while the run is young.

    Only what gradients train is averaged. The normalisers, the range of values and ε are copied.
    """
    if published is online:
        return
    if not averaged_updates:
        published.flat.copy_(online.flat)
        return
    # A young run averages over fewer updates, or its first weights would linger.
    period = min(online.settings.average_period, 1 + (all_updates / 200) ** 2)
    kept = (1 - 1 / period) ** averaged_updates
    if published.critic and online.critic:
        # The old average also counts for less once the values have changed their scale.
        gain = published.critic.rescale_to(online.critic)
        kept *= min(1.1 * float(gain.minimum(1 / gain).min()), 1)
    trained = online.trained_size
    published.flat[:trained].lerp_(online.flat[:trained], 1 - kept)
    published.flat[trained:].copy_(online.flat[trained:])


def assign(online: Model, current: dict[str, Array], given: dict[str, Array]) -> None:
    """Checks the `given` tensors, and sets the online model to those and to the `current` ones for the rest.

    This also anchors the inputs' scale. If a trained critic is given without its range of values, the
    model stops clamping values for good.
    """
    if online.settings.images == "padded":
        given = padded_weights(online.encoder, given)
    _check_weights(given, current)
    online.assign(current | given)
    anchor_inputs(online)
    value_range = online.value_range
    if value_range and any(name.startswith("critic.") for name in given):
        range_given = "value_range.low" in given and (value_range.low <= value_range.high).all()
        if not (range_given or _is_blank(online.critic)):
            value_range.open()


def anchor_inputs(model: Model) -> None:
    """Holds the inputs' scale where it is, unless the model has learned nothing that depends on it."""
    if not (_is_blank(model.policy) and _is_blank(model.critic)):
        for module in model.modules():
            if isinstance(module, InputMoments):
                module.anchor()


def _is_blank(module: nn.Module | None) -> bool:
    """Whether all the module's approximators still give 0 for any input, as new ones do."""
    parts = module.modules() if module else ()
    return all(part.is_blank() for part in parts if isinstance(part, Network | Ensemble | Table))


def _check_weights(given: dict[str, Array], current: dict[str, Array]) -> None:
    for name, array in given.items():
        if name not in current:
            raise invalid(
                f"the run has no tensor {name!r:.80}; weights fit a run with the rule and the model that "
                f"made them, and this run's tensors are {', '.join(current)}"
            )
        if array.shape != current[name].shape:
            raise invalid(f"tensor {name} has shape {array.shape}, but the run's has {current[name].shape}")
        least = LEAST.get(name.rpartition(".")[2], -FLOAT32_MAX)
        most = 1 if name == "epsilon" else FLOAT32_MAX
        if not ((array >= least) & (array <= most)).all():
            raise invalid(f"tensor {name} holds a number that is not finite, or is out of its range")
