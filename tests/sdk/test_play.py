import itertools
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import bellwire
from bellwire import AsyncAgents, Discrete, batches
from bellwire.agents import FIRST, MID, TERMINATED, TRUNCATED
from helpers import arrays_in, invalid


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


class MaskedCountdown(Countdown):
    """Has Dict observations, and a mask that allows only the action that equals the step's parity."""

    def __init__(self, length, mask_in):
        super().__init__(length)
        self.mask_in = mask_in
        mask = {"action_mask": gym.spaces.MultiBinary(2)} if mask_in == "observation" else {}
        self.observation_space = gym.spaces.Dict({"clock": Countdown.observation_space} | mask)

    def reset(self, seed=None, options=None):
        return self.show(super().reset()[0])

    def step(self, action):
        assert action == self.time % 2
        clock, *outcome, _ = super().step(action)
        observation, info = self.show(clock)
        return observation, *outcome, info

    def show(self, clock):
        mask = {"action_mask": np.int8([1 - self.time % 2, self.time % 2])}
        return ({"clock": clock} | mask, {}) if self.mask_in == "observation" else ({"clock": clock}, mask)


class Duel(pettingzoo.AECEnv):
    """Left moves in states 0 and 2, and right in 1 and 3. A move pays the other side. The fourth ends it."""

    possible_agents = ("left", "right")

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = list(self.possible_agents), 0, "left"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            dict.fromkeys(self.agents, start) for start in (0, 0, False, False, {})
        )

    def observe(self, agent):
        return self.time

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.agent_selection = other = "right" if mover == "left" else "left"
        self.rewards, self._cumulative_rewards[mover] = {mover: 0, other: 10**self.time}, 0
        self.time += 1
        self.terminations = dict.fromkeys(self.agents, self.time == 4)
        return self._accumulate_rewards()


