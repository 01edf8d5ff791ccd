"""Environments that no package has. `bellwire train envs:Catch-v0` finds them from this folder."""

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


gym.register("Catch-v0", Catch)
gym.register("BigCatch-v0", Catch, kwargs={"scale": 8})
