"""Stable-Baselines3 in process, on the environment code that Bellwire is given."""

import time
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize

# The envs, and PPO's settings. CartPole's are the fastest found, and the others are rl-baselines3-zoo's.
TUNED = {
    "CartPole-v1": (
        64,
        {
            "n_steps": 16,
            "batch_size": 256,
            "n_epochs": 2,
            "learning_rate": 5e-3,
            "gamma": 0.98,
            "gae_lambda": 0.8,
        },
    ),
    "Acrobot-v1": (16, {"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94}),
    "Pendulum-v1": (
        4,
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4},
    ),
    "LunarLander-v3": (
        16,
        {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
}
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
    """Keeps the last 100, with no work for each env."""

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
    """The seconds until the last 100 episodes average the target, or else `most_seconds`."""
    count, settings = TUNED[env_id]
    native = gym.spec(env_id).vector_entry_point
    env = Returns(NativeVecEnv(env_id, count) if native else DummyVecEnv([lambda: gym.make(env_id)] * count))
    seen = VecNormalize(env) if env_id == "Acrobot-v1" else env
    model = PPO("MlpPolicy", seen, seed=seed, device="cpu", **settings)

    def going(*_):
        solved = len(env.returns) == 100 and sum(env.returns) >= 100 * target
        return not solved and time.perf_counter() - start < most_seconds

    start = time.perf_counter()
    model.learn(10**9, callback=going)
    return min(time.perf_counter() - start, most_seconds)


def pace(algorithm, envs, steps, **settings):
    """Steps a second on CartPole, while learning."""
    model = {"PPO": PPO, "DQN": DQN}[algorithm](
        "MlpPolicy", NativeVecEnv("CartPole-v1", envs), device="cpu", **settings
    )
    start = time.perf_counter()
    model.learn(steps)
    return model.num_timesteps / (time.perf_counter() - start)
