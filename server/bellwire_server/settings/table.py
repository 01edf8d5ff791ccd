"""The table of settings. proto/bellwire/v1/settings.proto has each one's description and allowed values.

A default depends on the spaces and on the values of the settings above it, and not on whether those were
given. So giving a setting at the value in force changes nothing. The one exception is `model`, which does not
default to a table if a setting that is only for networks was given.
"""

import enum
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

Given = Mapping[str, Any]

# The most entries of a table that model="auto" chooses.
MAX_AUTOMATIC_TABLE = 100_000
# The default `intrinsic_weight` for each kind of novelty. Episodic novelty is about 8 for a new observation,
# and lifelong novelty alone is up to 4.
INTRINSIC_WEIGHTS = {"episodic": 0.01, "both": 0.01, "lifelong": 0.1}


class Group(enum.Enum):
    """The headings of docs/settings.md, in order."""

    FIRST = "What most runs need"
    MODEL = "The model"
    BATCH = "Batches and gradient steps"
    POLICY = "Policy rules"
    VALUE = "Value rules"
    EXPLORATION = "Exploration"
    REPLAY = "The replay"
    NOVELTY = "Novelty"
    ARMS = "Arms"
    LIMITS = "Safeguards and limits"


class Call(enum.Flag):
    """The calls, other than CreateRun, that may give a setting another value."""

    NONE = 0
    CHANGE = enum.auto()
    FORK = enum.auto()
    UPDATE = enum.auto()  # Update and ComputeTargets, for that call alone.


LIVE = Call.CHANGE | Call.FORK
ANY_CALL = LIVE | Call.UPDATE


@dataclass(frozen=True)
class Row:
    """All that the server knows of one setting."""

    # The default, unless `default` or the rule gives another. It is also the value where the setting does
    # not apply. A setting whose value is None is not in force.
    value: Any
    group: Group
    calls: Call = Call.NONE
    default: Callable[["Draft"], Any] | None = None
    applies: Callable[["Draft"], object] = lambda _: True
    # With `for_networks`, the setting does not apply to a table. With `for_some_rules`, it applies only under
    # the rules whose `defaults` include it.
    for_networks: bool = False
    for_some_rules: bool = False


def setting(*arguments: Any, **named: Any) -> Any:
    """Declares a field of `Settings`. The arguments are those of its `Row`."""
    row = Row(*arguments, **named)
    return field(default=row.value, metadata={"row": row})


def _model(run: "Draft") -> str:
    small = run.table_entries is not None and run.table_entries <= MAX_AUTOMATIC_TABLE
    if small and not (run.trains_policy or run.asks_for_network) and run.memory == "none":
        return "table"
    return "cnn" if run.has_images else "mlp"


def _horizon(run: "Draft") -> int:
    if run.tabular:
        return 1
    return 64 if run.state_size else 16


def _batch_size(run: "Draft") -> int:
    if "horizon" in run.customized:
        return run.horizon
    if run.tabular:
        return 1 if run.learning == "lockstep" else 64
    return 1024


def _epsilon_start(run: "Draft") -> float:
    return run.epsilon if run.tabular or "epsilon" in run.customized else 1.0


def _has_critic(run: "Draft") -> bool:
    return run.critic != "none"


def _epsilon_greedy(run: "Draft") -> bool:
    return run.policy == "epsilon_greedy"


def _has_replay(run: "Draft") -> bool:
    return run.replay


