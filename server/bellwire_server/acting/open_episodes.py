"""The table of a run's open episodes, which says which episode each row of a step message belongs to."""

import time
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from bellwire.agents import FIRST, MID
from bellwire.errors import invalid, not_now, too_much
from bellwire.tensors import Array
from bellwire_server.acting.step import Step
from bellwire_server.exploration.bandit import Bandit
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Contents

# Some episodes of one simulator, as named columns that are sorted by agent id:
#   agents    the agent's id
#   episodes  a number that no other episode of the run has
#   lengths   the transitions so far
#   returns   the sum of the rewards so far, or NaN if the server missed the beginning
#   heard     when the agent last sent a row, by the monotonic clock
#   assisted  whether the simulator overrode one of the episode's actions
# A run whose policy has state also has the POLICY_COLUMNS, which `PolicyState` describes.
Rows = dict[str, Array]
POLICY_COLUMNS = "arms", "levels", "states"

MAX_AGENTS = 2**20
# The most suspended episodes that a run remembers, besides those that it restored from a checkpoint.
MAX_SUSPENDED = 10_000
# Stands in for the number of a suspended episode whose recorded steps have been truncated. If the episode
# resumes, it gets a new number.
CUT = -1
NONE = np.zeros(0, np.int64)


class PolicyState(NamedTuple):
    """What the policy needs to know about each row's episode, besides the observation."""

    arms: Array  # The arm that the bandit chose for the episode.
    levels: Array  # Which of the model's values of ε the episode explores with.
    states: Array  # The recurrent state.


class Advance(NamedTuple):
    """What one message did to its simulator's episodes."""

    episodes: Array  # The episode of each row.
    policy_state: PolicyState | None
    transitions: int
    still_open: int  # How many open episodes the simulator has now.
    ended: bool = False  # Whether any row ended its episode.
    # These three describe the episodes that ended, and that the server saw from their first step.
    returns: Array = NONE
    lengths: Array = NONE
    assisted: Array = NONE
    abandoned: Array = NONE  # The episodes whose agents began another without ending them.
    resumed: int = 0  # How many rows were in the middle of an episode that was not open.


