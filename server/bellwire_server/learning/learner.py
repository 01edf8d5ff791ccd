"""The side of a run that changes the weights."""

import contextlib
import copy
import itertools
import logging
import math
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from bellwire.errors import invalid, not_now
from bellwire.tensors import Array
from bellwire_server import devices
from bellwire_server.experience.outliers import Filtered, OutlierFilter
from bellwire_server.experience.replay import Replay
from bellwire_server.experience.tape import CUT, PAUSE, STEP, Draw, Lacks, Tape
from bellwire_server.exploration.curiosity import Curiosity
from bellwire_server.learning.progress import Progress, Targets, Updated, UpdateResult
from bellwire_server.learning.stock import stock_for
from bellwire_server.learning.symptoms import Symptoms
from bellwire_server.learning.trainer import Trainer
from bellwire_server.rules.rule import Rule
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.upgrades import upgraded_weights
from bellwire_storage.records import Contents, Saved, under, within

Work = Generator[None, None, Progress]

# The most updates before a version is published, however many are due.
BURST = 64
DIVERGED = (
    "the last update was undone, as its loss or gradient was not finite; "
    "what it drew on is counted as dropped. Look for huge observations, or lower learning_rate"
)


class Learner:
    """Tapes and commands go in, and versions come out.

    Long work is a generator that pauses after each gradient step, so that one host can take many
    learners in turn. Work that fails, or is closed before its end, leaves nothing changed.
    """

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        self._spec, device = spec, spec.device(device)
        self._random = np.random.default_rng([spec.settings.seed, 0])
        self._trainer = Trainer(spec, device, self._random)
        self._model = self._trainer.model
        self._experience = stock_for(spec, self._model.max_rows, device, self._random)
        curious = spec.settings.novelty != "none"
        self._curiosity = Curiosity(spec, device, self._random) if curious else None
        self._filter = OutlierFilter(spec.observations, spec.actions, spec.settings.heads)
        self._progress = Progress()
        self._requests: LRUCache[str, Any] = LRUCache(10_000)
        self._logs: LRUCache[str, None] = LRUCache(10_000)  # The checksums of what updates were given.

    def start(self, saved: Saved | None, version: int) -> Progress:
        """Begins afresh or from a checkpoint, and calls those weights `version`."""
        if saved is None:
            self._model.initialize(self._random)
            self._trainer.publish()
            self._trainer.refresh_target()
            if self._curiosity:
                self._curiosity.networks.initialize(self._random)
        else:
            tensors, metadata = saved.checkpoint
            self._trainer.restore(tensors)
            if self._curiosity:
                self._curiosity.restore(within("novelty", tensors))
            self._filter.counts = tensors.get("magnitudes", self._filter.counts)
            segments = [Tape(**segment) for segment in saved.segments]
            lost = self._experience.restore(tensors, metadata["experience"] | {"gaps": saved.gaps}, segments)
            self._random.bit_generator.state = metadata["random"]
            self._progress = Progress(**{k: v for k, v in metadata["progress"].items() if k != "answer"})
            self._requests.update(metadata["updates"])
            self._progress.symptoms = Symptoms(*self._progress.symptoms)
            self._progress.dropped += lost
        self._progress.version = version
        return self._report(weights=devices.to_array(self._trainer.published))

    def save(self, rows_saved: int) -> Saved:
        """Of the experience, only the rows after the first `rows_saved` are returned, as a segment."""
        tensors, experience = self._experience.save()
        tensors |= self._trainer.save() | under("novelty", self._curiosity.save() if self._curiosity else {})
        tensors["magnitudes"] = self._filter.counts
        metadata = {
            "random": self._random.bit_generator.state,
            "progress": vars(self._progress).copy(),
            "updates": dict(self._requests),
            "experience": experience,
        }
        tape = self._experience.since(rows_saved)
        return Saved(Contents(tensors, metadata), [dict(tape.columns)] if tape else [], self._experience.span)

    def receive(self, tape: Tape | None, stepped: bool, may_learn: bool) -> Work:
        """Keeps new experience, and learns as much as is due. A batch of steps is learned from as one."""
        progress, experience = self._progress, self._experience
        if tape is not None:
            lag = progress.version - float(tape.versions[tape.roles == STEP].mean())
            progress.metrics = progress.metrics | {"policy_lag": lag}
            filtered = self._filter.apply(tape, self._spec.settings.outlier_ratio, stepped=stepped)
            self._note(filtered)
            progress.dropped += filtered.outliers
            tape = filtered.tape
        try:
            if tape is not None and tape.transitions:
                tape = self._rewarded(tape if stepped else self._recalled(tape), keep=True)
                if self._curiosity:
                    progress.metrics |= yield from self._curiosity.learn(tape)
                progress.dropped += experience.add(tape)
            tape = None
            if not (may_learn and experience.due):
                return self._report()
            draws = (
                experience.draw(stepped) for _ in itertools.takewhile(lambda _: experience.due, range(BURST))
            )
            return (yield from self._learn(self._spec.rule, draws, explained=None)).progress
        except Exception as error:
            # Out of memory, say. No caller is there to be told, and the same batch would fail again.
            if not progress.problem:
                logging.getLogger(__name__).exception("An update failed")
            progress.problem = f"the last update failed and was undone: {error}"
            progress.dropped += tape.transitions if tape else self._experience.discard()
            return self._report()

    def update(
        self, request_id: str, spec: RunSpec, tape: Tape | None, steps: int
    ) -> Generator[None, None, Updated]:
        """Learns from `tape`, or else from the experience. The answer is (version, metrics, TD errors)."""
        if request_id in self._requests:
            return Updated(self._report(), UpdateResult(*self._requests[request_id], None))
        rule = spec.rule
        progress = self._progress
        if (
            tape is None
            and self._experience.empty
            and progress.learned
            and self._spec.settings.learning != "manual"
        ):
            # The run has got there first, by itself.
            return Updated(self._report(), UpdateResult(progress.version, {}, None))
        rows = None
        if tape is None:
            draws = self._draws(rule, steps)
        else:
            rows = np.flatnonzero(tape.roles == STEP)
            tape = self._filtered_log(tape, learning=True)
            # The states within an upload are those of the weights that each step begins with.
            draws = map(Draw, map(self._recalled, itertools.repeat(self._rewarded(tape), steps)))
        updated = yield from self._learn(rule, draws, explained=steps - 1, rows=rows)
        if updated.result is not None:
            self._requests[request_id] = updated.result[:2]
        return updated

    def targets(self, spec: RunSpec, tape: Tape, arm: int) -> Targets:
        rows = np.flatnonzero(tape.roles == STEP)
        tape = self._filtered_log(tape, learning=False)
        columns = self._trainer.explain(spec.rule, self._rewarded(self._recalled(tape)), rows, arm)
        return Targets(self._progress.version, columns)

    def close(self) -> None:
        """Frees what the learner holds on its device."""

    def set_weights(self, named: dict[str, Array]) -> Progress:
        known = self._model.named(devices.to_array(self._trainer.published))
        named = upgraded_weights(named, self._model)
        for name, array in named.items():
            if name not in known:
                raise invalid(f"the run has no tensor {name!r:.80}; its tensors are {', '.join(known)}")
            if array.shape != known[name].shape:
                raise invalid(f"tensor {name} has shape {array.shape}, but the run's has {known[name].shape}")
            least = {"std": 1e-12, "count": 0, "epsilon": 0}.get(name.rpartition(".")[2], -3e38)
            if not np.all((array >= least) & (array <= (1 if name == "epsilon" else 3e38))):
                raise invalid(f"tensor {name} holds a number that is not finite, or is out of its range")
        self._trainer.assign(named)
        self._progress.version += 1
        return self._report(weights=devices.to_array(self._trainer.published))

    def load(self, tensors: dict[str, Array]) -> Progress:
        """Takes on all that has been learned in a checkpoint, as a new version. ε stays the run's own."""
        epsilon = np.array([self._model.settings.epsilon_after(self._progress.learned)], np.float32)
        self._trainer.restore(tensors | {"model/epsilon": epsilon})
        self._trainer.anchor()
        if self._curiosity and (novelty := within("novelty", tensors)):
            self._curiosity.restore(novelty, memories=False)
        self._progress.version += 1
        return self._report(weights=devices.to_array(self._trainer.published))

    def change(self, spec: RunSpec) -> Progress:
        """The spec differs only in live settings."""
        self._spec, self._model.settings = spec, spec.model
        if isinstance(self._experience, Replay):
            self._experience.settings = spec.replay
        return self._report()

    def _filtered_log(self, tape: Tape, learning: bool) -> Tape:
        """Further passes over the same log do not count again, or its outliers would come to be usual."""
        checksum = str(zlib.crc32(tape.observations.tobytes(), zlib.crc32(tape.rewards.tobytes())))
        new = checksum not in self._logs
        filtered = self._filter.apply(tape, self._spec.settings.outlier_ratio, new)
        if learning and not filtered.tape.transitions:
            raise invalid(f"all its steps are outliers: it has {filtered.example}; see outlier_ratio")
        if learning and new:
            self._note(filtered)
            self._logs[checksum] = None
        return filtered.tape

    def _note(self, filtered: Filtered) -> None:
        """Counts a new tape's outliers, and looks for symptoms in the rest of it."""
        progress, self._filter.counts = self._progress, filtered.counts
        progress.symptoms = progress.symptoms.after(filtered.tape)
        if filtered.outliers:
            progress.outliers += filtered.outliers
            progress.outlier, progress.outlier_steps = filtered.example, progress.symptoms.steps

    def _recalled(self, upload: Tape) -> Tape:
        """Fills in its states, which it has only where sequences begin."""
        if not self._model.memory:
            return upload
        lengths = np.diff(np.flatnonzero(upload.roles != STEP), prepend=-1)
        first = upload.states[lengths.cumsum() - lengths]
        return upload.with_columns(states=self._model.recall(upload.observations, lengths, first))

    def _rewarded(self, tape: Tape, keep: bool = False) -> Tape:
        return self._curiosity.reward(tape, keep) if self._curiosity else tape

    def _draws(self, rule: Rule, steps: int) -> Iterator[Draw]:
        experience = self._experience
        if experience.empty:
            raise not_now("the run has no experience to learn from; step it or send it some")
        if rule.needs() != self._spec.needs and (objection := rule.objection(experience.lacking())):
            if isinstance(experience, Replay) and Lacks.ENDING in rule.needs():
                objection = (
                    "no whole episodes, as it is a replay; pass them to the update, or use replay=False"
                )
            raise not_now(f"this rule cannot learn from the run's experience, which has {objection}")
        draw = None
        for _ in range(steps):
            # A queue is emptied by the first draw, whose tape then serves for all steps.
            yield (draw := Draw(draw.tape) if draw and experience.empty else experience.draw(everything=True))

    def _learn(
        self, rule: Rule, draws: Iterable[Draw], explained: int | None, rows: Array | None = None
    ) -> Generator[None, None, Updated]:
        """Makes an update of each draw.

        A caller gets the TD errors of draw number `explained`: of those `rows`, or of all its steps.
        """
        before, trainer, learns = self._progress, self._trainer, self._trainer.learns(rule)
        progress, period = replace(before, problem=""), self._spec.settings.target_period
        totals: dict[str, float] = {}
        errors = None
        with self._undoable() as undo_weights:
            for number, draw in enumerate(draws):
                tape = draw.tape
                if number == explained:
                    steps = np.flatnonzero(tape.roles == STEP) if rows is None else rows
                    errors = trainer.explain(rule, tape, steps)["td_errors"]
                measured, surprises = yield from trainer.learn(rule, draw)
                if (
                    isinstance(self._experience, Replay)
                    and draw.importance is not None
                    and surprises is not None
                ):
                    self._experience.prioritize(surprises)
                for name, value in measured.items():
                    totals[name] = totals.get(name, 0) + value
                progress.updates += 1
                progress.learned += draw.new
                if self._model.critic is None:
                    progress.cut_episodes += int(np.count_nonzero(np.isin(tape.roles, (CUT, PAUSE))))
                if learns and period and progress.updates % period == 0:
                    trainer.refresh_target()
                if not math.isfinite(sum(totals.values())):
                    break
            made = progress.updates - before.updates
            if learns:
                if self._model.policy is None:
                    self._model.epsilon.fill_(self._model.settings.epsilon_after(progress.learned))
                trainer.publish(made if explained is None else 0, progress.updates)
            weights = devices.to_array(trainer.published)
            if not (math.isfinite(sum(totals.values())) and np.isfinite(weights).all()):
                # What was drawn stays drawn, or the run would stumble over it for ever.
                undo_weights()
                before.dropped += progress.learned - before.learned
                before.problem = DIVERGED
                return Updated(self._report(), None)
        metrics = {name: total / made for name, total in totals.items()} | trainer.fit()
        self._progress = replace(progress, version=before.version + made, metrics=before.metrics | metrics)
        return Updated(self._report(weights=weights), UpdateResult(self._progress.version, metrics, errors))

    @contextlib.contextmanager
    def _undoable(self) -> Iterator[Callable[[], None]]:
        state = self._trainer.state.values()
        tensors = [tensor.clone() for tensor in state]
        experience, random = copy.copy(self._experience), self._random.bit_generator.state

        def undo_weights() -> None:
            for tensor, saved in zip(state, tensors, strict=True):
                tensor.copy_(saved)

        try:
            yield undo_weights
        except BaseException:
            undo_weights()
            self._experience, self._random.bit_generator.state = experience, random
            raise

    def _report(self, **news: Any) -> Progress:
        experience, automatic = self._experience, self._spec.settings.learning != "manual"
        held: dict[str, Any] = {
            "waiting": experience.waiting,
            "held_bytes": experience.nbytes,
            "due": automatic and experience.due,
        }
        return replace(self._progress, **held | news)
