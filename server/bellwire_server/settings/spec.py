"""A run's spaces and settings, checked, with every default filled in."""

import functools
from collections.abc import Set
from dataclasses import asdict, dataclass, fields, replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from google.protobuf.json_format import MessageToDict, ParseDict

from bellwire import spaces
from bellwire.errors import invalid
from bellwire.spaces import Space
from bellwire.v1 import space_pb2
from bellwire_server.experience.replay import ReplaySettings
from bellwire_server.experience.tape import Lacks, Tape
from bellwire_server.exploration.settings import ExplorationSettings
from bellwire_server.models.layout import Layout
from bellwire_server.models.model import Model, ModelSettings
from bellwire_server.rules import RULES
from bellwire_server.rules.rule import Given, Rule
from bellwire_server.settings.defaults import NETWORK_SETTINGS, check_ranges, with_defaults
from bellwire_server.settings.presets import PRESETS
from bellwire_server.settings.upgrades import upgraded_settings
from bellwire_storage.records import Identity

Group = TypeVar("Group")

MAX_LANE = 256
# What another rule takes over from the run's own, in an update that names it.
INHERITED = "gamma", "learning_rate", "step_size_power", "max_grad_norm"
# What may change while a run lives, beside its rule's own settings.
LIVE = {"epsilon", "epsilon_start", "epsilon_steps", "samples_per_insert", "outlier_ratio"}
# A rule's settings that may not, as they say whose values the run answers with.
FIXED = {"target_policy"}


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    rule: str
    preset: str | None = None
    learning: str
    horizon: int = 16
    batch_size: int = 1024
    experience_bytes: int = 256 * 2**20
    replay: bool = False
    outlier_ratio: float = 10_000.0


