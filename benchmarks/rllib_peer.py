"""RLlib's external-env path, set up as its own example is, with that example's CartPole client.

The script prints "ready", waits for a line on stdin, and then prints the seconds to a return of 475.
If it does not reach that return, it prints the time limit.
"""

import os
import sys
import threading
import time

import gymnasium as gym
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.external.env_runner_server_for_external_inference import (
    EnvRunnerServerForExternalInference,
)
from ray.rllib.examples.envs.classes.utils.dummy_external_client import _dummy_external_client

import network

PORT = 5555

if not network.is_isolated():
    sys.exit(network.WHY_NOT)
seed, most_seconds = int(sys.argv[1]), float(sys.argv[2])
ray.init("local", include_dashboard=False, log_to_driver=False)
env, config = gym.make("CartPole-v1"), PPOConfig().debugging(seed=seed)
config.environment(
    observation_space=env.observation_space, action_space=env.action_space, env_config={"port": PORT}
)
config.env_runners(env_runner_cls=EnvRunnerServerForExternalInference, num_env_runners=1)
config.training(num_epochs=10, vf_loss_coeff=0.01)
config.rl_module(model_config=DefaultModelConfig(vf_share_layers=True))
algorithm = config.build_algo()
print("ready", flush=True)
sys.stdin.readline()

# Without its client, training would wait for ever.
threading.excepthook = lambda failure: (print(failure, file=sys.stderr), os._exit(1))
threading.Thread(target=_dummy_external_client, args=[PORT + 1], daemon=True).start()
start = time.perf_counter()
while time.perf_counter() - start < most_seconds:
    if algorithm.train().get("env_runners", {}).get("episode_return_mean", 0) >= 475:
        break
print("seconds", min(time.perf_counter() - start, most_seconds), flush=True)
ray.shutdown()
os._exit(0)
