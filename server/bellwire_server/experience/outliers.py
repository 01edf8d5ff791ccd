"""Finds the steps whose reward, observation or action is an outlier ("wild"), and takes them out of a tape.

A run's `magnitudes` count how often each power of two has come up in its observations, its actions and each
head's rewards. A reward is wild if its size is over `ratio` times the greatest usual size. For observations
and actions the factor is a tenth of `ratio`, and at least 1. Zeros say nothing of scale and are not counted,
so a first reward is never wild. A size becomes usual by recurring, and the wilder it is the more often it
must. So a real jackpot and a lasting change of scale are soon let in, and a sentinel such as 1e12 that a
faulty simulator sends now and then is not.
"""

from typing import NamedTuple

import numpy as np

from bellwire.tensors import Array
from bellwire_server.experience.tape import PAUSE, STEP, TERMINAL, Tape
from bellwire_server.models.layout import Layout

# Sizes are counted by their float32 exponent, of which the first is that of zero.
EXPONENTS = 256
# The counts cover about this many of the latest sizes.
MEMORY = 1e6
# With fewer sizes than this, little is known of what is usual.
LEAST_EVIDENCE = 8
# The rows of the counts. LAST_REWARDS are those that end an episode. Further heads' rewards follow.
OBSERVATIONS, ACTIONS, LAST_REWARDS, REWARDS = range(4)
NAMES = {OBSERVATIONS: "an observation", ACTIONS: "an action"}


class Filtered(NamedTuple):
    tape: Tape
    magnitudes: Array  # The run's counts of sizes, which include this tape's if the tape was `new`.
    outliers: int = 0  # Transitions that were taken out.
    example: str = ""  # What was wrong with one of them.


def no_magnitudes(heads: int) -> Array:
    """The counts of a run that has seen nothing."""
    return np.zeros((REWARDS + heads, EXPONENTS))


def remove(
    tape: Tape,
    observations: Layout,
    actions: Layout,
    magnitudes: Array,
    *,
    ratio: float,
    new: bool,
    stepped: bool,
) -> Filtered:
    """Takes the outliers out of a tape, unless `ratio` is 0. The step before an outlier bootstraps.

    If the tape is `new`, its sizes are added to the counts before they are judged. `stepped` says that the
    tape came from step messages and not from an upload. A wild size then counts only once for the whole tape,
    unless it has come before and is now in most steps.
    """
    if not ratio:
        return Filtered(tape, magnitudes)
    terminates = np.roll(tape.roles[:, 0] == TERMINAL, -1)
    rewards = np.abs(tape.rewards.T)
    largest = _largest(tape.observations, observations), _largest(tape.actions, actions)
    sizes = np.vstack([*largest, rewards[0] * terminates, rewards])
    if new:
        magnitudes = _counted_in(magnitudes, sizes, ratio, stepped)
    wild = sizes > _limits(magnitudes, ratio)[:, None]
    wild[REWARDS] &= ~terminates
    if not wild.any():
        return Filtered(tape, magnitudes)
    kind, row = np.argwhere(wild)[0].tolist()
    usual = _usual(magnitudes[REWARDS if kind == LAST_REWARDS else kind])
    example = f"{NAMES.get(kind, 'a reward')} of size {sizes[kind, row]:.3g} where up to {usual:g} is usual"
    filtered = _without(tape, wild)
    return Filtered(filtered, magnitudes, tape.transitions - filtered.transitions, example)


def _counted_in(counts: Array, sizes: Array, ratio: float, stepped: bool) -> Array:
    """Adds these sizes to the counts, in which older ones fade."""
    seen = np.stack([np.bincount(each.view(np.int32) >> 23, minlength=EXPONENTS) for each in sizes])
    seen[:, 0] = 0
    if stepped:
        # One glitch of a simulator may reach all its agents at once, so a batch of steps counts as one
        # occurrence. It counts in full only where the size has come before, and is now in most steps.
        beyond = 2.0 ** (np.arange(EXPONENTS) - 126) > _limits(counts, ratio)[:, None]
        lasting = (2 * (seen * beyond).sum(1) > seen.sum(1)) & ((counts * beyond).sum(1) > 0.5)
        seen = np.where(beyond & ~lasting[:, None], seen.clip(max=1), seen)
    counted: Array = counts * np.exp(-seen.sum(1, keepdims=True) / MEMORY) + seen
    return counted


def _limits(counts: Array, ratio: float) -> Array:
    """For each row of the counts, the greatest size that is not an outlier."""
    limits: Array = ratio * np.array([_usual(each) for each in counts])
    # A goal's reward may be thousands of times a step's. Observations and actions get a tighter limit.
    limits[[OBSERVATIONS, ACTIONS]] /= min(ratio, 10)
    limits *= np.where(counts.sum(1) < LEAST_EVIDENCE - 0.5, ratio, 1)
    # A reward that ends an episode is judged by others that did, as a first goal may dwarf all step costs.
    limits[LAST_REWARDS] = np.clip(limits[LAST_REWARDS], limits[REWARDS], 100 * limits[REWARDS])
    return limits


def _usual(counts: Array) -> float:
    """The power of two just above what is usual: the median, and any greater size that has recurred."""
    totals = counts.cumsum()
    if not totals[-1]:
        return np.inf
    usual = int(totals.searchsorted(totals[-1] / 2))
    for exponent in (usual + 1 + np.flatnonzero(counts[usual + 1 :] > 0.1)).tolist():
        if counts[exponent - 1 : exponent + 2].sum() >= _occurrences_needed(exponent - usual):
            usual = exponent
    return float(2.0 ** (usual - 126))


def _occurrences_needed(doublings: int) -> float:
    """How often a size that many doublings above the usual must come, to become usual itself.

    It is 4 at first, 11 at 10⁶ times the usual and 1,700 at 10¹². Counts fade, so 3.5 stands for 4.
    """
    return float(max(2 ** ((doublings - 10) / 2.7), 3.5))


def _without(tape: Tape, wild: Array) -> Tape:
    """Takes out the steps from wild rows, and those that lead to wild observations.

    A row with no weight still passes through the network, so what was wild in it is zeroed too.
    """
    wild_observations = wild[OBSERVATIONS, :, None]
    wild_choices = wild_observations | wild[ACTIONS, :, None]
    # Nothing bootstraps from a terminal observation, so a crash that ends in a wild one is still learned.
    leads_to_wild = np.roll(wild_observations & (tape.roles != TERMINAL), -1)
    removed = (tape.roles == STEP) & (wild.T.any(1, keepdims=True) | leads_to_wild)
    return tape.with_columns(
        roles=np.where(removed, np.uint8(PAUSE), tape.roles),
        rewards=tape.rewards * ~removed,
        observations=tape.observations * ~wild_observations,
        actions=np.where(wild_choices, 0, tape.actions),
        log_probs=np.where(wild_choices, 0, tape.log_probs),
        states=np.nan_to_num(tape.states),
    )


def _largest(rows: Array, layout: Layout) -> Array:
    """The greatest size among each row's floats. Choices and bytes cannot be wild."""
    floats = [part for part in layout.parts if not part.indexed and part.dtype == np.float32]
    if not floats:
        return np.zeros(len(rows), np.float32)
    numbers = rows.view(np.float32)[:, floats[0].span.start : floats[-1].span.stop]
    # NumPy reduces along a short last axis a row at a time, which is far slower.
    largest: Array = np.abs(numbers, order="F" if numbers.shape[1] < 32 else "C").max(1)
    return largest
