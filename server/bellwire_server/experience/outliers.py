"""Finds the steps whose reward or observation is wild, and takes them out of a tape."""

from typing import NamedTuple

import numpy as np

from bellwire.tensors import Array
from bellwire_server.experience.tape import PAUSE, STEP, Tape
from bellwire_server.models.layout import Layout

# Magnitudes are counted by their float32 exponent, of which the first is that of zero.
EXPONENTS = 256
# The counts cover about this many of the latest magnitudes.
MEMORY = 1e6
# With fewer than this, nothing is known of what is usual.
LEAST_EVIDENCE = 8


class Screened(NamedTuple):
    tape: Tape
    outliers: int = 0  # Transitions that were taken out.
    example: str = ""  # What was wrong with one of them.


class Screen:
    """Counts how often each power of two comes up, in each head's rewards and in observations.

    A magnitude is wild if it is over `ratio` times any that is usual. Zeros say nothing of scale and are
    not counted, so a first reward is never wild. A magnitude becomes usual by recurring: four times, or
    more the wilder it is. So a real jackpot and a lasting change of scale are soon let in, and a sentinel
    such as 1e12 that a faulty simulator sends now and then is not.
    """

    def __init__(self, observations: Layout, heads: int) -> None:
        self._layout = observations
        self.counts = np.zeros((heads + 1, EXPONENTS))

    def apply(self, tape: Tape, ratio: float, new: bool, keep: bool) -> Screened:
        """The step before an outlier bootstraps, as at a truncation.

        A tape that is `new` is itself evidence of what is usual, which the screen may `keep`.
        """
        if not ratio:
            return Screened(tape)
        magnitudes = np.column_stack([np.abs(tape.rewards), self._largest(tape.observations)])
        exponents = magnitudes.view(np.int32) >> 23
        seen = np.stack([np.bincount(column, minlength=EXPONENTS) for column in exponents.T])
        seen[:, 0] = 0
        seen *= new
        counts = self.counts * np.exp(-seen.sum(1, keepdims=True) / MEMORY) + seen
        if keep:
            self.counts = counts
        usual = np.array([_usual(each) for each in counts])
        # A goal may well be worth thousands of steps, but no observation need be so far above the rest.
        wild = magnitudes > usual * ([ratio] * (len(usual) - 1) + [max(ratio / 10, 1)])
        if not wild.any():
            return Screened(tape)

        observed = wild[:, -1:]
        removed = (tape.roles == STEP) & (wild.any(1, keepdims=True) | np.roll(observed, -1))
        # A row with no weight still passes through the network, so it must be harmless too.
        blanked = {
            name: np.where(observed, column.dtype.type(0), column)
            for name, column in tape._asdict().items()
            if name in ("observations", "actions", "log_probs", "states")
        }
        roles = np.where(removed, np.uint8(PAUSE), tape.roles)
        screened = tape._replace(roles=roles, rewards=tape.rewards * ~removed, **blanked)
        row, column = np.argwhere(wild)[0]
        kind = "an observation" if column == len(usual) - 1 else "a reward"
        example = (
            f"{kind} of size {magnitudes[row, column]:.3g}, where those below {usual[column]:g} are usual"
        )
        return Screened(screened, int(np.count_nonzero(removed)), example)

    def _largest(self, observations: Array) -> Array:
        """The greatest magnitude among each row's floats. Choices and bytes cannot be wild."""
        layout = self._layout
        floats = [part for part in layout.parts if not part.indexed and part.dtype == np.float32]
        if not floats:
            return np.zeros(len(observations), np.float32)
        numbers = observations.view(np.float32)[:, floats[0].span.start : floats[-1].span.stop]
        # NumPy reduces along a short last axis a row at a time, which takes ten times as long.
        largest: Array = np.abs(numbers, order="F" if numbers.shape[1] < 32 else "C").max(1)
        return largest


def _usual(counts: Array) -> float:
    """The power of two just above what is usual: the median, and any greater magnitude that has recurred."""
    totals = counts.cumsum()
    if totals[-1] < LEAST_EVIDENCE - 0.5:
        return np.inf
    usual = int(totals.searchsorted(totals[-1] / 2, "right"))
    for exponent in np.flatnonzero(counts > 0.1).tolist():
        needed = max(2 ** ((exponent - usual - 10) / 2.7), 3.5)
        if exponent > usual and counts[exponent - 1 : exponent + 2].sum() >= needed:
            usual = exponent
    return 2.0 ** (usual - 126)
