"""Times a step of 1 and of 1,024 agents, for each kind of space and each client, while no run learns.

The clients need the same tools as `make test-clients`.
"""

import argparse
import asyncio
import socket
import statistics
import subprocess
import time
import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import bellwire
from common import machine, server

CLIENTS = Path(__file__).parent.parent / "client"
AGENTS = 1, 1024
FOUR, TWO = Box(-1, 1, (4,)), Discrete(2)
# name: observations, actions, masks
KINDS = {
    "4 floats, Discrete": (FOUR, TWO, None),
    "The same, 9 masked actions": (FOUR, Discrete(9), 9),
    "Discrete observations": (Discrete(500), TWO, None),
    "MultiDiscrete observations, 32": (MultiDiscrete([5] * 32), TWO, None),
    "MultiBinary observations, 256": (MultiBinary(256), TWO, None),
    "Dict of three observations": (Dict(a=FOUR, b=Discrete(9), c=Tuple([FOUR])), TWO, None),
    "Box actions, 4": (FOUR, FOUR, None),
    "MultiDiscrete actions, 4": (FOUR, MultiDiscrete([3, 3, 2, 5]), None),
    "MultiBinary actions, 8": (FOUR, MultiBinary(8), None),
    "Dict of Discrete and Box actions": (FOUR, Dict(a=Discrete(3), b=FOUR), None),
    "Image, 10 × 10 × 4": (Box(0, 1, (10, 10, 4), bool), TWO, None),
    "Image, 4 × 84 × 84": (Box(0, 255, (4, 84, 84), np.uint8), TWO, None),
}


def idle_run(client, observation_space=FOUR, action_space=TWO):
    settings = {"rule": "actor_critic", "learning": "manual", "experience_bytes": 2**26}
    return client.create_run(uuid.uuid4().hex, observation_space, action_space, **settings)


def arguments(observation_space, choices, agents):
    masks = choices and np.arange(choices) != np.arange(agents)[:, None] % choices
    return gym.vector.utils.batch_space(observation_space, agents).sample(), np.zeros(agents), masks


def blocking(client, agents, observation_space=FOUR, action_space=TWO, choices=None):
    run, times = idle_run(client, observation_space, action_space), []
    observations, rewards, masks = arguments(observation_space, choices, agents)
    with run.agents() as simulator:
        simulator.reset(observations)
        while len(times) < 5 or sum(times) < 0.7:
            start = time.perf_counter()
            simulator.step(observations, rewards, masks=masks)
            times.append(time.perf_counter() - start)
    client.delete_run(run.name)
    return 1e6 * statistics.median(times)


async def with_asyncio(address, name, agents):
    (observations, rewards, _), times = arguments(FOUR, None, agents), []
    async with bellwire.connect_async(address) as client, (await client.run(name)).agents() as simulator:
        await simulator.reset(observations)
        for _ in range(1000):
            start = time.perf_counter()
            await simulator.step(observations, rewards)
            times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def other(language, address, name, agents):
    given = f"ADDRESS={address}", f"RUN={name}", f"AGENTS={agents}", "STEPS=1000"
    command = ["make", "-s", "-C", CLIENTS / language, "time", *given]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def compare(ways, rounds):
    """Times several ways of stepping, by turns. Each is a function of the number of agents."""
    times = np.median([[list(map(way, AGENTS)) for way in ways.values()] for _ in range(rounds)], 0)
    for name, (one, many) in zip(ways, times, strict=True):
        print(f"  {name:34} {one:7,.0f} µs {many:9,.0f} µs", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["spaces", "clients"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        http = f"127.0.0.1:{free.getsockname()[1]}"
    print(f"{machine()}; {AGENTS[0]} and {AGENTS[1]:,} agents")
    with server("cpu", "--http", http) as address, bellwire.connect(address) as client:
        ways = {
            name: lambda agents, kind=kind: blocking(client, agents, *kind) for name, kind in KINDS.items()
        }
        if options.what == "clients":
            ways = {
                "Python": lambda agents: blocking(client, agents),
                "Python, asyncio": lambda agents: asyncio.run(
                    with_asyncio(address, idle_run(client).name, agents)
                ),
                "TypeScript": lambda agents: other("typescript", address, idle_run(client).name, agents),
                "C++": lambda agents: other("cpp", address, idle_run(client).name, agents),
                "C#, over HTTP": lambda agents: other("csharp", http, idle_run(client).name, agents),
            }
        compare(ways, options.rounds)
