"""The best version so far, and the series of older checkpoints."""

import signal

import numpy as np
import pytest

import bellwire
from bellwire import Discrete, Trajectory
from bellwire_server.acting.statistics import Statistics
from bellwire_storage import checkpoints
from helpers import eventually, refused, result_of, set_table

GOOD, BAD = [[0, 1], [0, 1]], [[1, 0], [1, 0]]


class Training:
    """Feeds Statistics as a run does. Each version's weights are its number."""

    def __init__(self, agents=1):
        self.statistics, self.agents, self.version = Statistics(), agents, -1
        self.peak = self.statistics.peak
        self.publish()

    def publish(self):
        self.version += 1
        self.peak.publish(self.version, np.float32([self.version]), self.statistics.steps, self.agents)

    def play(self, returns, length=1, steps=None):
        """Those episodes end, and then another version is published."""
        steps = length * len(returns) if steps is None else steps
        self.statistics.count_steps(
            steps, np.array(returns, float), np.full(len(returns), length), np.zeros(len(returns), bool)
        )
        self.publish()


def test_the_peak_is_the_version_that_earned_the_best_returns():
    training = Training()
    for mean in (1, 2, 9, 3):
        training.play([mean - 1, mean + 1] * 50)
    best = training.peak.best
    # The deviation is 1, so two standard errors of 100 episodes are 0.2.
    assert (best.version, best.weights, best.score.mean, best.score.low) == (2, 2, 9, pytest.approx(8.8))


@pytest.mark.parametrize("wild", [[1e12], [-1e12], [1e12] * 30, [300]])
def test_wild_returns_neither_pin_the_peak_nor_fake_a_fall(wild):
    training = Training()
    for returns in ([1] * 100, [1] * 70 + wild, [2] * 100, [2] * 70 + wild):
        training.play(returns)
        assert not training.peak.fallen
    assert training.peak.best.version >= 2
    assert training.peak.best.score.mean == 2


