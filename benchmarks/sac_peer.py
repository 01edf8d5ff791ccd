"""SBX's soft actor-critic at its default settings, in process, on the tasks of `few_steps.py`."""

import argparse
import json
import statistics

import gymnasium as gym
from sbx import SAC
from stable_baselines3.common.evaluation import evaluate_policy

from few_steps import EPISODES, MARKS, TASKS


def measure(name, seed):
    task = TASKS[name]
    model, judge, returns = SAC("MlpPolicy", task.env_id, seed=seed), gym.make(task.env_id), []
    for _ in range(MARKS):
        model.learn(task.steps // MARKS, reset_num_timesteps=False)
        played, _ = evaluate_policy(model, judge, EPISODES, return_episode_rewards=True, warn=False)
        returns.append(round(statistics.fmean(played), 2))
    print(json.dumps({"task": name, "seed": seed, "returns": returns}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["hopper", "walker", "cheetah", "ant"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[11])
    given = parser.parse_args()
    for name in given.tasks:
        for seed in given.seeds:
            measure(name, seed)
