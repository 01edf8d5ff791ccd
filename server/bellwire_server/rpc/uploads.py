"""Checks uploaded experience, and lays it out as a tape."""

import hashlib
from typing import Any

import numpy as np

from bellwire.agents import MID, TERMINATED, TRUNCATED
from bellwire.errors import invalid, too_much
from bellwire.tensors import Array
from bellwire.v1.experience_pb2 import Experience, Trajectories, Transitions
from bellwire_server.experience.tape import CUT, STEP, TERMINAL, Lacks, Tape
from bellwire_server.experience.uploads import Upload
from bellwire_server.rpc.columns import Reader, read_id
from bellwire_server.runs.run import Run

MAX_NAMED = 10_000


def read_upload(run: Run, experience: Experience, version: int | None = None) -> Upload:
    """Checks and decodes uploaded experience. `version` chose its actions, and defaults to the live one."""
    if version is not None and version > run.actor.snapshot.version:
        raise invalid(f"version is {version}, but the run has only reached {run.actor.snapshot.version}")
    if experience.HasField("trajectories"):
        upload = _trajectories(run, experience.trajectories)
    elif experience.HasField("transitions"):
        upload = Upload(_transitions(run, experience.transitions), [])
    else:
        raise invalid("experience is missing: give trajectories or transitions")
    upload.tape.versions[:] = run.actor.snapshot.version if version is None else version
    return upload


def _trajectories(run: Run, message: Trajectories) -> Upload:
    per_trajectory = Reader(run, label="trajectory {}".format)
    lengths = per_trajectory.integers(message.lengths, "length", 1, 2**31)
    endings = per_trajectory.integers(message.endings, "ending", MID, TRUNCATED)
    if len(message.episodes) not in (0, len(lengths)):
        raise invalid(f"there are {len(message.episodes)} episodes' names for {len(lengths)} trajectories")
    if len(message.episodes) > MAX_NAMED:
        raise too_much(f"a message with episodes' names may have {MAX_NAMED:,} trajectories")
    names = [name and read_id(name, "an episode's name") for name in message.episodes]
    named = np.array([bool(name) for name in names] or [False] * len(lengths))
    per_trajectory.require(
        endings, named | (endings != MID), "ending", "an episode's name with it, as it is a part"
    )

    def reader(sizes: Array) -> Reader:
        """Returns a reader for columns in which the trajectories have these numbers of rows."""

        def label(row: int) -> str:
            index = int(np.searchsorted(sizes.cumsum(), row, side="right"))
            return f"step {row - int(sizes[:index].sum())} of trajectory {index}"

        return Reader(run, int(sizes.sum()), label, experience=True)

    per_observation = reader(lengths + 1)
    lasts = (lengths + 1).cumsum() - 1
    observations = per_observation.observations(message.observations)
    tape = run.spec.row.blank(len(observations)).with_columns(observations=observations)
    tape.roles[:] = STEP
    tape.roles[lasts, 0] = np.where(endings == TERMINATED, TERMINAL, CUT)
    tape.lacks[lasts[endings == MID]] = Lacks.ENDING
    tape.episodes[:, 0] = _episode_numbers(names, len(lengths)).repeat(lengths + 1)
    if message.HasField("states"):
        tape.states[lasts - lengths] = per_trajectory.states(message.states)
    elif named.any() and run.spec.settings.state_size:
        raise invalid("in a run with memory, trajectories that have names need their states")
    if message.HasField("masks"):
        tape.masks[:] = per_observation.masks(message.masks, live=tape.roles[:, 0] != TERMINAL)
    _fill_steps(run, tape, np.flatnonzero(tape.roles == STEP), reader(lengths), message)
    return Upload(tape, names if named.any() else [])


def _episode_numbers(names: list[str], count: int) -> Array:
    """Returns an episode number for each of `count` trajectories. One name always gives the same number.

    The numbers are negative, so that they cannot collide with those of stepped episodes.
    """
    numbers = -1 - np.arange(count)
    for index, name in enumerate(names):
        if name:
            numbers[index] = -(2**32) - int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
    return numbers


def _transitions(run: Run, message: Transitions) -> Tape:
    reader = Reader(run, label="transition {}".format, experience=True)
    observations = reader.observations(message.observations)
    terminated = reader.integers(message.terminated, "terminated", 0, 1).astype(bool)
    # Each transition is a sequence of two rows.
    tape = run.spec.row.blank(2 * len(observations))
    before = slice(0, None, 2)
    after = slice(1, None, 2)
    tape.observations[before] = observations
    tape.observations[after] = reader.observations(message.next_observations, "next observation")
    tape.roles[before] = STEP
    tape.roles[after, 0] = np.where(terminated, TERMINAL, CUT)
    tape.lacks[:] = Lacks.ORDER
    if message.HasField("masks"):
        tape.masks[before] = reader.masks(message.masks)
    if message.HasField("next_masks"):
        tape.masks[after] = reader.masks(message.next_masks, live=~terminated)
    _fill_steps(run, tape, before, reader, message)
    return tape


def _fill_steps(run: Run, tape: Tape, rows: Any, reader: Reader, message: Trajectories | Transitions) -> None:
    """Reads the message's actions, rewards and log-probabilities into the tape.

    `rows` selects the tape's rows that have an action, which are all but the last of each sequence.
    """
    actions = reader.actions(message.actions)
    tape.actions[rows] = actions
    tape.rewards[rows] = reader.rewards(message)
    if message.HasField("masks"):
        allowed = np.take_along_axis(tape.masks[rows], run.spec.actions.columns_of(actions), 1)
        reader.require(np.full(allowed.shape, "masked"), allowed, "action", "one that its mask allows")
    if message.HasField("log_probs"):
        tape.log_probs[rows, 0] = reader.log_probs(message.log_probs, "log_prob")
    else:
        tape.lacks[:] |= np.uint8(Lacks.LOG_PROBS)
