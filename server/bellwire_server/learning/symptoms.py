"""What a run notices in its experience, for its health to report."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from bellwire.tensors import Array
from bellwire_server.experience.tape import STEP, Tape

# A symptom is reported once it has lasted for this many steps.
PATIENCE = 4000
# An element is too coarse if float32 has fewer values than this within the range that it has covered.
LEAST_VALUES = 16


class Symptoms(NamedTuple):
    """Running counts that show a simulator which sends no rewards, or always the same observation."""

    steps: int = 0
    unrewarded_steps: int = 0  # How many of the latest consecutive steps had a reward of 0.
    most_reward: float = 0
    frozen_steps: int = 0  # How many of the latest consecutive steps left the observation unchanged.
    last_observation: int | None = None  # The checksum of the latest observation.

    def save(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "unrewarded_steps": self.unrewarded_steps,
            "most_reward": self.most_reward,
            "frozen_steps": self.frozen_steps,
            "last_observation": self.last_observation,
        }

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Symptoms":
        return cls(
            steps=saved["steps"],
            unrewarded_steps=saved["unrewarded_steps"],
            most_reward=saved["most_reward"],
            frozen_steps=saved["frozen_steps"],
            last_observation=saved["last_observation"],
        )


def after(before: Symptoms, tape: Tape) -> Symptoms:
    """The symptoms once this tape has come too."""
    steps = tape.transitions
    rewards = tape.rewards[:, 0]
    checksum = zlib.crc32(tape.observations[-1].tobytes())
    frozen = _is_frozen(tape, same_as_before=before.last_observation in (None, checksum))
    return Symptoms(
        steps=before.steps + steps,
        unrewarded_steps=0 if rewards.any() else before.unrewarded_steps + steps,
        most_reward=max(before.most_reward, float(rewards.max())),
        frozen_steps=before.frozen_steps + steps if frozen else 0,
        last_observation=checksum,
    )


def _is_frozen(tape: Tape, same_as_before: bool) -> bool:
    """Whether no step in the middle of a sequence changes the observation.

    If the sequences are too short to have such a step, all the tape's observations must be equal, and
    `same_as_before` must hold. That says that the tape ends with the same observation as the previous tape.
    """
    steps, observations = tape.roles[:, 0] == STEP, tape.observations
    if len(rows := np.flatnonzero(steps & np.roll(steps, 1) & np.roll(steps, -1))):
        others = rows + 1
    elif same_as_before:
        rows = np.arange(len(steps))
        others = np.roll(rows, 1)
    else:
        return False
    # The first pair nearly always differs, which saves looking at the rest.
    return all(np.array_equal(observations[rows[:end]], observations[others[:end]]) for end in (1, None))


class Precision:
    """Watches the range of each element of a 64-bit observation, to find one that float32 cannot resolve."""

    def __init__(self) -> None:
        self._low = self._high = np.zeros(0)
        self._rows = 0
        # The first element that float32 cannot resolve, once enough rows have been seen.
        self.coarse: int | None = None

    def add(self, rows: Array) -> None:
        """Takes in some observations. It stops looking once all elements have proved fine."""
        if self._rows >= PATIENCE and self.coarse is None:
            return
        rows = rows.reshape(len(rows), -1)
        self._low = rows.min(0) if not self._rows else np.minimum(self._low, rows.min(0))
        self._high = rows.max(0) if not self._rows else np.maximum(self._high, rows.max(0))
        self._rows += len(rows)
        if self._rows >= PATIENCE:
            spans, gaps = self._high - self._low, np.spacing(np.abs(self._high).astype(np.float32))
            # An element that varies only by rounding noise loses nothing.
            coarse = (
                (spans > 1e-5 + 1e-14 * np.abs(self._high)) & (spans < LEAST_VALUES * gaps) & (gaps > 1e-6)
            )
            # Nor is anything lost of whole numbers that float32 holds exactly.
            coarse &= (gaps > 1) | (rows.dtype.kind == "f")
            self.coarse = int(coarse.argmax()) if coarse.any() else None
