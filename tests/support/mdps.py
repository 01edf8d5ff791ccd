"""Random MDPs, and experience drawn from them."""

import numpy as np
import torch

import exact
from bellwire import Trajectory
from bellwire_server.operators import backups

STATES, ACTIONS = 5, 3


def random_mdp(random, gamma=0.9, ending=0.1):
    transitions = (1 - ending) * random.dirichlet(np.full(STATES, 0.5), (STATES, ACTIONS))
    return exact.MDP(torch.tensor(transitions), torch.tensor(random.uniform(-1, 1, (STATES, ACTIONS))), gamma)


def random_policy(random):
    """It tries every action."""
    return torch.tensor(0.9 * random.dirichlet(np.ones(ACTIONS), STATES) + 0.1 / ACTIONS)


def random_q(random):
    return torch.tensor(random.normal(0, 10, (STATES, ACTIONS)))


def optimal_q(mdp):
    q = torch.zeros_like(mdp.rewards)
    for _ in range(20):
        q = exact.action_values(mdp, backups.greedy(q))
    return q


def episodes(mdp, policy, count, random, limit=30):
    policy, outcomes = policy.numpy(), mdp.transitions.numpy().cumsum(2)
    trajectories = []
    for _ in range(count):
        states, actions = [int(random.integers(STATES))], []
        while states[-1] < STATES and len(actions) < limit:
            actions.append(int(policy[states[-1]].cumsum()[:-1].searchsorted(random.random())))
            states.append(int(outcomes[states[-1], actions[-1]].searchsorted(random.random())))
        steps = states[:-1], actions
        rewards, log_probs = mdp.rewards.numpy()[steps], np.log(policy[steps])
        trajectories.append(
            Trajectory(np.mod(states, STATES), actions, rewards, states[-1] == STATES, log_probs)
        )
    return trajectories
