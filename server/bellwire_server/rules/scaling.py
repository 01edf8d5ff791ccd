"""Updates the parts of a model that no gradient trains: its normalisers and its range of values."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor

from bellwire_server.experience.tape import Tape
from bellwire_server.models.model import Model
from bellwire_server.rules.batches import Columns, rewards_and_discounts

# Below this learning rate the normalisers slow down in proportion, so that a tiny rate changes little.
FULL_PACE = 1e-4


def pace(learning_rate: Tensor) -> Tensor:
    """The share of its usual move that a normaliser makes."""
    return (learning_rate / FULL_PACE).clamp_(max=1)


@contextlib.contextmanager
def covering_rewards(model: Model, tape: Tape, gamma: float, keep: bool) -> Iterator[None]:
    """Widens the range of values for the tape's rewards. Unless `keep`, undoes that after the block."""
    earlier = []
    if model.value_range is not None:
        if not keep:
            earlier = [(end, end.clone()) for end in model.value_range.buffers()]
        model.value_range.cover(*rewards_and_discounts(model, tape, gamma))
    try:
        yield
    finally:
        for end, before in earlier:
            end.copy_(before)


def observe_targets(model: Model, batch: Columns, weights: Tensor, rates: Mapping[str, Tensor]) -> None:
    """Moves the scales of the values and of the advantages. `rates` has only the parts that learn."""
    if model.critic is not None and "critic" in rates:
        model.critic.observe(batch["targets"], batch["values"], weights, pace(rates["critic"]))
    if model.advantages is not None and "policy" in rates:
        model.advantages.observe(batch["advantages"], weights)
