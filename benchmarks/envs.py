"""Environments for the benchmarks. `bellwire train envs:Catch-v0` finds them from this folder."""

import functools
import importlib
import itertools

import gymnasium as gym
import numpy as np


class Catch(gym.Env):
    """A paddle under a falling ball, on a board of 10 by 10, seen as a noisy colour picture.

    A catch pays 1 and a miss −1. Random moves average −0.8.
    """

    action_space = gym.spaces.Discrete(3)

    def __init__(self, scale=4):
        self.scale = scale
        self.observation_space = gym.spaces.Box(0, 255, (10 * scale, 10 * scale, 3), np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(10, size=2)
        self.background = self.np_random.integers(40, size=self.observation_space.shape, dtype=np.uint8)
        return self.picture(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), 9)
        over = self.row == 9
        return self.picture(), float(over * (1 if self.ball == self.paddle else -1)), over, False, {}

    def picture(self):
        picture = self.background.copy()
        cells = picture.reshape(10, self.scale, 10, self.scale, 3)
        cells[9, :, self.paddle], cells[self.row, :, self.ball] = (60, 200, 255), (255, 160, 0)
        return picture


class Bsuite(gym.Env):
    """One of bsuite's own environments, whose episodes all terminate."""

    def __init__(self, module, name, **arguments):
        self.make = functools.partial(
            getattr(importlib.import_module(f"bsuite.environments.{module}"), name), **arguments
        )
        self.inner = self.make()
        self.observation_space = gym.spaces.Box(-1, 1, self.inner.observation_spec().shape)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.inner = self.make(seed=seed)
        return self.inner.reset().observation, {}

    def step(self, action):
        step = self.inner.step(action)
        return step.observation, step.reward, step.last(), False, {}


def blind_cartpole():
    """CartPole-v1 with its two velocities hidden."""
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda seen: seen[::2], gym.spaces.Box(-5, 5, (2,)))


def door_key():
    """The agent's own view of 7 by 7 cells, without the mission's text."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-8x8-v0"))


gym.register("Catch-v0", Catch)
gym.register("BigCatch-v0", Catch, kwargs={"scale": 8})
gym.register("BlindCartPole-v0", blind_cartpole)
gym.register("DoorKey-v0", door_key)
gym.register("Breakout-v0", "minatar.gym:BaseEnv", kwargs={"game": "breakout"})
gym.register(
    "Memory30-v0", Bsuite, kwargs={"module": "memory_chain", "name": "MemoryChain", "memory_length": 30}
)
for size, mapping in itertools.product(range(4, 51), range(5)):
    sea = {"module": "deep_sea", "name": "DeepSea", "size": size, "mapping_seed": mapping}
    gym.register(f"DeepSea{size}Map{mapping}-v0", Bsuite, kwargs=sea)
