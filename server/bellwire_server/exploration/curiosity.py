"""Adds intrinsic rewards to new experience, and trains the networks that they come from."""

import math
from collections.abc import Generator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.devices import to_array
from bellwire_server.experience.tape import PAUSE, STEP, Lacks, Tape
from bellwire_server.exploration.episodic import EpisodicMemory
from bellwire_server.exploration.novelty import Novelty
from bellwire_server.models.layout import Layout
from bellwire_server.models.networks import Networks
from bellwire_server.models.optimizers import Adam, gradients
from bellwire_server.settings.table import Settings
from bellwire_storage.records import under, within

MINIBATCH = 128
MAX_MINIBATCHES = 64


class Curiosity:
    """Rewards a step with the novelty of the observation that it led to, once, before the step is stored."""

    def __init__(
        self,
        observations: Layout,
        actions: Layout,
        settings: Settings,
        device: torch.device,
        random: np.random.Generator,
    ) -> None:
        self._settings = settings
        self._device = device
        self._random = random
        self.networks = Networks()
        self._novelty = self.networks.trained(
            "online", lambda: Novelty(observations, actions, settings, device)
        )
        self._memory = EpisodicMemory(
            settings, observations.blank(0), settings.experience_bytes // 2, self._novelty.embed
        )

    @torch.no_grad()
    def add_rewards(self, tape: Tape, keep: bool) -> Tape:
        """Adds novelty to the tape's intrinsic rewards. With `keep`, its observations count as seen."""
        observations = self._tensor(tape.observations)
        steps = tape.roles[:, 0] == STEP
        reached = self._tensor(np.roll(steps, 1)[:, None]).float()
        if keep:
            self._novelty.observe(observations, reached)
        novelty = torch.ones_like(reached)
        if self._settings.lifelong:
            novelty = self._novelty.lifelong(observations, reached if keep else None)
        if self._settings.episodic:
            episodes = tape.episodes[:, 0]
            ended = episodes[(tape.roles[:, 0] < PAUSE) & (tape.lacks[:, 0] & Lacks.ENDING == 0)]
            novelty *= self._memory.score(episodes, tape.observations, ~steps, ended, keep)
        else:
            # The lifelong factor is at least 1, which by itself would be a reward for staying alive.
            novelty -= 1
        rewards = tape.rewards.copy()
        rewards[steps, 1] += np.roll(to_array(novelty)[:, 0], -1)[steps]
        return tape.with_columns(rewards=rewards)

    def learn(self, tape: Tape) -> Generator[None, None, dict[str, float]]:
        """Trains the novelty networks by one pass over the tape, with a pause after each gradient step."""
        observations = self._tensor(tape.observations)
        actions = self._tensor(tape.actions)
        rows = self._random.permutation(np.flatnonzero(tape.roles == STEP))
        count = min(math.ceil(len(rows) / MINIBATCH), MAX_MINIBATCHES)
        metrics = {"intrinsic_reward": float(tape.rewards[rows, 1].mean())}
        optimizers = cast(dict[str, Adam], self.networks.optimizers)
        for piece in map(self._tensor, np.array_split(rows, count)):
            losses = self._novelty.losses(observations[piece], actions[piece], observations[piece + 1])
            total = torch.stack(list(losses.values())).sum()
            for part, gradient in gradients(total, optimizers).items():
                # These steps are never undone, so the gradient is clamped, or an extreme action could ruin
                # the novelty networks.
                optimizers[part].apply(gradient.nan_to_num_(0).clamp_(-1e3, 1e3), self._novelty.rate(part))
            for name, loss in losses.items():
                metrics[name] = metrics.get(name, 0) + loss.detach().nan_to_num().item() / count
            yield
        return metrics

    def save(self) -> dict[str, Array]:
        return self.networks.save() | under("memory", self._memory.save())

    def restore(self, tensors: dict[str, Array]) -> None:
        self.networks.restore(tensors)
        self._memory.restore(within("memory", tensors))

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)
