"""The values that a setting may have, and the one that it gets if it is not given."""

import secrets
from typing import Any

from bellwire.errors import invalid
from bellwire.settings import FIELDS
from bellwire.v1.settings_pb2 import allowed
from bellwire_server.models.encoders import states_in
from bellwire_server.models.layout import Layout
from bellwire_server.models.torsos import installed
from bellwire_server.rules import RULES
from bellwire_server.rules.rule import Given

MAX_AUTOMATIC_TABLE = 100_000
# Episodic novelty is about 8 for a new observation, and lifelong novelty alone up to 4.
INTRINSIC_WEIGHTS = {"episodic": 0.01, "both": 0.01, "lifelong": 0.1}
NETWORK_SETTINGS = {
    "hidden_layers",
    "hidden_size",
    "normalize_observations",
    "normalize_returns",
    "target_period",
    "average_period",
    "duelling",
}


def with_defaults(observations: Layout, actions: Layout, given: Given) -> dict[str, Any]:
    chosen = {
        "rule": "actor_critic",
        "seed": secrets.randbits(31),
        "learning": "auto",
        "model": "auto",
        "memory": "none",
        **given,
    }
    rule = RULES[chosen["rule"]]
    chosen.setdefault("critic", rule.critics[0])
    if chosen["model"] == "auto":
        small = (
            observations.discrete
            and actions.one_choice
            and states_in(observations.sizes) * actions.choices <= MAX_AUTOMATIC_TABLE
        )
        tabular = (
            small
            and not rule.trains_policy
            and NETWORK_SETTINGS.isdisjoint(given)
            and chosen["memory"] == "none"
        )
        chosen["model"] = "table" if tabular else "cnn" if observations.images else "mlp"

    defaults: dict[str, Any] = {
        "policy": "epsilon_greedy" if chosen["critic"] == "q" and not rule.trains_policy else "network"
    }
    if chosen["model"] == "table":
        defaults |= {"normalize_returns": False, "max_grad_norm": 0.0, "epsilon": 0.1, "epsilon_start": 0.1}
        defaults |= {
            "bound_values": False,
            "horizon": 1,
            "batch_size": 1 if chosen["learning"] == "lockstep" else 64,
        }
    if observations.images:
        defaults |= {"hidden_layers": 1, "experience_bytes": 2**30}
    if chosen["memory"] != "none":
        defaults |= {"hidden_layers": 1, "horizon": 64}
    defaults["intrinsic_weight"] = INTRINSIC_WEIGHTS.get(given.get("novelty", ""))
    defaults["gamma_min"] = given.get("gamma", rule.gamma) ** 10
    defaults |= rule.defaults(chosen | {"observation_size": observations.space.size})
    implied = {
        then: given[when]
        for when, then in (("horizon", "batch_size"), ("epsilon", "epsilon_start"))
        if when in given
    }
    return defaults | implied | chosen


def check_ranges(settings: Given) -> None:
    """Holds each setting to the values that the contract allows it."""
    for name, value in settings.items():
        if name not in FIELDS:
            raise invalid(f"setting {name} is unknown to this server, which may be too old")
        limits: Any = FIELDS[name].GetOptions().Extensions[allowed]  # type: ignore[index]
        if isinstance(value, str):
            names = [*limits.names, *(installed() if name == "model" and value not in limits.names else ())]
            if value not in names:
                raise invalid(f"setting {name} must be one of {', '.join(names)}, not {value!r:.60}")
        elif not isinstance(value, bool) and not limits.min <= value <= limits.max:
            raise invalid(f"setting {name} must be from {limits.min:.15g} to {limits.max:.15g}, not {value}")
