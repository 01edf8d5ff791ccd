"""TD against Monte Carlo on the five-state random walk (Sutton and Barto, example 6.2).

Start `bellwire serve`, then run: python examples/random_walk.py [ADDRESS]. It writes random_walk.png.
"""

import sys
import uuid

import matplotlib.pyplot as plt
import numpy as np

import bellwire

TRUE_VALUES = np.arange(1, 6) / 6
EPISODES, REPEATS = 200, 3
RULES = {"TD, α = 0.1": ("td", 0.1), "Monte Carlo, α = 0.02": ("monte_carlo", 0.02)}


def walk(random):
    """Returns a random walk from the middle of seven places to either end. The right end pays 1."""
    places = [3]
    while 0 < places[-1] < 6:
        places.append(places[-1] + random.choice([-1, 1]))
    return bellwire.Trajectory(places, [0] * (len(places) - 1), np.equal(places[1:], 6), terminated=True)


def errors(client, rule, step_size, seed):
    """Yields the root mean square error of the values after each episode."""
    settings = {"rule": rule, "critic": "v", "gamma": 1, "learning_rate": step_size}
    run = client.create_run(uuid.uuid4().hex, bellwire.Discrete(7), bellwire.Discrete(1), **settings)
    random = np.random.default_rng(seed)
    for _ in range(EPISODES):
        run.update([walk(random)])
        yield np.sqrt(np.mean((run.values([1, 2, 3, 4, 5]).v - TRUE_VALUES) ** 2))
    client.delete_run(run.name)


with bellwire.connect(*sys.argv[1:]) as client:
    for label, (rule, step_size) in RULES.items():
        curve = np.mean([list(errors(client, rule, step_size, seed)) for seed in range(REPEATS)], axis=0)
        plt.plot(np.arange(1, EPISODES + 1), curve, label=label)
        print(f"{label}: error {curve[-1]:.3f} after {EPISODES} episodes")
plt.gca().set(xlabel="Episodes", ylabel="Root mean square error", ylim=(0, None), title="The random walk")
plt.legend()
plt.savefig("random_walk.png", dpi=80)
