"""Adds intrinsic rewards to new experience, and trains the networks that they come from."""

from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.devices import to_array
from bellwire_server.experience.tape import PAUSE, STEP, Lacks, Tape
from bellwire_server.exploration.episodic import EpisodicMemory
from bellwire_server.exploration.novelty import Novelty
from bellwire_server.rules.optimizers import Adam, gradients, restore_state, state_of
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import under, within

MINIBATCH = 128
MAX_MINIBATCHES = 64


class Curiosity:
    """A step's reward is the novelty of the observation that it led to. It is worked out once, and kept."""

    def __init__(self, spec: RunSpec, device: torch.device, random: np.random.Generator) -> None:
        self._settings, self._device, self._random = spec.exploration, device, random
        padded = spec.settings.images == "padded"
        self.networks = Novelty(spec.observations, spec.actions, self._settings, padded, device)
        self._memory = EpisodicMemory(
            self._settings,
            spec.observations.blank(0),
            spec.settings.experience_bytes // 2,
            lambda observations: self.networks.embedding.forward(self._tensor(observations)),
        )
        self._parts = self.networks.parts()
        self._optimizers = {part: Adam(flat) for part, (_, flat) in self._parts.items()}
        self._state = {"weights": self.networks.flat} | state_of(self._optimizers) | self.networks.tracked()

    @torch.no_grad()
    def reward(self, tape: Tape, keep: bool) -> Tape:
        """Unless it is to `keep` what it sees, nothing changes."""
        observations, steps = self._tensor(tape.observations), tape.roles[:, 0] == STEP
        reached = self._tensor(np.roll(steps, 1)[:, None]).float()
        if keep:
            self.networks.observe(observations, reached)
        novelty = torch.ones_like(reached)
        if self._settings.lifelong:
            novelty = self.networks.lifelong(observations, reached if keep else None)
        if self._settings.episodic:
            episodes = tape.episodes[:, 0]
            ended = episodes[(tape.roles[:, 0] < PAUSE) & (tape.lacks[:, 0] & Lacks.ENDING == 0)]
            novelty *= self._memory.score(episodes, tape.observations, ~steps, ended, keep)
        else:
            # Alone, the lifelong factor's floor would only be a reward for staying alive.
            novelty -= 1
        rewards = tape.rewards.copy()
        rewards[steps, 1] += np.roll(to_array(novelty)[:, 0], -1)[steps]
        return tape.with_columns(rewards=rewards)

    def learn(self, tape: Tape) -> Generator[None, None, dict[str, float]]:
        """One pass over new experience, with a pause after each gradient step."""
        observations, actions = self._tensor(tape.observations), self._tensor(tape.actions)
        rows = self._random.permutation(np.flatnonzero(tape.roles == STEP))
        pieces = min(-(-len(rows) // MINIBATCH), MAX_MINIBATCHES)
        metrics = {"intrinsic_reward": float(tape.rewards[rows, 1].mean())}
        for piece in map(self._tensor, np.array_split(rows, pieces)):
            losses = self.networks.losses(observations[piece], actions[piece], observations[piece + 1])
            for part, gradient in gradients(torch.stack(list(losses.values())).sum(), self._parts).items():
                # Nothing undoes these steps, so a wild action must not be able to ruin them.
                self._optimizers[part].step(
                    gradient.nan_to_num_(0).clamp_(-1e3, 1e3), self.networks.rate(part)
                )
            metrics |= {
                name: metrics.get(name, 0) + loss.detach().nan_to_num().item() / pieces
                for name, loss in losses.items()
            }
            yield
        return metrics

    def save(self) -> dict[str, Array]:
        return {name: to_array(tensor) for name, tensor in self._state.items()} | under(
            "memory", self._memory.save()
        )

    def restore(self, tensors: dict[str, Array], memories: bool = True) -> None:
        restore_state(self._state, tensors)
        if memories:
            self._memory.restore(within("memory", tensors))

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)