class OpenEpisodes:
    """Has one row for each open episode, with all that the server knows of it, grouped by simulator.

    A row is suspended when its agent falls silent or the server restarts. If that agent then goes on in
    mid-episode it gets its policy state back, but the episode's return is not reported.
    """

    def __init__(self, spec: RunSpec, epsilon_levels: int, random: np.random.Generator) -> None:
        settings = spec.settings
        self.has_policy_state = bool(settings.state_size or settings.arms > 1 or settings.epsilon_spread)
        self.bandit = Bandit(settings.arms, settings)
        self.next_number = 0
        self._state_size = settings.state_size
        self._epsilon_levels = epsilon_levels
        self._random = random
        self._noise_hold = settings.noise_hold
        self._noise_width = spec.actions.grid + spec.actions.numbers
        # The collector holds each open episode's last row, so those must fit in experience_bytes.
        fitting = settings.experience_bytes // spec.row.nbytes
        self._max_agents = min(max(fitting, 1024), MAX_AGENTS)
        self._no_rows = self._blank_rows(NONE, now=0)
        self._active: dict[str, Rows] = {}
        self._suspended: LRUCache[str, Rows] = LRUCache(MAX_SUSPENDED, getsizeof=_count)
        self._restored_at: float | None = None

    def advance(self, step: Step, may_resume: bool, now: float) -> Advance:
        """Applies a message to its simulator's episodes, or raises and changes nothing.

        An agent with no open episode must send a FIRST row, unless `may_resume` says that the server may have
        lost track of the simulator's episodes.
        """
        rows = self._active.get(step.simulator, self._no_rows)
        count = len(step.ids)
        all_mid = step.kinds.tobytes().count(MID) == count
        if not all_mid or step.overrides or step.ids.tobytes() != rows["agents"].tobytes():
            return self._advance_any(step, rows, may_resume, now)
        # Most messages have the same agents as the last one, all in mid-episode.
        # On one element, NumPy's += takes twice as long as +.
        rows["lengths"] = rows["lengths"] + 1
        rows["returns"] = rows["returns"] + step.rewards[:, 0]
        rows["heard"].fill(now)
        policy_state = _policy_state(rows, np.arange(count)) if self.has_policy_state else None
        return Advance(rows["episodes"], policy_state, count, count)

    def set_states(self, step: Step, states: Array) -> None:
        """Stores the recurrent states that the policy computed for the rows of the latest message."""
        rows = self._active[step.simulator]
        still_open = step.kinds <= MID
        rows["states"][rows["agents"].searchsorted(step.ids[still_open])] = states[still_open]

    def hold_noise(self, step: Step, fresh: Array) -> Array:
        """Returns the noise for each row of the latest message: its episode's last, or else the `fresh`.

        Noise lasts for k steps or more with probability 1/k, up to `noise_hold` (Dabney et al. 2021). So
        agents spend about as long on holds of 1 or 2 steps as on those of 16 to 32.
        """
        rows = self._active.get(step.simulator, self._no_rows)
        going = (step.kinds <= MID).nonzero()[0]
        places = rows["agents"].searchsorted(step.ids[going])
        ages = rows["noise_age"][places]
        held = (self._random.random(len(places)) * (ages + 1) < ages) & (ages < self._noise_hold)
        fresh[going[held]] = rows["noise"][places[held]]
        rows["noise"][places] = fresh[going]
        rows["noise_age"][places] = ages * held + 1
        return fresh

    def remove(self, simulator: str) -> Array:
        """Forgets all of a simulator's episodes, and returns the numbers of those that were active."""
        self._suspended.pop(simulator, None)
        return self._active.pop(simulator, self._no_rows)["episodes"]

    def suspend_silent(self, simulator: str, cutoff: float) -> Array:
        """Suspends the episodes whose agents were last heard before `cutoff`, and returns their numbers."""
        rows = self._active.get(simulator, self._no_rows)
        silent = rows["heard"] < cutoff
        if silent.all():
            self._active.pop(simulator, None)
        elif silent.any():
            self._active[simulator] = _select(rows, ~silent)
        if self.has_policy_state and silent.any():
            suspended = _select(rows, silent)
            suspended["episodes"].fill(CUT)
            self._suspend(simulator, suspended)
        numbers: Array = rows["episodes"][silent]
        return numbers

    def expire_restored(self, cutoff: float) -> None:
        """Marks all suspended episodes as CUT, once, if `restore` was called before the time `cutoff`."""
        if self._restored_at is not None and self._restored_at < cutoff:
            self._restored_at = None
            for rows in self._suspended.values():
                rows["episodes"].fill(CUT)

    def count(self, simulator: str) -> int:
        """Returns how many active episodes a simulator has."""
        return _count(self._active.get(simulator, self._no_rows))

    def save(self) -> Contents | None:
        """Returns what the episodes need in order to resume after a restart, or None if there are none."""
        groups: list[Rows] = []
        simulators: list[dict[str, Any]] = []
        for simulator in sorted({*self._active, *self._suspended}):
            active = self._active.get(simulator, self._no_rows)
            rows = _concatenate([active, self._suspended.get(simulator, self._no_rows)])
            rows = _select_sorted(rows, rows["episodes"] != CUT)
            if _count(rows):
                groups.append(rows)
                simulators.append({"id": simulator, "episodes": _count(rows)})
        if not groups:
            return None
        joined = _concatenate(groups)
        return Contents({name: joined[name] for name in self._saved_columns()}, {"simulators": simulators})

    def restore(self, saved: Contents) -> None:
        """Loads the episodes that `save` returned. They stay suspended until their agents come back."""
        self._restored_at = time.monotonic()
        rows = self._blank_rows(saved.tensors["agents"], self._restored_at)
        rows.update({name: saved.tensors[name] for name in self._saved_columns()})
        self._suspended = LRUCache(MAX_SUSPENDED + _count(rows), getsizeof=_count)
        start = 0
        for simulator in saved.metadata["simulators"]:
            stop = start + simulator["episodes"]
            self._suspended[simulator["id"]] = _select(rows, np.arange(start, stop))
            start = stop

    def _advance_any(self, step: Step, rows: Rows, may_resume: bool, now: float) -> Advance:
        """Does what `advance` does, for a message in which agents may begin, end or sit out."""
        first = step.kinds == FIRST
        ending = step.kinds > MID
        restarting = _second_rows(step.ids, first, ending)
        places, known = _find(rows, step.ids)
        continuing = known & ~first
        new = (~continuing).nonzero()[0]
        resuming = new[~first[new]]
        if len(resuming) and not may_resume:
            agent = step.ids[resuming[0]]
            raise not_now(f"agent {agent} has no open episode; begin one with reset, a FIRST row")
        abandoning = known & first
        abandoning[restarting] = False
        abandoned = places[abandoning]
        endings = int(np.count_nonzero(ending))
        still_open = _count(rows) + len(new) - endings - len(abandoned)
        if still_open > self._max_agents:
            raise too_much(
                f"a simulator may have {self._max_agents:,} open episodes; end some, or use their ids again"
            )

        continued = places[continuing]
        rows["lengths"][continued] += 1
        rows["returns"][continued] += step.rewards[:, 0][continuing]
        rows["heard"][continued] = now
        if step.overrides:
            overridden = step.overrides.rows
            rows["assisted"][places[overridden[continuing[overridden]]]] = True
        if len(new):
            places[new] = np.arange(_count(rows), _count(rows) + len(new))
            rows = _concatenate([rows, self._begin(step, new, now)])

        ended = places[ending]
        finished = ended[~np.isnan(rows["returns"][ended])]
        if self.has_policy_state and step.record and len(finished):
            self.bandit.record(rows["arms"][finished, 0], rows["returns"][finished])
        if len(new) or endings:
            kept = np.ones(_count(rows), bool)
            kept[ended] = False
            kept[abandoned] = False
            self._active[step.simulator] = _select_sorted(rows, kept)
        return Advance(
            episodes=rows["episodes"][places],
            policy_state=_policy_state(rows, places) if self.has_policy_state else None,
            transitions=len(continued),
            still_open=still_open,
            ended=endings > 0,
            returns=rows["returns"][finished],
            lengths=rows["lengths"][finished],
            assisted=rows["assisted"][finished],
            abandoned=rows["episodes"][abandoned],
            resumed=len(resuming),
        )

    def _begin(self, step: Step, new: Array, now: float) -> Rows:
        """Returns new rows of this table, for the agents in a message that have no active episode.

        `new` holds those agents' indices in the message.
        """
        rows = self._blank_rows(step.ids[new], now)
        self.next_number += len(new)
        in_mid_episode = step.kinds[new] != FIRST
        rows["returns"][in_mid_episode] = np.nan
        resumed = self._resume(step.simulator, rows, in_mid_episode)
        if self.has_policy_state and step.record:
            fresh = np.delete(np.arange(len(new)), resumed)
            rows["arms"][fresh, 0] = self.bandit.choose(len(fresh), self._random)
            rows["levels"][fresh, 0] = self._random.integers(self._epsilon_levels, size=len(fresh))
        return rows

    def _resume(self, simulator: str, rows: Rows, in_mid_episode: Array) -> Array:
        """Copies suspended episodes into the `rows` that continue them, and returns those rows' indices.

        Every agent in `rows` is active again, so its suspended episode is removed even if it was not resumed.
        """
        if simulator not in self._suspended:
            return NONE
        suspended = self._suspended[simulator]
        places, known = _find(suspended, rows["agents"])
        if not known.any():
            return NONE
        resumed: Array = (known & in_mid_episode).nonzero()[0]
        before = _select(suspended, places[resumed])
        uncut = before["episodes"] != CUT
        rows["episodes"][resumed[uncut]] = before["episodes"][uncut]
        if self.has_policy_state:
            for name in POLICY_COLUMNS:
                rows[name][resumed] = before[name]
        others = np.delete(np.arange(_count(suspended)), places[known])
        del self._suspended[simulator]
        if len(others):
            self._suspended[simulator] = _select(suspended, others)
        return resumed

    def _suspend(self, simulator: str, rows: Rows) -> None:
        """Adds to a simulator's suspended episodes. Past the limit, those silent longest are forgotten."""
        rows = _concatenate([self._suspended.pop(simulator, self._no_rows), rows])
        kept = np.zeros(_count(rows), bool)
        kept[rows["heard"].argsort()[-int(self._suspended.maxsize) :]] = True
        self._suspended[simulator] = _select_sorted(rows, kept)

    def _blank_rows(self, agents: Array, now: float) -> Rows:
        """Returns rows for episodes that begin now, numbered from `next_number`."""
        count = len(agents)
        rows = {
            "agents": agents,
            "episodes": np.arange(self.next_number, self.next_number + count),
            "lengths": np.zeros(count, np.int64),
            "returns": np.zeros(count),
            "heard": np.full(count, now, float),
            "assisted": np.zeros(count, bool),
        }
        if self._noise_hold > 1:
            rows["noise"] = np.zeros((count, self._noise_width), np.float32)
            rows["noise_age"] = np.zeros(count, np.int64)
        if self.has_policy_state:
            rows["arms"] = np.zeros((count, 1), np.int64)
            rows["levels"] = np.zeros((count, 1), np.int64)
            rows["states"] = np.zeros((count, self._state_size), np.float32)
        return rows

    def _saved_columns(self) -> tuple[str, ...]:
        return ("agents", "episodes", *POLICY_COLUMNS) if self.has_policy_state else ("agents", "episodes")


