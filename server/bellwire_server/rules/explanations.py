"""Turns a rule's targets into what callers are shown: ComputeTargets' columns, and explained variance."""

from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.devices import to_array
from bellwire_server.experience.tape import Tape
from bellwire_server.models.answers import by_head
from bellwire_server.models.model import Model
from bellwire_server.operators.backups import td_errors
from bellwire_server.operators.returns import lambda_returns
from bellwire_server.rules.batches import Columns, rewards_and_discounts


def columns_for_arm(model: Model, tape: Tape, batch: Columns, gamma: float, arm: int) -> Columns:
    """The columns of a ComputeTargetsResponse, from the `batch` that `Rule.targets` made of the tape."""
    rewards, discounts = rewards_and_discounts(model, tape, gamma)
    values = model.bounded(batch["values"])
    heads = {
        "values": values,
        "returns": lambda_returns(rewards, discounts, batch["next_values"], tape.lambdas(1)),
        "td_errors": td_errors(values, rewards, discounts, batch["next_values"]),
    }
    mixed = {name: model.arms.mix(column)[:, arm] for name, column in heads.items()}
    mixed |= {name: batch[name][:, arm] for name in ("advantages", "traces")}
    return mixed | by_head(model, arm, "targets", batch["targets"])


def explained_variance(targets: Tensor, values: Tensor, weights: Array) -> dict[str, float]:
    """The share of the targets' variance that the values explain in the first head, if the targets vary."""
    rows = weights.nonzero()[0]
    wanted = to_array(targets[:, 0])[rows].astype(float)
    estimated = to_array(values[:, 0])[rows].astype(float)
    variance = wanted.var()
    return {"explained_variance": 1 - float((wanted - estimated).var() / variance)} if variance > 0 else {}
