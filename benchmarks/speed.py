"""Bellwire on the CPU beside Stable-Baselines3 and beside a bare gRPC echo, taking turns."""

import argparse
import statistics
import time

import gymnasium as gym
import numpy as np

import peers
from common import client_of_new_server, copies, machine, new_run, spread
from echo import echo


def time_to_solve(client, seeds):
    ours, theirs = [], []
    for seed in range(seeds):
        run = new_run(client, "CartPole-v1", seed=seed)
        played = run.play(copies("CartPole-v1", 64), 1_000_000, target_return=475, seed=seed)
        ours.append((played.seconds, played.steps))
        client.delete_run(run.name)
        theirs.append(peers.solve_cartpole(seed))
    print(f"CartPole-v1 to 475 with 64 envs, {seeds} seeds")
    for name, results in (("Bellwire", ours), ("Stable-Baselines3", theirs)):
        seconds, steps = zip(*results, strict=True)
        print(f"  {name:18} {spread(seconds)} s, {spread(steps, 0)} steps")
    print(f"  Bellwire takes {np.median(ours, 0)[0] / np.median(theirs, 0)[0]:.2f} of the time")


def one_agent_step(client, rounds, steps=2000):
    """Times the call alone, on a real episode, while the run learns."""
    env, ours, floor = gym.make("CartPole-v1"), [], []
    with new_run(client, "CartPole-v1", seed=0).agent() as agent, echo() as round_trip:
        action = None
        for _ in range(rounds):
            for _ in range(steps):
                if action is None:
                    action = agent.reset(env.reset()[0])
                outcome = env.step(action)[:4]
                start = time.perf_counter()
                action = agent.step(*outcome)
                ours.append(1e6 * (time.perf_counter() - start))
            for _ in range(steps):
                start = time.perf_counter()
                round_trip()
                floor.append(1e6 * (time.perf_counter() - start))
    print(f"One agent's step while learning, medians of {rounds} rounds of {steps:,}")
    for name, times in (("Bellwire", ours), ("The echo", floor)):
        medians = np.median(np.reshape(times, (rounds, steps)), 1)
        print(f"  {name:18} {spread(medians, 0)} µs, p99 {np.percentile(times, 99):,.0f} µs")
    print(f"  A step costs {statistics.median(ours) / statistics.median(floor):.2f} echoes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10)
    repeats = parser.parse_args().repeats
    print(machine())
    with client_of_new_server() as client:
        time_to_solve(client, repeats)
        one_agent_step(client, repeats)