def test_a_version_that_only_ended_long_episodes_gets_no_credit_for_them():
    training = Training(agents=1000)
    for last in (400, 490):
        # Each version takes ten steps of each agent. Version 88 is a wreck, which ends all episodes.
        for _ in range(last // 10 - 1):
            training.play([], steps=10_000)
        training.play([last] * 1000, length=last, steps=10_000)
    for _ in range(100):
        training.play([10] * 1000, length=10)
    # Version 64 acted halfway through them, and one in every few is held.
    assert (50 <= training.peak.best.version <= 64, training.peak.best.score.mean) == (True, 490)
    assert training.peak.fallen


@pytest.mark.parametrize("order", [1, -1])
def test_the_first_of_many_agents_to_finish_fake_neither_a_peak_nor_a_fall(order):
    training = Training(agents=1000)
    for _ in range(3):
        # All begin together, and finish in the order of their returns.
        for returns in np.split(np.linspace(0, 200, 1000)[::order], 50):
            training.play(returns)
            assert not training.peak.fallen
    assert training.peak.best.score.mean == pytest.approx(100)


@pytest.mark.parametrize("length", [1, 1000])
@pytest.mark.parametrize("kind", ["normal", "wins", "jackpots"])
def test_noise_is_never_a_fall(kind, length):
    random, training = np.random.default_rng(0), Training()
    draw = {
        "normal": lambda: random.normal(0, 1, 10),
        "wins": lambda: random.random(10) < 0.8,
        "jackpots": lambda: 100 * (random.random(10) < 0.02),
    }[kind]
    for _ in range(1500):
        training.play(draw(), length)
        assert not training.peak.fallen


@pytest.mark.parametrize(("later", "fallen"), [(480, False), (300, True)])
def test_a_fall_is_one_of_a_fifth_or_more(later, fallen):
    training = Training()
    for mean in (20, 500, later):
        training.play([mean] * 100)
    assert (training.peak.fallen, training.peak.recent_return) == (fallen, later)


@pytest.mark.parametrize("saves", [30, 300, 3000])
def test_the_series_is_bounded_and_has_no_wide_gap_in_age(saves):
    kept = set()
    for serial in range(1, saves + 1):
        kept = checkpoints.thinned([*kept, serial])
    ages = np.sort([saves - serial + 1 for serial in kept])
    assert (len(ages) <= checkpoints.SERIES, ages[0], ages[-1]) == (True, 1, saves)
    assert (ages[1:] / ages[:-1]).max() <= 5


def bandit(create):
    return create(Discrete(2), Discrete(2), rule="td", learning="manual", epsilon=0)


def play(run, table, scale=1):
    """Forty episodes of one step, in which action 1 pays `scale` and action 0 nothing."""
    set_table(run, table)
    with run.agents() as agents:
        actions = agents.reset([0] * 40)
        agents.step([1] * 40, scale * actions, terminated=True)
    return run.info().version


def choice(version):
    return version.policy([0]).actions[0]


def test_a_peak_that_lasted_milliseconds_is_served_forked_exported_and_restored(
    server, client, new_run, tmp_path
):
    run = bandit(new_run)
    play(run, BAD)
    good = play(run, GOOD)
    play(run, BAD)
    assert (choice(run), choice(run.at("peak")), run.at("peak").values([0]).version) == (0, 1, good)
    assert [(each.version, each.kept) for each in run.checkpoints() if each.names] == [(good, False)]
    asked = result_of("query", "--server", server.address, "--run", run.name, "--checkpoint", "peak", 0)
    assert asked["version"] == good
    run.export_run(tmp_path / "run.zip")
    copy = client.import_run("copy of a peak", tmp_path / "run.zip")
    fork = run.fork("fork of a peak", "peak")
    # The copy knows the score too, so a lesser return does not move its peak.
    play(copy, GOOD, scale=0.5)
    assert (copy.at("peak").values([0]).version, choice(fork)) == (good, 1)
    run.restore("peak")
    assert choice(run) == 1
    for each in (copy, fork):
        client.delete_run(each.name)


def test_a_users_own_checkpoint_named_peak_never_moves(new_run):
    run = bandit(new_run)
    own = run.checkpoint("peak")
    good = play(run, GOOD)
    assert run.at("peak").values([0]).version == own.version
    run.name_checkpoint("peak", None)
    assert run.at("peak").values([0]).version == good


def test_removing_the_name_starts_the_search_afresh(new_run):
    run = bandit(new_run)
    play(run, GOOD, scale=100)
    with refused("FAILED_PRECONDITION", 'named "peak"'):
        run.delete_checkpoint("peak")
    run.name_checkpoint("peak", None)
    assert play(run, GOOD) == run.at("peak").values([0]).version


def test_an_upload_judges_only_the_version_that_played_it(new_run):
    run, episodes = bandit(new_run), [Trajectory([0, 1], [1], [9], terminated=True)] * 40
    run.send(episodes)
    with refused("NOT_FOUND", 'no checkpoint "peak"'):
        run.at("peak").values([0])
    run.send(episodes, version=0)
    assert run.at("peak").values([0]).version == 0


@pytest.mark.long
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_peak_and_its_score_outlive_the_server_and_the_run_does_not_resume_from_it(own_server, how):
    with bellwire.connect(own_server.address) as client:
        run = bandit(lambda *spaces, **settings: client.create_run("a", *spaces, **settings))
        set_table(run, BAD)
        run.checkpoint()
        good = play(run, GOOD)
        set_table(run, BAD)
        if how == signal.SIGKILL:
            # No call asks for the peak, so housekeeping writes it.
            (manifest,) = own_server.folder.glob("runs/*/run.json")
            eventually(lambda: '"mean": 1.0' in manifest.read_text())
        own_server.restart(how)
        assert choice(run) == 0
        play(run, GOOD, scale=0.5)
        assert run.at("peak").values([0]).version == good
