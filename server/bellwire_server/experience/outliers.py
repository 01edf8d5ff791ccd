"""Finds the steps whose reward, observation or action is wild, and takes them out of a tape."""

from typing import NamedTuple

import numpy as np

from bellwire.tensors import Array
from bellwire_server.experience.tape import PAUSE, STEP, TERMINAL, Tape
from bellwire_server.models.layout import Layout

# Magnitudes are counted by their float32 exponent, of which the first is that of zero.
EXPONENTS = 256
# The counts cover about this many of the latest magnitudes.
MEMORY = 1e6
# With fewer than this, nothing is known of what is usual.
LEAST_EVIDENCE = 8


class Screened(NamedTuple):
    tape: Tape
    counts: Array  # The screen's, with this tape's taken in.
    outliers: int = 0  # Transitions that were taken out.
    example: str = ""  # What was wrong with one of them.


class Screen:
    """Counts how often each power of two comes up, in observations, actions and each head's rewards.

    A magnitude is wild if it is over `ratio` times any that is usual. Zeros say nothing of scale and are
    not counted, so a first reward is never wild. A magnitude becomes usual by recurring: four times, or
    more the wilder it is. So a real jackpot and a lasting change of scale are soon let in, and a sentinel
    such as 1e12 that a faulty simulator sends now and then is not.
    """

    def __init__(self, observations: Layout, actions: Layout, heads: int) -> None:
        self._observations, self._actions = observations, actions
        self._kinds = ["an observation", "an action", *["a reward"] * heads]
        self.counts = np.zeros((len(self._kinds), EXPONENTS))

    def apply(self, tape: Tape, ratio: float, new: bool = True) -> Screened:
        """Takes outliers out, and changes nothing else. The step before one bootstraps, as at a truncation.

        A tape that is `new` is itself evidence of what is usual.
        """
        if not ratio:
            return Screened(tape, self.counts)
        largest = _largest(tape.observations, self._observations), _largest(tape.actions, self._actions)
        magnitudes = np.vstack([*largest, np.abs(tape.rewards.T)])
        counts = self._counts_with(magnitudes) if new else self.counts
        usual = np.array([_usual(each) for each in counts])
        # A goal may well be worth thousands of steps, but nothing else need be so far above the rest.
        limits = usual * [ratio if kind == "a reward" else max(ratio / 10, 1) for kind in self._kinds]
        wild = magnitudes > limits[:, None]
        if not wild.any():
            return Screened(tape, counts)
        kind, row = np.argwhere(wild)[0]
        size = magnitudes[kind, row]
        example = f"{self._kinds[kind]} of size {size:.3g}, where the usual are below {usual[kind]:g}"
        screened = _without(tape, wild)
        return Screened(screened, counts, tape.transitions - screened.transitions, example)

    def _counts_with(self, magnitudes: Array) -> Array:
        seen = np.stack([np.bincount(each.view(np.int32) >> 23, minlength=EXPONENTS) for each in magnitudes])
        seen[:, 0] = 0
        counts: Array = self.counts * np.exp(-seen.sum(1, keepdims=True) / MEMORY) + seen
        return counts


def _without(tape: Tape, wild: Array) -> Tape:
    """Takes out the steps from wild rows, and those that lead to wild observations.

    A row with no weight still passes through the network, so what was wild in it is zeroed too.
    """
    wild_observations, wild_choices = wild[0, :, None], wild[:2].T.any(1, keepdims=True)
    # Nothing bootstraps from a terminal observation, so a crash that ends in a wild one is still learned.
    leads_to_wild = np.roll(wild_observations & (tape.roles != TERMINAL), -1)
    removed = (tape.roles == STEP) & (wild.T.any(1, keepdims=True) | leads_to_wild)
    return tape._replace(
        roles=np.where(removed, np.uint8(PAUSE), tape.roles),
        rewards=tape.rewards * ~removed,
        observations=tape.observations * ~wild_observations,
        **{name: np.where(wild_choices, 0, getattr(tape, name)) for name in ("actions", "log_probs")},
        states=np.nan_to_num(tape.states),
    )


def _largest(rows: Array, layout: Layout) -> Array:
    """The greatest magnitude among each row's floats. Choices and bytes cannot be wild."""
    floats = [part for part in layout.parts if not part.indexed and part.dtype == np.float32]
    if not floats:
        return np.zeros(len(rows), np.float32)
    numbers = rows.view(np.float32)[:, floats[0].span.start : floats[-1].span.stop]
    # NumPy reduces along a short last axis a row at a time, which is far slower.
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