def _has_arms(run: "Draft") -> bool:
    return run.arms > 1


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A value for every setting, in the order in which they are resolved."""

    preset: str | None = setting(None, Group.FIRST)
    rule: str = setting("off_policy", Group.FIRST, Call.UPDATE)
    learning: str = setting("auto", Group.FIRST)
    gamma: float = setting(0.99, Group.FIRST, ANY_CALL)
    seed: int = setting(0, Group.FIRST, Call.FORK, default=lambda _: secrets.randbits(31))
    memory: str = setting("none", Group.FIRST)

    model: str = setting("mlp", Group.MODEL, default=_model)
    critic: str = setting("v", Group.MODEL)
    target_policy: str = setting("greedy", Group.VALUE, Call.UPDATE, for_some_rules=True)
    policy: str = setting("network", Group.MODEL)
    memory_size: int = setting(64, Group.MODEL, applies=lambda run: run.memory != "none")
    backup: str = setting(
        "q_learning", Group.VALUE, ANY_CALL, applies=lambda run: run.critic == "q", for_some_rules=True
    )
    replay: bool = setting(False, Group.REPLAY)
    hidden_layers: int = setting(
        2, Group.MODEL, default=lambda run: 1 if run.has_images or run.state_size else 2, for_networks=True
    )
    hidden_size: int = setting(
        64, Group.MODEL, applies=lambda run: run.hidden_layers or run.state_size, for_networks=True
    )
    normalize_observations: bool = setting(
        True, Group.MODEL, applies=lambda run: not run.discrete_observations, for_networks=True
    )
    normalize_returns: bool = setting(
        False, Group.MODEL, default=lambda _: True, applies=_has_critic, for_networks=True
    )
    value_transform: bool = setting(False, Group.MODEL, applies=_has_critic)
    duelling: bool = setting(
        False, Group.MODEL, applies=lambda run: run.critic == "q" and run.one_choice, for_networks=True
    )
    images: str = setting("padded", Group.MODEL, applies=lambda run: run.has_images)
    image_shift: float = setting(
        0.0, Group.MODEL, ANY_CALL, applies=lambda run: run.has_images, for_some_rules=True
    )
    action_scale: float | None = setting(None, Group.MODEL, applies=lambda run: run.float_actions)

    # A table with no learning_rate takes steps of 1 / N^step_size_power.
    learning_rate: float | None = setting(
        None, Group.FIRST, ANY_CALL, default=lambda run: None if run.tabular else 1e-3
    )
    critic_learning_rate: float | None = setting(
        None, Group.POLICY, ANY_CALL, applies=_has_critic, for_some_rules=True
    )
    step_size_power: float = setting(
        0.0,
        Group.VALUE,
        ANY_CALL,
        default=lambda run: 0.7 if run.learning_rate is None else 0.0,
        applies=lambda run: run.tabular,
    )
    lambda_: float | None = setting(None, Group.BATCH, ANY_CALL, for_some_rules=True)
    n_steps: int = setting(1, Group.VALUE, ANY_CALL, for_some_rules=True)
    first_visit: bool = setting(False, Group.VALUE, ANY_CALL, for_some_rules=True)

    replay_size: int = setting(2_000_000, Group.REPLAY, applies=_has_replay)
    sequence_length: int = setting(8, Group.REPLAY, applies=_has_replay)
    replay_sequences: int = setting(32, Group.REPLAY, applies=_has_replay)
    samples_per_insert: float = setting(8.0, Group.REPLAY, LIVE, applies=_has_replay)
    max_samples_per_insert: float | None = setting(
        None, Group.REPLAY, LIVE, applies=lambda run: run.replay and run.learning == "auto"
    )
    min_replay_size: int = setting(
        0, Group.REPLAY, applies=lambda run: run.replay and run.learning != "manual"
    )
    burn_in: int = setting(0, Group.REPLAY, applies=lambda run: run.replay and run.state_size)
    priority_exponent: float = setting(0.0, Group.REPLAY, applies=_has_replay)
    recent_share: float = setting(
        0.0, Group.REPLAY, LIVE, applies=lambda run: run.replay and not run.priority_exponent
    )
    importance_exponent: float = setting(0.6, Group.REPLAY, applies=lambda run: run.priority_exponent)

    horizon: int = setting(16, Group.BATCH, default=_horizon)
    batch_size: int = setting(1024, Group.BATCH, default=_batch_size)
    epochs: int = setting(1, Group.BATCH, ANY_CALL)
    minibatch_size: int = setting(256, Group.BATCH, ANY_CALL)
    max_minibatches: int = setting(8, Group.BATCH, ANY_CALL, default=lambda run: 1 if run.tabular else 8)
    target_period: int = setting(0, Group.VALUE, applies=lambda run: not run.trains_policy, for_networks=True)
    average_period: int = setting(
        0, Group.VALUE, applies=lambda run: run.learning != "manual", for_networks=True
    )

    entropy_weight: float = setting(0.0, Group.POLICY, ANY_CALL, for_some_rules=True)
    normalize_advantages: bool = setting(
        False, Group.POLICY, ANY_CALL, for_networks=True, for_some_rules=True
    )
    vtrace: bool = setting(False, Group.POLICY, ANY_CALL, for_some_rules=True)
    max_ratio: float = setting(
        3.0, Group.POLICY, ANY_CALL, applies=lambda run: run.vtrace, for_some_rules=True
    )
    clip: float = setting(0.0, Group.POLICY, ANY_CALL, for_some_rules=True)
    discount_gradient: bool = setting(False, Group.POLICY, ANY_CALL, for_some_rules=True)
    target_update_share: float = setting(0.0, Group.POLICY, ANY_CALL, for_some_rules=True)

    exploration_steps: int = setting(1, Group.EXPLORATION, ANY_CALL, for_some_rules=True)
    noise_hold: int = setting(1, Group.EXPLORATION, for_some_rules=True)

    epsilon: float = setting(
        0.01,
        Group.EXPLORATION,
        LIVE,
        default=lambda run: 0.1 if run.tabular else 0.01,
        applies=_epsilon_greedy,
    )
    epsilon_start: float = setting(
        1.0, Group.EXPLORATION, LIVE, default=_epsilon_start, applies=_epsilon_greedy
    )
    epsilon_steps: int = setting(30_000, Group.EXPLORATION, LIVE, applies=_epsilon_greedy)
    epsilon_spread: float = setting(0.0, Group.EXPLORATION, applies=_epsilon_greedy)

    novelty: str = setting("none", Group.NOVELTY)
    intrinsic_weight: float | None = setting(
        None, Group.NOVELTY, default=lambda run: INTRINSIC_WEIGHTS.get(run.novelty)
    )
    novelty_learning_rate: float = setting(1e-3, Group.NOVELTY, applies=lambda run: run.novelty != "none")
    episodic_memory: int = setting(256, Group.NOVELTY, applies=lambda run: run.episodic)
    episodic_constant: float = setting(0.1, Group.NOVELTY, applies=lambda run: run.episodic)

    arms: int = setting(1, Group.ARMS)
    gamma_min: float = setting(0.0, Group.ARMS, default=lambda run: run.gamma**10, applies=_has_arms)
    bandit_window: int = setting(90, Group.ARMS, applies=_has_arms)
    bandit_epsilon: float = setting(0.5, Group.ARMS, applies=_has_arms)
    bandit_bonus: float = setting(1.0, Group.ARMS, applies=_has_arms)

    max_grad_norm: float = setting(0.5, Group.LIMITS, ANY_CALL, applies=lambda run: not run.tabular)
    max_kl: float = setting(0.0, Group.LIMITS, ANY_CALL, for_networks=True, for_some_rules=True)
    bound_values: bool = setting(
        False, Group.LIMITS, default=lambda run: not run.tabular, applies=_has_critic
    )
    outlier_ratio: float = setting(10_000.0, Group.LIMITS, LIVE)
    experience_bytes: int = setting(
        2**28, Group.LIMITS, default=lambda run: 2**30 if run.has_images else 2**28
    )

    @property
    def tabular(self) -> bool:
        return self.model == "table"

    @property
    def sample_steps(self) -> int:
        """How many steps one sample of a replay has."""
        return self.replay_sequences * self.sequence_length

    @cached_property
    def heads(self) -> int:
        """How many kinds of reward the critic values: extrinsic, and perhaps intrinsic."""
        return 1 if self.intrinsic_weight is None else 2

    @cached_property
    def state_size(self) -> int:
        """The size of an agent's recurrent state."""
        return 0 if self.memory == "none" else self.memory_size

    @property
    def episodic(self) -> bool:
        return self.novelty in ("episodic", "both")

    @property
    def lifelong(self) -> bool:
        return self.novelty in ("lifelong", "both")

    @property
    def window(self) -> int:
        """The rows of a sequence from the replay: its burn-in, its steps, and the observation after them."""
        return self.burn_in + self.sequence_length + 1


@dataclass(frozen=True, kw_only=True)
class Draft(Settings):
    """Settings while they are being resolved, with what a default may need to know of the run."""

    observation_size: int
    discrete_observations: bool
    has_images: bool
    one_choice: bool  # Whether an action is a single choice, as of a Discrete.
    discrete_actions: bool  # Whether any part of an action is a choice.
    float_actions: bool
    table_entries: int | None  # How many entries a table would have, if the spaces allow one.
    trains_policy: bool
    asks_for_network: bool = False  # Whether a setting that is only for networks was given.
    customized: frozenset[str] = frozenset()  # The settings so far whose values differ from their defaults.


ROWS: dict[str, Row] = {each.name: each.metadata["row"] for each in fields(Settings)}