@dataclass(frozen=True)
class RunSpec:
    observations: Layout
    actions: Layout
    run: RunSettings
    model: ModelSettings
    replay: ReplaySettings
    exploration: ExplorationSettings
    rule: Rule

    @classmethod
    def create(cls, observation_space: Space, action_space: Space, given: Given) -> "RunSpec":
        check_ranges(given)
        observations = Layout.of_observations(observation_space, given.get("model", "auto"))
        actions = Layout.of_actions(action_space)

        def build(preset: Given) -> RunSpec:
            settings = with_defaults(observations, actions, {**preset, **given})
            return cls(
                observations,
                actions,
                _pick(RunSettings, settings),
                _pick(ModelSettings, settings),
                _pick(ReplaySettings, settings),
                _pick(ExplorationSettings, settings),
                _pick(RULES[settings["rule"]], settings),
            )

        # What is given may leave a part of the preset with no effect.
        preset = PRESETS.get(given.get("preset", ""), {})
        spec = build({name: preset[name] for name in preset.keys() & build(preset).in_force().keys()})
        spec._check()
        spec._check_rule(spec.run.rule, spec.rule)
        if unread := sorted(set(given) - set(shown := spec.in_force())):
            chosen = ", ".join(
                f"{name}={shown[name]}" for name in ("rule", "model", "critic", "policy", "replay")
            )
            raise invalid(f"setting {unread[0]} would have no effect on this run, which has {chosen}")
        return spec

    @classmethod
    def load(cls, identity: Identity) -> "RunSpec":
        stored = identity.observation_space, identity.action_space
        observations, actions = (spaces.from_message(ParseDict(each, space_pb2.Space())) for each in stored)
        layout = Layout.of_observations(observations, identity.settings.get("model", "auto"))
        return cls.create(observations, actions, upgraded_settings(identity.settings, layout))

    def identity(self, name: str) -> Identity:
        """For a new run. Spaces that would be misread are refused here, so that stored runs still open."""
        self.observations.check_precision("observation")
        self.actions.check_precision("action")
        observations, actions = (
            MessageToDict(spaces.to_message(each.space)) for each in (self.observations, self.actions)
        )
        return Identity.new(name, observations, actions, self.in_force())

    @functools.cached_property
    def settings(self) -> Any:
        groups = self.run, self.model, self.replay, self.exploration, self.rule
        values = {name: value for group in groups for name, value in asdict(group).items()}
        return SimpleNamespace(
            **values,
            heads=self.model.heads,
            state_size=self.model.state_size,
            episodic=self.exploration.episodic,
            epsilon_after=self.model.epsilon_after,
        )

    @property
    def needs(self) -> Lacks:
        return self.rule.needs()

    @property
    def evaluated_policy(self) -> str:
        return self.rule.evaluated(self.model)

    @property
    def wants_gpu(self) -> bool:
        return self.model.model != "table"

    def for_update(self, given: Given) -> "RunSpec":
        return replace(self, rule=self._vary(given))

    def forked(self, given: Given) -> "RunSpec":
        return self.changed(given, also={"seed"})

    def live(self) -> set[str]:
        return self.in_force().keys() & self._changeable()

    def changed(self, given: Given, also: Set[str] = frozenset()) -> "RunSpec":
        """The same run with other live settings, or with others of those that may `also` change."""
        settings, own = self.in_force(), asdict(self.rule)
        differing = {name for name in given if given[name] != settings.get(name)}
        if fixed := differing - self._changeable() - also:
            names = ", ".join(sorted(self.live() | also))
            raise invalid(f"setting {min(fixed)} is fixed when a run is created; this run can change {names}")
        if "epsilon" in given:
            given = {"epsilon_start": given["epsilon"], **given}
        rule = self._vary({name: given[name] for name in given.keys() & own.keys()})
        if rule.evaluated(self.model) != self.rule.evaluated(self.model):
            raise invalid(
                f"changing {', '.join(sorted(differing))} would change whose values the run answers with; "
                "create a new run, and give it this one's weights"
            )
        settings |= {**asdict(rule), **given}
        unused = rule.unused(self.model)
        kept = {name: value for name, value in settings.items() if name not in unused}
        return self.create(self.observations.space, self.actions.space, kept)

    def _vary(self, given: Given) -> Rule:
        """The run's rule with some settings changed, or another rule for the same model."""
        check_ranges(given)
        name, base = given.get("rule", self.run.rule), asdict(self.rule)
        if name != self.run.rule:
            base = {key: base[key] for key in INHERITED} | dict(given)
            base = RULES[name].defaults(asdict(self.model) | {"learning": "manual"} | base) | base
        elif "lambda_" in given:
            base["n_steps"] = 0
        if "learning_rate" in given:
            base["step_size_power"] = 0.0
            if name == self.run.rule and "critic_learning_rate" in base:
                base["critic_learning_rate"] = self._critic_rate_at(given["learning_rate"])
        rule = _pick(RULES[name], base | dict(given))
        self._check_rule(name, rule)
        if unread := sorted(set(given) - {"rule"} - (set(asdict(rule)) - rule.unused(self.model))):
            raise invalid(f"setting {unread[0]} is not one that rule {name} reads in an update of this run")
        return rule

    def in_force(self) -> dict[str, Any]:
        """All that have an effect."""
        model, unused = self.model, self.rule.unused(self.model)
        for names, applies in (
            (NETWORK_SETTINGS, model.model == "table"),
            ({"hidden_size"}, not (model.hidden_layers or model.state_size)),
            ({"memory_size", "burn_in"}, not model.state_size),
            ({"duelling"}, model.critic != "q" or not self.actions.one_choice),
            ({"importance_exponent"}, not self.replay.priority_exponent),
            ({"novelty_learning_rate"}, self.exploration.novelty == "none"),
            ({"episodic_memory", "episodic_constant"}, not self.exploration.episodic),
            ({"gamma_min", "bandit_window", "bandit_epsilon", "bandit_bonus"}, model.arms == 1),
            ({"normalize_observations"}, self.observations.discrete),
            ({"images"}, not self.observations.images),
            ({"action_scale"}, not self.actions.numbers),
            ({"normalize_returns", "value_transform", "bound_values"}, model.critic == "none"),
            ({"target_period"}, self.rule.trains_policy),
            ({"average_period"}, self.run.learning == "manual"),
            ({"epsilon", "epsilon_start", "epsilon_steps", "epsilon_spread"}, model.policy == "network"),
            (set(asdict(self.replay)), not self.run.replay),
        ):
            unused |= names if applies else set()
        everything = (
            asdict(self.run)
            | asdict(model)
            | asdict(self.replay)
            | asdict(self.exploration)
            | asdict(self.rule)
        )
        return {name: value for name, value in everything.items() if name not in unused and value is not None}

    @property
    def whole_episodes(self) -> bool:
        return Lacks.ENDING in self.rule.needs()

    @property
    def needs_order(self) -> bool:
        """Whatever the rule needs, these cannot do with loose transitions."""
        return bool(self.model.state_size) or self.exploration.episodic

    @property
    def replay_rows(self) -> int:
        return min(self.replay.replay_size, self.run.experience_bytes // self.blank_tape(1).nbytes)

    def blank_tape(self, rows: int) -> Tape:
        return Tape(
            roles=np.zeros((rows, 1), np.uint8),
            lacks=np.zeros((rows, 1), np.uint8),
            versions=np.zeros((rows, 1), np.int64),
            episodes=np.zeros((rows, 1), np.int64),
            states=np.zeros((rows, self.model.state_size), np.float32),
            observations=self.observations.blank(rows),
            masks=np.ones((rows, self.actions.choices), bool),
            actions=self.actions.blank(rows),
            log_probs=np.zeros((rows, 1), np.float32),
            rewards=np.zeros((rows, self.model.heads), np.float32),
        )

    def device(self, offered: torch.device) -> torch.device:
        """A table has no work for a GPU."""
        return torch.device("cpu") if self.model.model == "table" else offered

    def build_model(self, device: torch.device) -> Model:
        lane = self.replay.window if self.run.replay else min(self.run.horizon, MAX_LANE) + 1
        return Model(self.observations, self.actions, self.model, lane, device)

    def _critic_rate_at(self, learning_rate: float) -> float:
        """The critic's rate keeps its ratio to the policy's, or takes the default one if that was 0."""
        rates = asdict(self.rule) if self.rule.learning_rate else self.rule.defaults(asdict(self.model))
        ratio = rates["critic_learning_rate"] / rates.get("learning_rate", type(self.rule).learning_rate)
        return float(min(round(ratio * learning_rate, 15), 1))

    def _changeable(self) -> set[str]:
        return LIVE | (asdict(self.rule).keys() - FIXED)

    def _check(self) -> None:
        model = self.model
        if model.model == "table" and not (self.observations.discrete and self.actions.one_choice):
            raise invalid("a table needs discrete observations and Discrete actions; use model=mlp")
        if model.model == "cnn" and not self.observations.images:
            raise invalid("model=cnn needs a Box of 2 to 4 dimensions, at least 3 by 3; use model=mlp")
        if model.model == "table" and model.state_size:
            raise invalid("a table has no memory; use model=mlp")
        if model.policy == "epsilon_greedy" and model.critic != "q":
            raise invalid("policy=epsilon_greedy needs critic=q")
        if not self.run.replay:
            return
        if self.whole_episodes:
            raise invalid(f"rule {self.run.rule} needs whole episodes, which a replay does not give")
        if self.replay_rows < 2:
            raise invalid("experience_bytes is too small for a replay to hold one transition")

    def _check_rule(self, name: str, rule: Rule) -> None:
        if self.model.critic not in rule.critics:
            raise invalid(f"rule {name} needs critic={' or '.join(rule.critics)}, not {self.model.critic}")
        if self.model.critic == "q" and not self.actions.one_choice:
            if not rule.trains_policy:
                raise invalid(
                    f"rule {name} with critic=q needs Discrete actions; for others, use actor_critic"
                )
            if self.actions.indexed:
                raise invalid(
                    "critic=q needs one Discrete action, or only floats; use actor_critic with critic=v"
                )
        if self.model.arms > 1 and self.model.gamma_min > rule.gamma:
            raise invalid(f"gamma_min, {self.model.gamma_min}, must be no more than gamma, {rule.gamma}")
        if self.model.arms > 1 and not rule.off_policy(self.model):
            raise invalid(
                "several arms need retrace, or td without sarsa, and policy=epsilon_greedy; or set arms=1"
            )
        rule.check(self.model, self.observations.discrete)


def _pick(group: type[Group], settings: Given) -> Group:
    names = {field.name for field in fields(group)}  # type: ignore[arg-type]
    return group(**{name: value for name, value in settings.items() if name in names})
