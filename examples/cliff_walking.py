"""SARSA against Q-learning on the cliff (Sutton and Barto, example 6.6).

Q-learning finds the shortest path, along the edge. SARSA allows for its own random moves, keeps its
distance and so earns more while it explores.

Start `bellwire serve`, then run: python examples/cliff_walking.py [ADDRESS]
"""

import sys
import uuid

import gymnasium as gym
import numpy as np

import bellwire

env = gym.make_vec("CliffWalking-v1", 32, max_episode_steps=200)
spaces = env.single_observation_space, env.single_action_space

with bellwire.connect(*sys.argv[1:]) as client:
    for backup in ("sarsa", "q_learning"):
        settings = {"rule": "td", "backup": backup, "gamma": 1, "learning_rate": 0.1, "epsilon": 0.1}
        run = client.create_run(uuid.uuid4().hex, *spaces, **settings, learning="lockstep", seed=0)
        exploring = np.mean(run.play(env, steps=50_000).returns[-500:])
        greedy = run.play(env, episodes=1, evaluate=True).mean_return
        print(f"{backup}: {exploring:.0f} while exploring, {greedy:.0f} when greedy")
        for row in run.policy(range(36)).actions.reshape(3, 12):
            print("  " + " ".join("↑→↓←"[action] for action in row))
        print("  S" + " ~" * 10 + " G")
        client.delete_run(run.name)
