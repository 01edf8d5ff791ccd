"""Finds a run's best version so far, by the returns of its training episodes."""

import math
from typing import NamedTuple

import numpy as np

from bellwire.tensors import Array
from bellwire_storage.records import Score

MIN_EPISODES = 20
# A window of scored episodes has at least MIN_EPISODES. If episodes are short, it grows to cover this share
# of the run's steps so far, up to MAX_STEPS.
STEP_SHARE = 1 / 32
MAX_STEPS = 4096
# How many versions' weights are held until the episodes that they played have ended.
HELD = 6
# A return this many times the usual size is taken for a glitch, and is left out of scores.
WILD = 1e4
# A fall from the peak is judged by this many of the latest episodes, and at least one for each agent.
RECENT = 100
# A fall is reported if it is this many standard errors deep...
FALL_ERRORS = 4
# ...and also this share of the peak's return, or of all that the run had gained.
FALL_SHARE = 0.2


class Published(NamedTuple):
    """A recent version, which may yet turn out to be the best."""

    version: int
    steps: int  # How many steps the run had taken when the version began to act.
    weights: Array


class Best(NamedTuple):
    """The best version so far."""

    version: int
    steps: int
    score: Score
    weights: Array | None = None  # None once the weights are in storage.


class Ended(NamedTuple):
    """Episodes that ended together, when the run had taken `steps`."""

    returns: Array
    lengths: Array
    steps: int
    version: int | None  # The version that played them, if they were uploaded.


class Peak:
    """Scores overlapping windows of the latest episodes, and credits each to one version.

    An episode may span many versions, and the last of them may have been wrecked a moment before it
    ended. So an episode is credited to the version that acted halfway through it, and a window to the
    median of its episodes' versions. A window has at least one episode for each agent, since among agents
    that began together the first to finish are not typical.
    """

    def __init__(self) -> None:
        self.best: Best | None = None
        self.recent = np.zeros(0)  # The latest returns, since the weights were last replaced.
        self._held: list[Published] = []
        self._ended: list[Ended] = []
        self._window = np.zeros((3, 0))  # Three rows: its episodes' returns, lengths and versions.
        self._unscored = 0  # How many of the window's episodes no score has covered.
        self._agents = 0  # The most episodes that were open at the last `update` or any `publish` since.
        self._least = MIN_EPISODES  # The smallest full window: at least one episode for each agent.

    @property
    def recent_return(self) -> float | None:
        """The mean return that `fallen` compares with the peak's."""
        return float(_without_glitches(self.recent).mean()) if len(self.recent) >= MIN_EPISODES else None

    @property
    def fallen(self) -> bool:
        """Whether the return has clearly fallen from its peak, by far more than noise would explain."""
        if self.best is None or len(self.recent) < self._least:
            return False
        score = self.best.score
        recent = _without_glitches(self.recent)
        # The peak is the best of many windows, so its own spread may be too small by luck.
        deviation = max(score.deviation, float(recent.std()))
        error = deviation * math.sqrt(1 / score.episodes + 1 / len(recent))
        scale = max(abs(score.mean), score.mean - score.baseline)
        return score.low - float(recent.mean()) > max(FALL_ERRORS * error, FALL_SHARE * scale)

    def add(self, returns: Array, lengths: Array, steps: int, version: int | None = None) -> None:
        """Queues finished episodes for `update` to score, so that stepping stays fast.

        `steps` is the run's step count. `version` played the episodes, and is given only for uploads.
        """
        if self._held and (version is None or version >= self._held[0].version):
            self._ended.append(Ended(returns, lengths, steps, version))

    def publish(self, version: int, weights: Array, steps: int, agents: int) -> None:
        """Notes that a new version acts from now on. `agents` is how many episodes are open."""
        # A tabular model may publish a version at every step, so scoring waits for enough episodes.
        if 2 * sum(len(each.returns) for each in self._ended[:MIN_EPISODES]) >= MIN_EPISODES:
            self.update(steps, agents)
        else:
            self._agents = max(self._agents, agents)
        held = self._held
        held.append(Published(version, steps, weights))
        if len(held) > HELD:
            # Drop the version whose neighbours are closest, so that the rest are spread over the steps.
            del held[min(range(1, HELD), key=lambda place: held[place + 1].steps - held[place - 1].steps)]

    def update(self, steps: int, agents: int) -> None:
        """Scores the episodes that have ended since the last call, which may change `best` and `fallen`.

        `steps` is the run's step count, and `agents` is how many episodes are open.
        """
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
        """Scores the window if it has at least half the minimum of episodes, and begins a new one."""
        self.update(steps, agents)
        if self._unscored and 2 * self._window.shape[1] >= self._least:
            self._score()
        self._window = np.zeros((3, 0))
        self._unscored = 0

    def restart(self, steps: int, agents: int) -> None:
        """Ends the window and clears the recent returns. Call this when the run's weights are replaced."""
        self.conclude(steps, agents)
        self.recent = np.zeros(0)

    def _take_ended(self, agents: int) -> Array:
        """Returns the episodes since the last call, as a row each of returns, lengths and versions."""
        ended = self._ended
        self._ended = []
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
        """Credits the window to a held version, which becomes `best` if its score is the highest."""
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
        returns = _without_glitches(returns)
        mean = float(returns.mean())
        score = Score(mean, float(returns.std()), len(returns), best.score.baseline if best else mean)
        # Of two versions with one score the later wins, as the earlier may have been lucky.
        if version <= median and (best is None or (score.low, version) > (best.score.low, best.version)):
            self.best = Best(version, steps, score, weights)


def _without_glitches(returns: Array) -> Array:
    """Leaves out the returns that are over WILD times the median size of the nonzero ones."""
    sizes = np.abs(returns)
    nonzero = np.sort(sizes[sizes > 0])
    usual: Array = returns[sizes <= WILD * nonzero[(len(nonzero) - 1) // 2]] if len(nonzero) else returns
    return usual
