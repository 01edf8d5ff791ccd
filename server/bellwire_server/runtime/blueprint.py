"""A run's spaces and settings, checked, with every default filled in."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

import torch

from bellwire.errors import invalid
from bellwire.settings import FIELDS
from bellwire.spaces import Space
from bellwire.v1.settings_pb2 import allowed
from bellwire_server.models.model import Model, ModelSettings
from bellwire_server.rules import RULES
from bellwire_server.rules.rule import Rule

Group = TypeVar("Group")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    rule: str
    seed: int
    learning: str = "auto"
    horizon: int = 16
    batch_size: int = 512
    experience_bytes: int = 256 * 2**20


@dataclass(frozen=True)
class Blueprint:
    observation_space: Space
    action_space: Space
    run: RunSettings
    model: ModelSettings
    rule: Rule

    @classmethod
    def resolve(cls, observation_space: Space, action_space: Space, given: Mapping[str, Any]) -> "Blueprint":
        _check(given)
        settings = {"rule": "actor_critic", "seed": secrets.randbits(31), **given}
        if settings.get("model") == "auto":
            del settings["model"]
        if "horizon" in given:
            settings.setdefault("batch_size", given["horizon"])
        settings = RULES[settings["rule"]].defaults(settings) | settings
        return cls(
            observation_space,
            action_space,
            _pick(RunSettings, settings),
            _pick(ModelSettings, settings),
            _pick(RULES[settings["rule"]], settings),
        )

    def settings(self) -> dict[str, Any]:
        return asdict(self.run) | asdict(self.model) | asdict(self.rule)

    def build(self, device: torch.device) -> Model:
        return Model(self.observation_space, self.action_space, self.model, device)


def _pick(group: type[Group], settings: Mapping[str, Any]) -> Group:
    names = {field.name for field in fields(group)}  # type: ignore[arg-type]
    return group(**{name: value for name, value in settings.items() if name in names})


def _check(settings: Mapping[str, Any]) -> None:
    """Holds each setting to the values that the contract allows it."""
    for name, value in settings.items():
        limits: Any = FIELDS[name].GetOptions().Extensions[allowed]  # type: ignore[index]
        if isinstance(value, str):
            if value not in limits.names:
                raise invalid(f"setting {name} must be one of {', '.join(limits.names)}, not {value!r:.60}")
        elif not isinstance(value, bool) and not limits.min <= value <= limits.max:
            raise invalid(f"setting {name} must be from {limits.min:.15g} to {limits.max:.15g}, not {value}")
