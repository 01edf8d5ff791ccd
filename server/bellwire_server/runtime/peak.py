"""Finds a run's best version so far, by the returns of its training episodes."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bellwire.tensors import Array
from bellwire_storage.records import Score

MIN_EPISODES = 20
# Short episodes are cheap, so a trial also lasts for a share of the run's steps so far, up to a limit.
STEP_SHARE, MAX_STEPS = 1 / 32, 4096
# A return this many times the usual size is a glitch, and judges no version.
WILD = 1e4
# A fall is judged by this many of the latest episodes. It is clear if it is this many standard errors
# deep, and also this share of the peak's return or of all that the run had gained.
RECENT = 100
FALL_ERRORS, FALL_SHARE = 4, 0.2


class Best(NamedTuple):
    version: int
    steps: int  # The run's, when the version was judged from.
    score: Score
    weights: Array | None = None  # Until storage has them.


@dataclass(eq=False)
class Trial:
    """A version, and the episodes that have ended since the run had taken `steps`."""

    version: int
    steps: int
    weights: Array
    returns: list[Array] = field(default_factory=list)
    episodes: int = 0
    length: float = 0  # Of all those episodes together.


class Peak:
    """Holds on to some of the versions that are published, and scores each by the episodes that follow.

    An episode may span many versions, and the last of them may have been wrecked a moment before it
    ended. So a trial credits the version at its start, and lasts until every agent could have finished
    an episode. Two trials overlap, so that the end of a short training is judged too.
    """

    def __init__(self) -> None:
        self.best: Best | None = None
        self.recent = np.zeros(0)  # The latest returns, since the weights were last replaced.
        self._acting: Trial | None = None
        self._trials: list[Trial] = []
        self._ended: list[tuple[Array, Array]] = []

    @property
    def recent_return(self) -> float | None:
        """The mean return that `fallen` compares with the peak's."""
        return float(_tame(self.recent).mean()) if len(self.recent) >= MIN_EPISODES else None

    @property
    def fallen(self) -> bool:
        """Whether the return has clearly fallen from its peak, by far more than noise would explain."""
        if self.best is None or len(self.recent) < MIN_EPISODES:
            return False
        score, recent = self.best.score, _tame(self.recent)
        # The peak is the best of many trials, so its own spread may be too small by luck.
        deviation = max(score.deviation, float(recent.std()))
        error = deviation * math.sqrt(1 / score.episodes + 1 / len(recent))
        scale = max(abs(score.mean), score.mean - score.baseline)
        return score.low - float(recent.mean()) > max(FALL_ERRORS * error, FALL_SHARE * scale)

    def is_on_trial(self, version: int) -> bool:
        """Whether episodes that this version played elsewhere would say something of those being judged."""
        return bool(self._trials) and version >= self._trials[0].version

    def add(self, returns: Array, lengths: Array) -> None:
        """Takes episodes that have ended. It is on the step path, so it only notes them."""
        if self._acting:
            self._ended.append((returns, lengths))

    def publish(self, version: int, weights: Array, steps: int, agents: int) -> None:
        """Another version acts from now on. `agents` is how many episodes are open."""
        self._judge(steps, agents)
        self._acting = Trial(version, steps, weights)
        if self._has_room(steps, agents):
            self._trials.append(self._acting)

    def update(self, steps: int, agents: int) -> None:
        """Brings `best` and `fallen` up to date."""
        self._judge(steps, agents)
        if self._acting and self._has_room(steps, agents):
            self._acting = Trial(self._acting.version, steps, self._acting.weights)
            self._trials.append(self._acting)

    def conclude(self, steps: int, agents: int) -> None:
        """Ends the trials early, at a stop or because the acting weights do not follow from theirs."""
        self._judge(steps, agents)
        for trial in self._trials:
            if 2 * trial.episodes >= max(MIN_EPISODES, agents) and _has_played(trial, steps):
                self._score(trial)
        self._trials = [self._acting] if self._acting else []

    def forget_recent(self) -> None:
        self.recent = np.zeros(0)

    def _has_room(self, steps: int, agents: int) -> bool:
        trials = self._trials
        return not trials or (len(trials) == 1 and _progress(trials[0], steps, agents) >= 0.5)

    def _judge(self, steps: int, agents: int) -> None:
        if (acting := self._acting) is None:
            return
        # A later version that has taken most of a trial's steps has earned its episodes.
        earned = [each for each in self._trials if 3 * (steps - acting.steps) <= 2 * (steps - each.steps)]
        if len(earned) < len(self._trials):
            self._trials = [each for each in earned if each is not acting] + [acting]
        if self._ended:
            returns, lengths = map(np.concatenate, zip(*self._ended, strict=True))
            self._ended = []
            self.recent = np.concatenate([self.recent, returns[-RECENT:]])[-RECENT:]
            length = float(lengths.sum())
            for trial in {acting, *self._trials}:
                trial.returns.append(returns)
                trial.episodes += len(returns)
                trial.length += length
        for trial in list(self._trials):
            if _progress(trial, steps, agents) >= 1 and _has_played(trial, steps):
                self._trials.remove(trial)
                self._score(trial)

    def _score(self, trial: Trial) -> None:
        returns, best = _tame(np.concatenate(trial.returns)), self.best
        mean = float(returns.mean())
        score = Score(mean, float(returns.std()), len(returns), best.score.baseline if best else mean)
        # Of two versions with one score the later wins, as the earlier may have been lucky.
        if best is None or (
            trial.version >= best.version and (score.low, trial.version) > (best.score.low, best.version)
        ):
            self.best = Best(trial.version, trial.steps, score, trial.weights)


def _progress(trial: Trial, steps: int, agents: int) -> float:
    least_steps = min(steps * STEP_SHARE, MAX_STEPS) + 1
    return min(trial.episodes / max(MIN_EPISODES, agents), (steps - trial.steps) / least_steps)


def _has_played(trial: Trial, steps: int) -> bool:
    """Whether the trial's episodes were mostly played within it, and not before."""
    return steps - trial.steps >= 0.75 * trial.length


def _tame(returns: Array) -> Array:
    """Leaves out the returns that are wild beside the median of those that are not zero."""
    sizes = np.abs(returns)
    nonzero = np.sort(sizes[sizes > 0])
    tame: Array = returns[sizes <= WILD * nonzero[(len(nonzero) - 1) // 2]] if len(nonzero) else returns
    return tame
