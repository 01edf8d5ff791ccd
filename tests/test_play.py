import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from bellwire import AsyncAgents
from bellwire.agents import FIRST
from helpers import invalid


class Countdown(gym.Env):
    """Observes (episode, step). Odd episodes terminate after `length` steps, and even ones are truncated."""

    observation_space, action_space = gym.spaces.Box(0, 1e6, (2,)), gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.episode = length, 0

    def reset(self, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        self.time += 1
        over, odd = self.time == self.length, self.episode % 2 == 1
        return np.float32([self.episode, self.time]), float(self.time), over and odd, over and not odd, {}


@pytest.fixture
def rows_sent(monkeypatch):
    """Each agent's rows on their way to the server."""
    sent, send = {}, AsyncAgents.send

    def spy(self, observations, masks, taken, *, kinds, rewards, agent_ids, **more):
        for row, kind in enumerate(kinds):
            entry = kind, observations[row].tolist(), 0 if kind == FIRST else rewards[row]
            sent.setdefault(row if agent_ids is None else agent_ids[row], []).append(entry)
        return send(
            self, observations, masks, taken, kinds=kinds, rewards=rewards, agent_ids=agent_ids, **more
        )

    monkeypatch.setattr(AsyncAgents, "send", spy)
    return sent


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_sends_what_plain_envs_would(new_run, rows_sent, mode):
    run, lengths = new_run(), (1, 3, 4)
    played = run.play(SyncVectorEnv([lambda n=n: Countdown(n) for n in lengths], autoreset_mode=mode), 90)
    assert (played.steps, played.episodes) == (run.info().steps, run.info().episodes)
    assert set(played.returns) == {1, 6, 10}
    vectorised = dict(rows_sent)
    for index, length in enumerate(lengths):
        rows_sent.clear()
        assert run.play(Countdown(length), 60).steps == 60
        assert vectorised[index] == rows_sent[0][: len(vectorised[index])]


def test_short_episodes_do_not_crowd_long_ones_out_of_an_evaluation(new_run):
    env = SyncVectorEnv([lambda: Countdown(1), lambda: Countdown(10)])
    assert sorted(new_run().play(env, episodes=6, evaluate=True).returns) == [1, 1, 1, 55, 55, 55]


def test_play_needs_to_know_when_to_stop(new_run):
    with invalid("say when to stop"):
        new_run().play(Countdown(1))
