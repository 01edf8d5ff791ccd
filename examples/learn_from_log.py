"""Learns to cross a slippery lake from a log of random moves, by explicit calls to `update`.

Start `bellwire serve`, then run: python examples/learn_from_log.py [ADDRESS]
"""

import math
import sys
import uuid

import gymnasium as gym

import bellwire

env = gym.make("FrozenLake-v1")


def random_episode():
    """Returns one episode of random moves, as a device in the field would have logged it."""
    observations, actions, rewards, over = [env.reset()[0]], [], [], False
    while not over:
        actions.append(env.action_space.sample())
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
        over = terminated or truncated
    return bellwire.Trajectory(observations, actions, rewards, terminated, [math.log(1 / 4)] * len(actions))


env.reset(seed=0)
env.action_space.seed(0)
log = [random_episode() for _ in range(5000)]

with bellwire.connect(*sys.argv[1:]) as client:
    spaces = env.observation_space, env.action_space
    run = client.create_run(uuid.uuid4().hex, *spaces, rule="retrace", learning="manual", seed=0)
    run.send(log)
    for _ in range(4):
        update = run.update(steps=400, learning_rate=0.02)
        success = run.play(env, episodes=20, evaluate=True).mean_return
        print(f"Version {update.version}: V(start) = {run.values([0]).v[0]:.2f}, and {success:.0%} cross")
    lucky = next(episode for episode in log if episode.rewards[-1])
    print("Targets along the first lucky episode:", run.targets([lucky]).targets.round(2))
    client.delete_run(run.name)
