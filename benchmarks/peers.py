"""Stable-Baselines3 in process, on the environment code that Bellwire is given."""

import time
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize

# The fastest settings found for PPO on 64 envs.
# The settings of rl-baselines3-zoo are tuned for the final return, and are slower.
ENVS = 64
QUICK = {"n_steps": 16, "batch_size": 256, "n_epochs": 2, "learning_rate": 5e-3}
TUNED = {
    "CartPole-v1": QUICK | {"gamma": 0.98, "gae_lambda": 0.8},
    "Acrobot-v1": QUICK | {"gamma": 0.99, "gae_lambda": 0.95},
    "Pendulum-v1": QUICK | {"gamma": 0.99, "gae_lambda": 0.95},
    "LunarLander-v3": QUICK | {"gamma": 0.999, "gae_lambda": 0.98, "n_steps": 64},
}
NORMALIZED = {"Pendulum-v1", "LunarLander-v3"}
torch.set_num_threads(1)


class NativeVecEnv(VecEnv):
    """Gymnasium's NumPy-vectorised env behind SB3's interface.

    SB3 expects an env that has ended to be reset within the step. The native env does it a step
    later, which SB3 sees as one more step, of reward 0, at the start of an episode.
    """

    def __init__(self, env_id, count):
        self.env = gym.make_vec(env_id, count)
        super().__init__(count, self.env.single_observation_space, self.env.single_action_space)

    def reset(self):
        return self.env.reset(seed=self._seeds[0])[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.env.step(self.actions)
        over, infos = terminated | truncated, [{}] * self.num_envs
        for index in np.flatnonzero(over):
            infos[index] = {
                "terminal_observation": observations[index],
                "TimeLimit.truncated": not terminated[index],
            }
        return observations, rewards, over, infos

    def get_attr(self, attr_name, indices=None):
        return [None] * self.num_envs

    def close(self):
        self.env.close()

    set_attr = env_method = env_is_wrapped = None


class Returns(VecEnvWrapper):
    """Keeps the last 100 episodes' returns, without a Python loop over the envs."""

    def reset(self):
        self.totals, self.returns = np.zeros(self.num_envs), deque(maxlen=100)
        return self.venv.reset()

    def step_wait(self):
        _, rewards, over, _ = outcome = self.venv.step_wait()
        self.totals += rewards
        self.returns.extend(self.totals[over].tolist())
        self.totals[over] = 0
        return outcome


def solve(env_id, target, seed, most_seconds):
    """Returns the seconds until the last 100 episodes average the target, or else `most_seconds`."""
    native = gym.spec(env_id).vector_entry_point
    env = Returns(NativeVecEnv(env_id, ENVS) if native else DummyVecEnv([lambda: gym.make(env_id)] * ENVS))
    seen = VecNormalize(env) if env_id in NORMALIZED else env
    model = PPO("MlpPolicy", seen, seed=seed, device="cpu", **TUNED[env_id])

    def going(*_):
        solved = len(env.returns) == 100 and sum(env.returns) >= 100 * target
        return not solved and time.perf_counter() - start < most_seconds

    start = time.perf_counter()
    model.learn(10**9, callback=going)
    return min(time.perf_counter() - start, most_seconds)


def pace(algorithm, envs, steps, warm_up=0, **settings):
    """Returns the steps a second on CartPole while learning. The first `warm_up` steps are not timed."""
    model = {"PPO": PPO, "DQN": DQN}[algorithm](
        "MlpPolicy", NativeVecEnv("CartPole-v1", envs), device="cpu", **settings
    )
    model.learn(warm_up)
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)
