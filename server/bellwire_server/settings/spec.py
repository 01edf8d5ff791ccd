"""A run's spaces and settings, and what follows from them."""

from typing import Any

import numpy as np
import torch
from google.protobuf.json_format import MessageToDict, ParseDict

from bellwire import spaces
from bellwire.settings import bad_settings
from bellwire.spaces import Space
from bellwire.v1 import space_pb2
from bellwire_server.experience.tape import Lacks, Tape
from bellwire_server.models.layout import Layout
from bellwire_server.models.model import Model
from bellwire_server.models.tables import TabularModel
from bellwire_server.rules import RULES
from bellwire_server.settings import resolution
from bellwire_server.settings.table import Call, Given, Settings
from bellwire_storage.records import Identity


class RunSpec:
    """Describes a run. It never changes: a change of settings makes another."""

    def __init__(self, observations: Layout, actions: Layout, in_force: Given) -> None:
        self.observations = observations
        self.actions = actions
        self._in_force = dict(in_force)
        self.settings = settings = Settings(**in_force)
        self.rule = RULES[settings.rule]
        self.model_class = TabularModel if settings.tabular else self.rule.model_class
        self.wants_gpu = self.model_class.wants_gpu
        # What experience must not lack, for the rule to learn from it.
        self.needs = self.rule.needs(settings)
        self.whole_episodes = Lacks.ENDING in self.needs
        # Memory and episodic novelty cannot use loose transitions, under any rule.
        self.needs_order = bool(settings.state_size) or settings.episodic
        self.evaluated_policy = self.rule.evaluated_policy(settings)
        # A tape of one row, with the width and the dtype of each of the run's columns.
        self.row = _blank_row(observations, actions, settings)
        self.replay_rows = min(settings.replay_size, settings.experience_bytes // self.row.nbytes)

    @classmethod
    def create(cls, observation_space: Space, action_space: Space, given: Given) -> "RunSpec":
        """The spec of a new run, with the settings that are not given resolved."""
        observations = Layout.of_observations(observation_space, given.get("model", "auto"))
        actions = Layout.of_actions(action_space)
        spec = cls(observations, actions, resolution.resolve(observations, actions, given))
        if spec.settings.replay and spec.replay_rows < 2:
            message = "experience_bytes is too small for a replay to hold one transition"
            raise bad_settings(message, "experience_bytes")
        return spec

    @classmethod
    def load(cls, identity: Identity) -> "RunSpec":
        """The spec of a stored run. Its settings are taken as they are, so no new default reaches it."""
        resolution.check_allowed(identity.settings)
        observation_space = spaces.from_message(ParseDict(identity.observation_space, space_pb2.Space()))
        action_space = spaces.from_message(ParseDict(identity.action_space, space_pb2.Space()))
        observations = Layout.of_observations(observation_space, identity.settings["model"])
        return cls(observations, Layout.of_actions(action_space), identity.settings)

    def identity(self, name: str) -> Identity:
        """Returns the record that storage keeps of a new run, and refuses spaces too fine for float32.

        The check is made here so that it applies only to new runs, and a stored run still loads.
        """
        self.observations.check_precision("observation")
        self.actions.check_precision("action")
        observation_space = MessageToDict(spaces.to_message(self.observations.space))
        action_space = MessageToDict(spaces.to_message(self.actions.space))
        return Identity.new(name, observation_space, action_space, self.in_force())

    def in_force(self) -> dict[str, Any]:
        """The settings that have an effect on the run."""
        return dict(self._in_force)

    def changed(self, given: Given, call: Call = Call.CHANGE) -> "RunSpec":
        """The spec after a `call` has given these settings."""
        in_force = resolution.change(self.observations, self.actions, self._in_force, given, call)
        return RunSpec(self.observations, self.actions, in_force)

    def forked(self, given: Given, epsilon: float | None = None) -> "RunSpec":
        """A fork's spec. Its schedule starts from the source's present `epsilon`, unless ε is changed."""
        changes = {name for name, value in given.items() if value != self._in_force.get(name)}
        if epsilon is not None and not changes & {"epsilon", "epsilon_start"}:
            given = {**given, "epsilon_start": epsilon}
        return self.changed(given, Call.FORK)

    def for_update(self, given: Given) -> "RunSpec":
        return self.changed(given, Call.UPDATE) if given else self

    def device(self, offered: torch.device) -> torch.device:
        return offered if self.wants_gpu else torch.device("cpu")

    def build_model(self, device: torch.device) -> Model:
        return self.model_class(self.observations, self.actions, self.settings, device)


def _blank_row(observations: Layout, actions: Layout, settings: Settings) -> Tape:
    return Tape(
        roles=np.zeros((1, 1), np.uint8),
        lacks=np.zeros((1, 1), np.uint8),
        versions=np.zeros((1, 1), np.int64),
        episodes=np.zeros((1, 1), np.int64),
        states=np.zeros((1, settings.state_size), np.float32),
        observations=observations.blank(1),
        masks=np.ones((1, actions.choices), bool),
        actions=actions.blank(1),
        log_probs=np.zeros((1, 1), np.float32),
        rewards=np.zeros((1, settings.heads), np.float32),
    )
