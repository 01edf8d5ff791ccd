"""Finds a run's best version so far, by the returns of its training episodes."""

import math
from typing import NamedTuple

import numpy as np

from bellwire.tensors import Array
from bellwire_storage.records import Score

MIN_EPISODES = 20
# Short episodes are cheap, so a window also covers a share of the run's steps so far, up to a limit.
STEP_SHARE, MAX_STEPS = 1 / 32, 4096
# How many versions' weights are held until the episodes that they played have ended.
HELD = 6
# A return this many times the usual size is a glitch, and judges no version.
WILD = 1e4
# A fall is judged by this many of the latest episodes, or one for each agent. It is clear if it is this many
# standard errors deep, and also this share of the peak's return or of all that the run had gained.
RECENT = 100
FALL_ERRORS, FALL_SHARE = 4, 0.2


class Published(NamedTuple):
    version: int
    steps: int  # The run's, when the version began to act.
    weights: Array


class Best(NamedTuple):
    version: int
    steps: int
    score: Score
    weights: Array | None = None  # Until storage has them.


class Ended(NamedTuple):
    """Episodes that ended together, when the run had taken `steps`."""

    returns: Array
    lengths: Array
    steps: int
    version: int | None  # That played them, if they were uploaded.


class Peak:
    """Scores overlapping windows of the latest episodes, and credits each to one version.

    An episode may span many versions, and the last of them may have been wrecked a moment before it
    ended. So an episode is put down to the version that acted halfway through it, and a window to the
    median of its episodes' versions. A window has an episode for each agent, since among agents that began
    together the first to finish are not typical.
    """

    def __init__(self) -> None:
        self.best: Best | None = None
        self.recent = np.zeros(0)  # The latest returns, since the weights were last replaced.
        self._held: list[Published] = []
        self._ended: list[Ended] = []
        self._window = np.zeros((3, 0))  # Its episodes' returns, lengths and versions.
        self._unscored = 0  # How many of those no score has covered.
        self._agents = 0  # At the last look.
        self._least = MIN_EPISODES  # The fewest episodes that are typical of the agents now playing.

    @property
    def recent_return(self) -> float | None:
        """The mean return that `fallen` compares with the peak's."""
        return float(_tame(self.recent).mean()) if len(self.recent) >= MIN_EPISODES else None

    @property
    def fallen(self) -> bool:
        """Whether the return has clearly fallen from its peak, by far more than noise would explain."""
        if self.best is None or len(self.recent) < self._least:
            return False
        score, recent = self.best.score, _tame(self.recent)
        # The peak is the best of many windows, so its own spread may be too small by luck.
        deviation = max(score.deviation, float(recent.std()))
        error = deviation * math.sqrt(1 / score.episodes + 1 / len(recent))
        scale = max(abs(score.mean), score.mean - score.baseline)
        return score.low - float(recent.mean()) > max(FALL_ERRORS * error, FALL_SHARE * scale)

    def add(self, returns: Array, lengths: Array, steps: int, version: int | None = None) -> None:
        """Takes episodes that have ended. It is on the step path, so it only notes them."""
        if self._held and (version is None or version >= self._held[0].version):
            self._ended.append(Ended(returns, lengths, steps, version))

    def publish(self, version: int, weights: Array, steps: int, agents: int) -> None:
        """Another version acts from now on. `agents` is how many episodes are open."""
        # A table may publish a version for each step, and a few episodes are not worth the arithmetic.
        if 2 * sum(len(each.returns) for each in self._ended[:MIN_EPISODES]) >= MIN_EPISODES:
            self.update(steps, agents)
        else:
            self._agents = max(self._agents, agents)
        held = self._held
        held.append(Published(version, steps, weights))
        if len(held) > HELD:
            # Those that stay are spread evenly over the steps.
            del held[min(range(1, HELD), key=lambda place: held[place + 1].steps - held[place - 1].steps)]

    def update(self, steps: int, agents: int) -> None:
        """Brings `best` and `fallen` up to date."""
        # The agents whose episodes have just ended may not have begun their next.
        playing = max(agents, self._agents)
        self._agents = agents
        if not self._ended:
            return
        new = self._take_ended(playing)
        self.recent = np.concatenate([self.recent, new[0]])[-max(RECENT, playing) :]
        self._least = max(MIN_EPISODES, playing)
        self._unscored += new.shape[1]
        window = np.hstack([self._window, new])
        short = min(steps * STEP_SHARE, MAX_STEPS) / max(window[1].mean(), 1)
        size = max(self._least, int(short), new.shape[1])
        self._window = window[:, -size:]
        if window.shape[1] >= size and 2 * self._unscored >= min(size, RECENT):
            self._score()

    def conclude(self, steps: int, agents: int) -> None:
        """Scores the window as it is: at a stop, or because other weights have been put in place."""
        self.update(steps, agents)
        if self._unscored and 2 * self._window.shape[1] >= self._least:
            self._score()
        self._window = np.zeros((3, 0))
        self._unscored = 0

    def forget_recent(self) -> None:
        self.recent = np.zeros(0)

    def _take_ended(self, agents: int) -> Array:
        """The returns, the lengths and the versions of the episodes since the last call."""
        ended, self._ended = self._ended, []
        sizes = [len(each.returns) for each in ended]
        returns = np.concatenate([each.returns for each in ended])
        lengths = np.concatenate([each.lengths for each in ended])
        # While an agent takes a step, so does each of the others.
        durations = lengths * np.maximum(np.repeat(sizes, sizes), agents)
        halfway = np.repeat([each.steps for each in ended], sizes) - durations / 2
        places = np.searchsorted([each.steps for each in self._held], halfway, side="right") - 1
        acting = np.array([each.version for each in self._held])[np.maximum(places, 0)]
        stated = np.repeat([-1 if each.version is None else each.version for each in ended], sizes)
        return np.array([returns, lengths, np.where(stated < 0, acting, stated)], float)

    def _score(self) -> None:
        returns = self._window[0]
        self._unscored = 0
        # With many agents a window may span much of the training. If it ends well, its end gets the credit.
        ends_well = returns[-RECENT:].mean() >= returns.mean()
        _, lengths, versions = self._window[:, -RECENT:] if ends_well else self._window
        order = versions.argsort()
        played = lengths[order].cumsum()
        median = versions[order[played.searchsorted(played[-1] / 2)]]
        # No later window will be credited to a version before this one.
        while len(self._held) > 1 and self._held[1].version <= median:
            del self._held[0]
        version, steps, weights = self._held[0]
        best = self.best
        returns = _tame(returns)
        mean = float(returns.mean())
        score = Score(mean, float(returns.std()), len(returns), best.score.baseline if best else mean)
        # Of two versions with one score the later wins, as the earlier may have been lucky.
        if version <= median and (best is None or (score.low, version) > (best.score.low, best.version)):
            self.best = Best(version, steps, score, weights)


def _tame(returns: Array) -> Array:
    """Leaves out the returns that are wild beside the median of those that are not zero."""
    sizes = np.abs(returns)
    nonzero = np.sort(sizes[sizes > 0])
    tame: Array = returns[sizes <= WILD * nonzero[(len(nonzero) - 1) // 2]] if len(nonzero) else returns
    return tame
