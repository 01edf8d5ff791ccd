"""Chooses the actions for a run's simulators, and records what happened for the learner."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import grpc
import numpy as np
import torch

from bellwire.errors import Error, invalid, not_now, too_much
from bellwire.tensors import Array
from bellwire_server.acting.open_episodes import Advance, OpenEpisodes, PolicyState
from bellwire_server.acting.snapshot import Query, Snapshot
from bellwire_server.acting.statistics import Statistics
from bellwire_server.acting.step import Actions, Step
from bellwire_server.experience.collector import Collector, Message
from bellwire_server.experience.tape import Tape
from bellwire_server.models.policies import noise_for
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Contents, under, within

MAX_SIMULATORS = 65_536
# With more simulators than this, their agents are counted only once a second.
FEW_SIMULATORS = 64
# How many episode numbers are reserved for each replica of an actor.
REPLICA_EPISODES = 2**36


@dataclass(slots=True)
class Ticket:
    """A step message that is queued for the actor. `reply` is None until acting on it has succeeded."""

    step: Step
    advance: Advance
    reply: Actions | None = None

    def answer(self) -> Actions:
        if self.reply is None:
            raise Error(
                grpc.StatusCode.INTERNAL, "the model failed to choose actions; the server's log has the cause"
            )
        return self.reply


@dataclass(slots=True)
class Session:
    """What the actor remembers of a simulator."""

    latest: Ticket  # A retry of the latest message gets the same reply.
    heard: float  # When that message came, by the monotonic clock.
    may_resume: bool  # The server may have lost some of its episodes, in a restart or a silence.


class Actor:
    """Holds the live version and the open episodes. It is used from one thread, and never waits.

    A message is first admitted, which checks it and advances its episodes. Then `act` answers all
    admitted messages together.
    """

    def __init__(self, spec: RunSpec, device: torch.device, statistics: Statistics) -> None:
        settings = spec.settings
        self.snapshot = Snapshot(spec, device)
        self.model = self.snapshot.model
        self.sessions: dict[str, Session] = {}
        self.all_realtime = True  # Whether all steps recorded since the last `take` were realtime.
        self.collector = Collector(
            horizon=settings.horizon,
            batch_size=settings.batch_size,
            max_bytes=settings.experience_bytes // 2,
            mask_width=self.model.choices,
            whole_episodes=spec.whole_episodes,
        )
        self._random = np.random.default_rng([settings.seed, 1])
        self.episodes = OpenEpisodes(spec, len(self.model.exponents), self._random)
        self._action_layout = spec.actions
        self._holds_noise = self.model.holds_noise()
        self._statistics = statistics
        self._admitted: list[Ticket] = []
        self._parked: Contents | None = None
        self._agents = 0
        self._agents_counted_at = 0.0

    def publish(self, weights: Array, version: int) -> None:
        """Makes these weights the live version."""
        self.model.flat.copy_(torch.from_numpy(weights))
        self.snapshot.version = version
        self._holds_noise = self.model.holds_noise()

    def admit(self, step: Step) -> Ticket:
        """Queues a message for `act`, or raises and changes nothing. A retry gets the original's ticket."""
        session = self.sessions.get(step.simulator)
        if session:
            last = session.latest.step
            if step.sequence == last.sequence:
                return session.latest
            if step.sequence != last.sequence + 1:
                raise not_now(
                    f"simulator {step.simulator!r} sent message {step.sequence} after {last.sequence}; "
                    f"expected {last.sequence + 1}"
                )
            if session.latest.reply is None:
                self.act()
                return self.admit(step)
            if step.greedy != last.greedy or step.record != last.record:
                raise invalid(f"simulator {step.simulator!r} changed evaluate; use another simulator id")
        elif len(self.sessions) >= MAX_SIMULATORS:
            raise too_much(f"a run may have {MAX_SIMULATORS:,} simulators; let those that are done leave")
        now = time.monotonic()
        may_resume = session.may_resume if session else step.sequence > 1
        ticket = Ticket(step, self.episodes.advance(step, may_resume, now))
        self.sessions[step.simulator] = Session(ticket, now, may_resume)
        self._admitted.append(ticket)
        if step.record:
            self.all_realtime &= step.realtime
            # The rewards of resumed episodes are for actions that the server no longer knows.
            self._statistics.steps += ticket.advance.resumed
            self._statistics.dropped += ticket.advance.resumed
        if not session and _evaluates_live_version(step):
            self._statistics.begin_evaluation(self.snapshot.version)
        return ticket

    def act(self) -> None:
        """Answers all admitted messages. Those that ask the same of one version share a forward pass."""
        batches: dict[tuple[Snapshot, bool, int], list[Ticket]] = {}
        for ticket in self._admitted:
            step = ticket.step
            batches.setdefault((step.snapshot or self.snapshot, step.greedy, step.arm), []).append(ticket)
        self._admitted.clear()
        for (snapshot, greedy, arm), tickets in batches.items():
            try:
                chosen = self._choose(tickets, snapshot, greedy, arm)
            except Exception:
                logging.getLogger(__name__).exception("A forward pass failed")
                self._discard(tickets)
            else:
                self._reply(tickets, chosen, snapshot.version)

    def take(self) -> Tape | None:
        """Returns the transitions that have been recorded since the last call."""
        self.act()
        self.all_realtime = True
        return self.collector.take()

    def forget(self, simulator: str) -> None:
        """Ends a simulator's session, and truncates its open episodes."""
        self.act()
        self.collector.abandon(self.episodes.remove(simulator))
        self._end_session(simulator)

    def expire(self, idle_seconds: float) -> None:
        """Truncates the episodes of silent agents, and ends the sessions of silent simulators.

        An agent or a simulator is silent if it has sent nothing for `idle_seconds`.
        """
        self.act()
        cutoff = time.monotonic() - idle_seconds
        for simulator, session in list(self.sessions.items()):
            if session.heard < cutoff or self.episodes.count(simulator) > 1:
                silent = self.episodes.suspend_silent(simulator, cutoff)
                self.collector.abandon(silent)
                session.may_resume |= len(silent) > 0
            if session.heard < cutoff:
                self._end_session(simulator)
        self.episodes.expire_restored(cutoff)

    def expire_all(self) -> None:
        """Truncates all open episodes and ends all sessions, so that their steps can be learned from."""
        self.expire(idle_seconds=-1)

    def count_agents(self) -> int:
        """Returns how many training episodes are open."""
        now = time.monotonic()
        if len(self.sessions) <= FEW_SIMULATORS or now - self._agents_counted_at > 1:
            training = [name for name, session in self.sessions.items() if session.latest.step.record]
            self._agents = sum(map(self.episodes.count, training))
            self._agents_counted_at = now
        return self._agents

    def park(self) -> bool:
        """Makes `save` include the episodes that are open now, and returns whether there are any.

        This is for a clean stop only. After a crash, the simulators would have moved on from what was saved.
        """
        self.act()
        self._parked = self.episodes.save()
        return self._parked is not None

    def save(self) -> Contents:
        tensors = {"bandit_window": self.episodes.bandit.window}
        metadata = {
            "random": self._random.bit_generator.state,
            "next_episode": self.episodes.next_number,
            "parked": None,
        }
        if self._parked:
            tensors |= under("parked", self._parked.tensors)
            metadata["parked"] = self._parked.metadata
        return Contents(tensors, metadata)

    def save_for_replica(self) -> Contents:
        """Returns a state for another actor of this run, with its own episode numbers and random draws."""
        saved = self.save()
        saved.metadata["random"] = np.random.default_rng(self._random.integers(2**62)).bit_generator.state
        self.episodes.next_number += REPLICA_EPISODES
        return saved

    def restore(self, saved: Contents, resume_episodes: bool) -> None:
        self._random.bit_generator.state = saved.metadata["random"]
        self.episodes.next_number = saved.metadata["next_episode"]
        self.episodes.bandit.window = saved.tensors["bandit_window"]
        if resume_episodes and saved.metadata["parked"]:
            self.episodes.restore(Contents(within("parked", saved.tensors), saved.metadata["parked"]))

    def close(self) -> None:
        """Frees the live version's CUDA graphs."""
        self.snapshot.close()

    def _choose(self, tickets: list[Ticket], snapshot: Snapshot, greedy: bool, arm: int) -> dict[str, Array]:
        """Runs one forward pass. Returns "actions", "log_probs" and, with memory, the next "states"."""
        observations = _stacked([ticket.step.observations for ticket in tickets])
        masks = None
        if any(ticket.step.masks is not None for ticket in tickets):
            masks = _stacked([self._masks(ticket.step) for ticket in tickets])
        arms = levels = states = None
        if self.episodes.has_policy_state:
            arms, levels, states = _stacked_policy_state(tickets)
        if greedy:
            query = Query(observations, masks, states=states if self.model.memory else None, arm=arm)
            return snapshot.policy(query) | {"log_probs": np.zeros((len(observations), 1), np.float32)}
        noise = (
            _stacked([self._noise(ticket.step) for ticket in tickets])
            if self._holds_noise
            else noise_for(self._action_layout, len(observations), self._random)
        )
        return snapshot.draw(observations, masks, noise, arms=arms, levels=levels, states=states)

    def _reply(self, tickets: list[Ticket], chosen: dict[str, Array], version: int) -> None:
        """Gives each ticket its rows of what was chosen, and records or scores its step."""
        start = 0
        for ticket in tickets:
            step = ticket.step
            span = slice(start, start + len(step.ids))
            start = span.stop
            ticket.reply = Actions(chosen["actions"][span], chosen["log_probs"][span], version)
            if "states" in chosen:
                self.episodes.set_states(step, chosen["states"][span])
            if step.record:
                self._record(step, ticket.advance, ticket.reply)
            elif _evaluates_live_version(step):
                self._statistics.count_evaluation(ticket.advance.returns, ticket.advance.lengths)

    def _record(self, step: Step, advance: Advance, reply: Actions) -> None:
        columns = {
            "observations": step.observations,
            "rewards": step.rewards,
            "actions": reply.actions,
            "log_probs": reply.log_probs,
        }
        if step.masks is not None:
            columns["masks"] = step.masks
        if advance.policy_state:
            columns["states"] = advance.policy_state.states
        if step.extra_columns:
            columns.update(step.extra_columns)
        if step.overrides:
            self.collector.override(step.overrides)
        self.collector.add(
            Message(advance.episodes, step.kinds, reply.version, columns),
            simulator=step.simulator,
            transitions=advance.transitions,
            open_episodes=advance.still_open,
            ended=advance.ended,
        )
        self.collector.abandon(advance.abandoned)
        self._statistics.count_steps(advance.transitions, advance.returns, advance.lengths, advance.assisted)

    def _discard(self, tickets: list[Ticket]) -> None:
        """Ends the sessions and truncates the episodes of the simulators whose forward pass failed.

        Otherwise their next rows would be joined to earlier ones across the unrecorded step.
        """
        for ticket in tickets:
            self.forget(ticket.step.simulator)
            self.collector.abandon(ticket.advance.episodes)
            self.collector.abandon(ticket.advance.abandoned)

    def _end_session(self, simulator: str) -> None:
        self.sessions.pop(simulator, None)
        self.collector.leave(simulator)

    def _noise(self, step: Step) -> Array:
        return self.episodes.hold_noise(step, noise_for(self._action_layout, len(step.ids), self._random))

    def _masks(self, step: Step) -> Array:
        return np.ones((len(step.ids), self.model.choices), bool) if step.masks is None else step.masks


def _evaluates_live_version(step: Step) -> bool:
    """Returns whether the step's episodes count toward the run's evaluation_return."""
    return step.greedy and step.snapshot is None and step.arm == 0


def _stacked_policy_state(tickets: list[Ticket]) -> PolicyState:
    parts = [ticket.advance.policy_state for ticket in tickets if ticket.advance.policy_state]
    return PolicyState(
        arms=_stacked([part.arms for part in parts]),
        levels=_stacked([part.levels for part in parts]),
        states=_stacked([part.states for part in parts]),
    )


def _stacked(columns: Sequence[Array]) -> Array:
    return columns[0] if len(columns) == 1 else np.concatenate(columns)
