"""Trains one run on PettingZoo's tic-tac-toe by self-play, then tests each side against a random player.

Needs pettingzoo and pygame-ce. Usage: python tic_tac_toe.py [HOST:PORT [SEED]]
"""

import sys
import uuid

import numpy as np
from pettingzoo.classic import tictactoe_v3

import bellwire

address, seed = sys.argv[1] if sys.argv[1:] else "127.0.0.1:50057", int(sys.argv[2]) if sys.argv[2:] else 0
tables, random = [tictactoe_v3.raw_env() for _ in range(64)], np.random.default_rng(seed)
spaces = tables[0].observation_space("player_1"), tables[0].action_space("player_1")


def at_random(observation, mask):
    return random.choice(np.flatnonzero(mask))


with bellwire.connect(address) as client:
    # Self-play settles into a few openings. A high ε also covers the positions that other players reach.
    name = f"tic-tac-toe-{uuid.uuid4().hex[:6]}"
    run = client.create_run(name, *spaces, rule="td", epsilon=0.5, seed=seed)
    run.play(tables, steps=120_000)
    for rival in ("player_2", "player_1"):
        results = np.array(run.play(tables, episodes=2000, evaluate=True, others={rival: at_random}).returns)
        print(f"Against a random {rival}: {np.mean(results > 0):.1%} won, {np.mean(results < 0):.1%} lost")