class Relay(pettingzoo.ParallelEnv):
    """Runner n is there from step n to step n + 2. The last is truncated, and the others terminate."""

    possible_agents = (0, 1, 2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = [0], 0
        return {0: 0}, {0: {}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        there = [runner for runner in self.possible_agents if 0 <= self.time - runner <= 2]
        self.agents = [runner for runner in there if self.time - runner < 2]
        return tuple(
            {runner: value(runner) for runner in there}
            for value in (
                lambda _: self.time,
                lambda runner: runner + 1,
                lambda runner: runner < 2 and runner not in self.agents,
                lambda runner: runner == 2 and runner not in self.agents,
                lambda _: {},
            )
        )


@pytest.fixture
def rows_sent(monkeypatch):
    """Records the rows that each agent sends to the server."""
    sent, send = {}, AsyncAgents.send

    def spy(self, observations, masks, taken, *, kinds, rewards, agent_ids, **more):
        shown = (
            batches.gather(self.observation_space, observations, ""),
            batches.gather_masks(self.action_space, masks),
        )
        for row, kind in enumerate(kinds):
            seen = [array[row].tolist() for array in arrays_in(shown).values()]
            entry = kind, seen, 0 if kind == FIRST else rewards[row]
            sent.setdefault(row if agent_ids is None else agent_ids[row], []).append(entry)
        return send(
            self, observations, masks, taken, kinds=kinds, rewards=rewards, agent_ids=agent_ids, **more
        )

    monkeypatch.setattr(AsyncAgents, "send", spy)
    return sent


@pytest.mark.parametrize("mask_in", [None, "info", "observation"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_sends_what_plain_envs_would(new_run, rows_sent, mode, mask_in):
    def make(length):
        return MaskedCountdown(length, mask_in) if mask_in else Countdown(length)

    run, lengths = new_run(make(1).observation_space), (1, 3, 4)
    played = run.play(SyncVectorEnv([lambda n=n: make(n) for n in lengths], autoreset_mode=mode), 90)
    assert (played.steps, played.episodes) == (run.info().steps, run.info().episodes)
    assert set(played.returns) == {1, 6, 10}
    vectorised = dict(rows_sent)
    for index, length in enumerate(lengths):
        rows_sent.clear()
        assert run.play(make(length), 60).steps == 60
        assert vectorised[index] == rows_sent[0][: len(vectorised[index])]


class Bare(gym.vector.VectorWrapper):
    """Imitates ale-py, whose info has the last observations of all envs in one array and no `final_info`."""

    def step(self, actions):
        observations, *outcome, info = self.env.step(actions)
        if "final_obs" not in info:
            return observations, *outcome, {}
        finals = np.stack([np.zeros(2) if final is None else final for final in info["final_obs"]])
        return observations, *outcome, {"final_obs": finals}


class Undeclared(Bare):
    """Imitates Gymnasium 0.29's vector envs, which reset in the same step and declare no mode."""

    metadata = {}  # noqa: RUF012

    def step(self, actions):
        *outcome, info = super().step(actions)
        finals = {"final_observation": info.get("final_obs"), "final_info": np.array([{}] * self.num_envs)}
        return *outcome, finals if info else {}


def countdowns(mode):
    return SyncVectorEnv([lambda n=n: Countdown(n) for n in (1, 3)], autoreset_mode=mode)


def assert_plays_countdowns(run, env, rows_sent):
    run.play(env, episodes=4)
    for index, length in enumerate((1, 3)):
        expected = [
            (FIRST if time == 0 else MID if time < length else ending, [[episode, time]], time)
            for episode, ending in ((1, TERMINATED), (2, TRUNCATED))
            for time in range(length + 1)
        ]
        assert rows_sent[index][: len(expected)] == expected


@pytest.mark.parametrize(("mode", "other"), list(itertools.permutations(AutoresetMode, 2)))
def test_a_vector_env_is_played_by_its_own_mode_when_its_metadata_is_anothers(
    new_run, rows_sent, mode, other
):
    env = countdowns(mode)
    # Gymnasium up to 1.3 and ale-py do this when the next env of the class is made.
    env.metadata["autoreset_mode"] = other
    assert_plays_countdowns(new_run(), gym.vector.VectorWrapper(env), rows_sent)


@pytest.mark.parametrize("wrapper", [Bare, Undeclared])
def test_other_libraries_forms_of_the_last_observations_are_read(new_run, rows_sent, wrapper):
    assert_plays_countdowns(new_run(), wrapper(countdowns(AutoresetMode.SAME_STEP)), rows_sent)


def test_a_vector_env_that_hides_last_observations_or_steps_only_some_envs_is_refused(new_run):
    hiding, asynchronous = countdowns(AutoresetMode.SAME_STEP), countdowns(AutoresetMode.NEXT_STEP)
    hiding.step = lambda actions: (*SyncVectorEnv.step(hiding, actions)[:4], {})
    asynchronous.reset = lambda seed: (np.zeros((1, 2)), {})
    for env, cause in ((hiding, 'has no "final_obs"'), (asynchronous, "has 2 envs but gave 1 observations")):
        with invalid(cause):
            new_run().play(env, 10)


@pytest.mark.parametrize("kind", [{}, {"num_envs": 1}])
@pytest.mark.parametrize(
    ("reset", "fault"),
    [
        (lambda: [0, 0], "reset takes no seed"),
        (lambda seed: np.zeros(2), r"reset does not return \(observation, info\)"),
        (lambda seed: (0, 0), r"reset does not return \(observation, info\)"),
        (lambda seed: ([0], {}), "step returns 4 values"),
    ],
)
def test_an_env_with_the_old_gym_interface_is_named_as_one(new_run, kind, reset, fault):
    env = SimpleNamespace(reset=reset, step=lambda action: ([0], 1.0, False, {}), **kind)
    with invalid(f"old Gym interface: its {fault}"):
        new_run(bellwire.Box(shape=() if kind else (1,))).play(env, 10)


def test_short_episodes_do_not_crowd_long_ones_out_of_an_evaluation(new_run):
    env = SyncVectorEnv([lambda: Countdown(1), lambda: Countdown(10)])
    assert sorted(new_run().play(env, episodes=6, evaluate=True).returns) == [1, 1, 1, 55, 55, 55]


def test_play_needs_to_know_when_to_stop(new_run):
    with invalid("say when to stop"):
        new_run().play(Countdown(1))


def test_a_run_may_be_made_for_just_the_part_of_an_observation_that_is_not_the_mask(new_run):
    for space in (Countdown.observation_space, gym.spaces.Dict(clock=Countdown.observation_space)):
        assert new_run(space).play(MaskedCountdown(3, "observation"), episodes=2).returns == [6, 6]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_mask_that_only_reset_gives_binds_an_action_of_the_spaces_own_dtype(new_run, mode):
    class Opening(Countdown):
        action_space = gym.spaces.MultiDiscrete([2], dtype=np.int16)

        def reset(self, seed=None, options=None):
            return super().reset()[0], {"action_mask": np.int8([0, 1])}

        def step(self, action):
            assert action in self.action_space
            assert self.time or action == 1
            return super().step(action)

    env = SyncVectorEnv([lambda n=n: Opening(n) for n in (1, 2, 3)], autoreset_mode=mode)
    assert new_run(action_space=Opening.action_space).play(env, episodes=6e1).episodes == 60


def monte_carlo(new_run):
    return new_run(Discrete(5), rule="monte_carlo", critic="v", gamma=0.5, learning="lockstep")


def test_what_comes_on_the_other_sides_turn_is_credited_once_to_the_move_before(new_run):
    run = monte_carlo(new_run)
    played = run.play([Duel(), Duel(), Duel()], episodes=3)
    # Left's two moves earn 10 and 1,000. Right's earn 100 and nothing: the 1 came before it had moved.
    np.testing.assert_allclose(run.values(range(4)).v, [10 + 0.5 * 1000, 100, 1000, 0], atol=1e-4)
    assert (sorted(played.returns), played.steps, run.info().steps) == ([100] * 3 + [1010] * 3, 12, 12)


def test_each_side_may_have_a_run_of_its_own_or_a_script(new_run):
    left, right, asked = monte_carlo(new_run), monte_carlo(new_run), []
    assert left.play(Duel(), episodes=3, others={"right": right}).returns == [1010] * 3
    np.testing.assert_allclose(left.values(range(4)).v, [510, 0, 1000, 0], atol=1e-4)
    np.testing.assert_allclose(right.values(range(4)).v, [0, 100, 0, 0], atol=1e-4)
    assert right.play(Duel(), episodes=1, others={"left": lambda *view: asked.append(view) or 0}).returns == [
        100
    ]
    assert asked == [(0, None), (2, None)]
    for others in ({"middle": right}, {"left": right, "right": right}):
        with invalid("others must name some of the env's agents"):
            left.play(Duel(), 1, others=others)


def test_agents_of_a_parallel_env_come_and_go(new_run, rows_sent):
    assert new_run(Discrete(5)).play(Relay(), episodes=1).returns == [2, 4, 6]
    for runner, ending in enumerate([TERMINATED, TERMINATED, TRUNCATED]):
        pay = runner + 1
        assert rows_sent[runner] == [
            (FIRST, [runner], 0),
            (MID, [runner + 1], pay),
            (ending, [runner + 2], pay),
        ]


def test_evaluations_are_reported_apart_and_kept_across_a_restart(own_server):
    with bellwire.connect(own_server.address) as client:
        run = client.create_run("a", Countdown.observation_space, Countdown.action_space)
        run.play(Countdown(2), episodes=1)
        run.play(Countdown(4), episodes=3, evaluate=True)
        for restart in (lambda: None, own_server.restart):
            restart()
            info = run.info()
            assert (info.steps, info.episodes, info.mean_return) == (2, 1, 3)
            assert (info.evaluations, info.evaluation_return) == (3, 10)
            assert [episode.total_reward for episode in run.episodes()] == [3]
            apart = [(each.number, each.total_reward, each.steps) for each in run.episodes(evaluation=True)]
            assert apart == [(1, 10, 2), (2, 10, 2), (3, 10, 2)]
        run.play(Countdown(1), episodes=1, evaluate=True)
        assert run.info().evaluation_return == (3 * 10 + 1) / 4