def _second_rows(ids: Array, first: Array, ending: Array) -> Array:
    """Returns the indices of the rows whose agent has an earlier row in the same message.

    Raises unless each such row begins an episode and the agent's row before it ends one.
    """
    order = ids.argsort(kind="stable")
    in_order = ids[order]
    repeats = (in_order[1:] == in_order[:-1]).nonzero()[0]
    if not len(repeats):
        return NONE
    earlier = order[repeats]
    later: Array = order[repeats + 1]
    wrong = later[~(ending[earlier] & first[later])]
    if len(wrong):
        raise invalid(
            f"agent {ids[wrong.min()]} has more than one row; "
            "only the ending of an episode and then the first row of the next may share a message"
        )
    return later


def _find(rows: Rows, ids: Array) -> tuple[Array, Array]:
    """Returns the index in `rows` of each of the `ids`, and a mask of the ids that were found."""
    agents = rows["agents"]
    places = agents.searchsorted(ids)
    if not len(agents):
        return places, np.zeros(len(ids), bool)
    return places, agents.take(places, mode="clip") == ids


def _policy_state(rows: Rows, places: Array) -> PolicyState:
    return PolicyState(rows["arms"][places], rows["levels"][places], rows["states"][places])


def _count(rows: Rows) -> int:
    return len(rows["agents"])


def _select(rows: Rows, which: Array) -> Rows:
    return {name: column[which] for name, column in rows.items()}


def _select_sorted(rows: Rows, mask: Array) -> Rows:
    places = mask.nonzero()[0]
    return _select(rows, places[rows["agents"][places].argsort(kind="stable")])


def _concatenate(groups: list[Rows]) -> Rows:
    return {name: np.concatenate([rows[name] for rows in groups]) for name in groups[0]}
