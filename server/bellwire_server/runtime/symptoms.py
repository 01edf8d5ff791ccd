"""What a learner notices in the experience that reaches it, for the run's health to report."""

import zlib

import numpy as np

from bellwire_server.experience.tape import Tape
from bellwire_server.models.layout import Layout

# From here on, float32 cannot hold every whole number.
LARGE = 2.0**24


def symptoms_after(tape: Tape, layout: Layout, symptoms: dict[str, int]) -> dict[str, int]:
    """For each symptom, the transitions in a row that have now shown it.

    "observation" is no symptom, but the checksum of a row, to compare the next tape with.
    """
    first, last = tape.observations[0], tape.observations[-1]
    checksum = zlib.crc32(first.tobytes())
    # The last row nearly always differs from the first, which saves looking at the others.
    same = (first == last).all() and (tape.observations == first).all()
    shown = {
        "no reward": not tape.rewards[:, 0].any(),
        "same observation": same and checksum == symptoms.get("observation", checksum),
        "coarse observation": _too_coarse(tape, layout),
    }
    streaks = {name: symptoms.get(name, 0) + tape.transitions for name, there in shown.items() if there}
    return streaks | {"observation": checksum}


def _too_coarse(tape: Tape, layout: Layout) -> bool:
    """Whether an element of a finer dtype is so large that float32 leaves it only a few values."""
    for part in layout.numeric:
        if not np.can_cast(part.space.dtype, np.float32):
            numbers = tape.observations.view(np.float32)[:, part.span]
            numbers = numbers[:, abs(numbers[0]) >= LARGE]
            if (np.ptp(numbers, axis=0) <= 4 * np.spacing(abs(numbers[0]))).any():
                return True
    return False
