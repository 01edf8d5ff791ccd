"""Stable-Baselines3, in process, at the fastest setting found for CartPole."""

import time
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv


class NativeVecEnv(VecEnv):
    """Gymnasium's NumPy-vectorised env, the one that Bellwire is given, behind SB3's interface.

    SB3 expects an env that has ended to be reset within the step. The native env does it a step
    later, which SB3 sees as one more step, of reward 0, at the start of an episode.
    """

    def __init__(self, env_id, count, seed):
        self.env, self.first_seed = gym.make_vec(env_id, count), seed
        self.totals, self.returns = np.zeros(count), deque(maxlen=100)
        super().__init__(count, self.env.single_observation_space, self.env.single_action_space)

    def reset(self):
        return self.env.reset(seed=self.first_seed)[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.env.step(self.actions)
        over, infos = terminated | truncated, [{}] * self.num_envs
        self.totals += rewards
        for index in np.flatnonzero(over):
            infos[index] = {
                "terminal_observation": observations[index],
                "TimeLimit.truncated": not terminated[index],
            }
            self.returns.append(self.totals[index])
            self.totals[index] = 0
        return observations, rewards, over, infos

    def get_attr(self, attr_name, indices=None):
        return [None] * self.num_envs

    def close(self):
        self.env.close()

    set_attr = env_method = env_is_wrapped = None


def solve_cartpole(seed, envs=64, max_steps=1_000_000):
    """Returns the seconds and the steps until the last 100 episodes average 475."""
    torch.set_num_threads(1)
    env = NativeVecEnv("CartPole-v1", envs, seed)
    settings = {
        "n_steps": 16,
        "batch_size": 256,
        "n_epochs": 2,
        "learning_rate": 5e-3,
        "gamma": 0.98,
        "gae_lambda": 0.8,
    }
    model = PPO("MlpPolicy", env, seed=seed, device="cpu", **settings)
    start = time.perf_counter()
    model.learn(max_steps, callback=lambda *_: sum(env.returns) < 100 * 475)
    return time.perf_counter() - start, model.num_timesteps
