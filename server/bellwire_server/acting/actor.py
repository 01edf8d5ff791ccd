"""The side of a run that answers: it steps agents, and collects what they do."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc
import numpy as np
import torch
from torch import Tensor

from bellwire.agents import FIRST, MID
from bellwire.errors import Error, invalid, not_now, too_much
from bellwire.tensors import Array
from bellwire_server.acting.history import History
from bellwire_server.acting.minds import Mind, Minds
from bellwire_server.acting.parking import Parking
from bellwire_server.acting.snapshot import Question, Snapshot
from bellwire_server.devices import Graphs
from bellwire_server.experience.collector import Collector, Overrides, Rows
from bellwire_server.experience.roster import Moves, Roster
from bellwire_server.experience.tape import Tape
from bellwire_server.models.policies import noise_for
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import under, within

MAX_SIMULATORS = 65_536
MAX_AGENTS = 2**20


class Step(NamedTuple):
    """A step message, decoded and checked."""

    simulator: str
    sequence: int
    realtime: bool
    evaluate: bool
    ids: Array
    kinds: Array
    observations: Array
    rewards: Array  # One for each head.
    masks: Array | None
    overrides: Overrides | None = None
    arm: int = 0
    saved: Snapshot | None = None  # The checkpoint that is to act, in an evaluation.


class Actions(NamedTuple):
    actions: Array
    log_probs: Array
    version: int


@dataclass(slots=True)
class Ticket:
    """An admitted message. It has its reply once the actor has acted, unless the forward pass failed."""

    step: Step
    moves: Moves
    agents: int
    mind: Mind | None
    reply: Actions | None = None

    def answer(self) -> Actions:
        if self.reply is None:
            raise Error(
                grpc.StatusCode.INTERNAL, "the model failed to choose actions; the server's log has the cause"
            )
        return self.reply


class Simulator(NamedTuple):
    roster: Roster
    latest: Ticket
    seen: float


class Actor:
    """Holds the published version. It is used from one thread, and never waits."""

    def __init__(self, spec: RunSpec, device: torch.device, history: History) -> None:
        run = spec.settings
        self._actions = spec.actions
        self._history = history
        self._waiting: list[Ticket] = []
        self._next_episode = 0
        self._assisted: set[int] = set()  # The open episodes in which an action was overridden.
        self.dropped = 0  # Transitions that never reached the learner.
        # Each open episode keeps its last observation.
        self._max_agents = min(max(run.experience_bytes // spec.blank_tape(1).nbytes, 1024), MAX_AGENTS)
        self.random = np.random.default_rng([spec.settings.seed, 1])
        self.queries = Snapshot(spec, device)
        self.model, settings = self.queries.model, spec.settings
        self.collector = Collector(
            run.horizon,
            run.batch_size,
            run.experience_bytes // 2,
            self.model.choices,
            spec.whole_episodes,
        )
        self.simulators: dict[str, Simulator] = {}
        self._sample = Graphs(device).wrap(self._sample_actions)
        self.minds = None
        if settings.state_size or settings.arms > 1 or settings.epsilon_spread:
            self.minds = Minds(spec, len(self.model.exponents), self.random)
        self._parked, self._started = Parking(), time.monotonic()
        self._parting: dict[str, Array] = {}

    def save(self) -> tuple[dict[str, Array], dict[str, Any]]:
        tensors = {"bandit": self.minds.bandit.window} if self.minds else {}
        facts = {"random": self.random.bit_generator.state, "episode": self._next_episode}
        return tensors | self._parting, facts

    def restore(self, tensors: dict[str, Array], facts: dict[str, Any], clean: bool) -> None:
        self.random.bit_generator.state, self._next_episode = facts["random"], facts["episode"]
        self._parked = Parking(within("parked", tensors) if clean else {})
        if self.minds:
            self.minds.bandit.window = tensors["bandit"]
            if self._parked:
                self.minds.restore(within("minds", tensors))

    def branch(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """What `save` would give for another actor of the run, with episode numbers and draws of its own."""
        tensors, facts = self.save()
        facts["random"] = np.random.default_rng(self.random.integers(2**62)).bit_generator.state
        self._next_episode += 2**36
        return tensors, facts

    def park(self) -> bool:
        """Has `save` keep the open episodes, if there are any. After a crash they would be out of date."""
        self.act()
        for name, simulator in self.simulators.items():
            self._parked.add(name, simulator.roster)
        self._parting = under("parked", self._parked) | under(
            "minds", self.minds.save() if self.minds else {}
        )
        return bool(self._parked)

    def publish(self, weights: Array, version: int) -> None:
        self.model.flat.copy_(torch.from_numpy(weights))
        self.queries.version = version

    def admit(self, step: Step) -> Ticket:
        """Takes in a message, or raises and changes nothing. A repeated one gets its first ticket."""
        simulator = self.simulators.get(step.simulator)
        if simulator:
            last = simulator.latest.step
            if step.sequence == last.sequence:
                return simulator.latest
            if step.sequence != last.sequence + 1:
                raise not_now(
                    f"simulator {step.simulator!r} sent message {step.sequence} after {last.sequence}; "
                    f"expected {last.sequence + 1}"
                )
            if simulator.latest.reply is None:
                self.act()
                return self.admit(step)
            if step.evaluate != last.evaluate:
                raise invalid(f"simulator {step.simulator!r} changed evaluate; use another simulator id")
        elif len(self.simulators) >= MAX_SIMULATORS:
            raise too_much(f"a run may have {MAX_SIMULATORS:,} simulators; let those that are done leave")
        now = time.monotonic()
        roster = simulator.roster if simulator else Roster(step.sequence > 1, self._max_agents)
        parked = self._parked.get(step.simulator)
        moves = roster.advance(step.ids, step.kinds, step.rewards[:, 0], self._next_episode, now, parked)
        self._next_episode += moves.begun
        if not step.evaluate and (forgotten := len(moves.picked_up)):
            # Their rewards are for actions that the server no longer knows.
            self._history.steps += forgotten
            self.dropped += forgotten
        if parked is not None:
            self._abandon(np.setdiff1d(self._parked.release(step.simulator, step.ids), moves.episodes))
        minds = self.minds
        mind = minds.advance(step.simulator, step.ids, step.kinds, moves, step.evaluate) if minds else None
        ticket = Ticket(step, moves, len(roster.ids), mind)
        self.simulators[step.simulator] = Simulator(roster, ticket, now)
        if step.evaluate:
            try:
                self._evaluate(ticket, begins=not simulator)
            except Exception:
                self.forget(step.simulator)
                raise
        else:
            self._waiting.append(ticket)
        return ticket

    def act(self) -> None:
        """Answers all admitted messages in one forward pass, and records them."""
        tickets, self._waiting = self._waiting, []
        if not tickets:
            return
        try:
            chosen = self._forward(tickets)
        except Exception:
            logging.getLogger(__name__).exception("A forward pass failed")
            for ticket in tickets:
                # Its rows are not recorded, so the next would seem to follow from the ones before.
                self.forget(ticket.step.simulator)
                self._abandon(ticket.moves.episodes)
                self._abandon(ticket.moves.abandoned)
            return
        start, version = 0, self.queries.version
        for ticket in tickets:
            step, moves = ticket.step, ticket.moves
            span = slice(start, start + len(step.ids))
            start = span.stop
            actions, log_probs = chosen["actions"][span], chosen["log_probs"][span]
            ticket.reply = Actions(actions, log_probs, version)
            sent = moves.episodes, step.kinds, step.observations, step.rewards
            rows = Rows(*sent, actions, log_probs, step.masks, version, ticket.mind and ticket.mind.states)
            if self.minds and "states" in chosen:
                self.minds.remember(moves.episodes, step.kinds, chosen["states"][span])
            if step.overrides:
                self.collector.override(step.overrides)
            self.collector.add(rows, moves, step.simulator, ticket.agents)
            self._history.count(
                moves.transitions, moves.returns, moves.lengths, self._assisted_in(step, moves)
            )

    def forget(self, simulator_id: str) -> None:
        """Cuts the open episodes of a simulator that has gone."""
        self.act()
        self._abandon(self._parked.release(simulator_id))
        if simulator := self.simulators.pop(simulator_id, None):
            self.collector.leave(simulator_id)
            self._abandon(simulator.roster.episodes)

    def expire(self, idle_seconds: float) -> None:
        """Cuts the episodes of agents that have been silent for that long, and forgets such simulators."""
        self.act()
        cutoff = time.monotonic() - idle_seconds
        for name, simulator in list(self.simulators.items()):
            if simulator.seen < cutoff or len(simulator.roster.ids) > 1:
                self._set_aside(name, *simulator.roster.expire(cutoff))
            if simulator.seen < cutoff:
                self.forget(name)
        while self._parked and self._started < cutoff:
            name, agents = self._parked.popitem()
            self._set_aside(name, *agents)

    def take(self) -> Tape | None:
        self.act()
        return self.collector.take()

    def _assisted_in(self, step: Step, moves: Moves) -> Array | bool:
        """For each episode that the message finished, whether an action in it was overridden."""
        if step.overrides:
            rows = step.overrides.rows
            self._assisted.update(moves.episodes[rows[step.kinds[rows] != FIRST]].tolist())
        if not self._assisted:
            return False
        assisted = np.array([episode in self._assisted for episode in moves.finished.tolist()], bool)
        self._assisted.difference_update(moves.episodes[step.kinds > MID].tolist(), moves.abandoned.tolist())
        return assisted

    def _forward(self, tickets: list[Ticket]) -> dict[str, Array]:
        observations = _stacked([ticket.step.observations for ticket in tickets])
        masks = None
        if any(ticket.step.masks is not None for ticket in tickets):
            masks = _stacked([self._masks(ticket.step) for ticket in tickets])
        noise = noise_for(self._actions, len(observations), self.random)
        mind = [_stacked(columns) for columns in zip(*(t.mind for t in tickets if t.mind), strict=True)]
        return self._sample.fetch(observations, masks, noise, *mind, rows=len(observations))

    def _evaluate(self, ticket: Ticket, begins: bool) -> None:
        step, moves, queries = ticket.step, ticket.moves, ticket.step.saved or self.queries
        states = ticket.mind.states if ticket.mind and self.model.memory else None
        answer = queries.policy(Question(step.arm, step.observations, step.masks, states=states))
        if self.minds and states is not None:
            self.minds.remember(moves.episodes, step.kinds, answer["states"])
        ticket.reply = Actions(answer["actions"], np.zeros(len(step.ids), np.float32), queries.version)
        if not (step.saved or step.arm):
            if begins:
                self._history.evaluation.begin(queries.version)
            self._history.evaluation.add(moves.returns, moves.lengths, self._history.steps)

    def _set_aside(self, simulator: str, ids: Array, episodes: Array) -> None:
        if self.minds:
            self.minds.set_aside(simulator, ids, episodes)
        self._abandon(episodes)

    def _abandon(self, episodes: Array) -> None:
        self.collector.abandon(episodes)
        self._assisted.difference_update(episodes.tolist())
        if self.minds and len(episodes):
            self.minds.drop(episodes)

    def _masks(self, step: Step) -> Array:
        return np.ones((len(step.ids), self.model.choices), bool) if step.masks is None else step.masks

    def _sample_actions(
        self,
        observations: Tensor,
        masks: Tensor | None,
        noise: Tensor,
        arms: Tensor | None = None,
        levels: Tensor | None = None,
        states: Tensor | None = None,
    ) -> dict[str, Tensor]:
        features, chosen = self.model.step(observations, states)
        policy = self.model.distribution(features, masks, arms, levels)
        chosen["actions"] = actions = policy.sample(noise)
        chosen["log_probs"] = policy.log_prob(actions)
        return chosen


def _stacked(columns: Sequence[Array]) -> Array:
    return columns[0] if len(columns) == 1 else np.concatenate(columns)
