"""Keeps a run's experience, has its rule update the networks when that is due, and publishes versions."""

import contextlib
import copy
import functools
import itertools
import logging
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from cachetools import FIFOCache

from bellwire.errors import invalid, not_now
from bellwire.tensors import Array
from bellwire_server.devices import Graphs, to_array
from bellwire_server.experience import outliers
from bellwire_server.experience.buffer import Buffer
from bellwire_server.experience.queue import Queue
from bellwire_server.experience.replay import Replay
from bellwire_server.experience.tape import CUT, PAUSE, STEP, Draw, Tape
from bellwire_server.exploration.curiosity import Curiosity
from bellwire_server.exploration.epsilon import epsilon_after
from bellwire_server.learning import symptoms, versions
from bellwire_server.learning.progress import Progress, Targets, Updated, UpdateResult
from bellwire_server.models.networks import Networks
from bellwire_server.rules import RULES
from bellwire_server.rules.rule import Rule
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.table import Settings
from bellwire_storage.records import Contents, Saved, under, within

# The most updates before a version is published, however many are due.
MAX_UPDATES_PER_VERSION = 64
# How many of the latest explicit updates, and of their tapes, are remembered so that a repeat is recognised.
REMEMBERED_REQUESTS = 10_000
DIVERGED = (
    "the last update was undone, as its loss or gradient was not finite; "
    "what it drew on is counted as dropped. Look for huge observations, or lower learning_rate"
)


class Learner:
    """One run's learner. Tapes and calls go in, and versions come out.

    Long work is a generator that pauses after each gradient step, so that one worker can take many
    learners in turn. Work that fails, or is closed before its end, is undone.
    """

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        settings = spec.settings
        device = spec.device(device)
        self._spec = spec
        self._random = np.random.default_rng([settings.seed, 0])
        self._graphs = Graphs(device)
        self._networks = Networks()
        self._build_model = functools.partial(spec.build_model, device)
        self._rules: dict[str, Rule] = {}
        self._model = self._rule_for(settings).model
        self._published = self._model
        if settings.average_period:
            self._published = self._networks.copy("model", self._model, self._build_model)

        self._buffer: Buffer
        if settings.replay:
            self._buffer = Replay(
                settings,
                spec.replay_rows,
                self._model.max_rows,
                spec.row,
                self._graphs,
                self._random,
            )
        else:
            self._buffer = Queue(settings, self._model.max_rows, self._model.waits_for_full_batch)
        self._curiosity = None
        if settings.novelty != "none":
            self._curiosity = Curiosity(spec.observations, spec.actions, settings, device, self._random)
        self._magnitudes = outliers.no_magnitudes(settings.heads)
        self._progress = Progress()
        # The version and the metrics with which each explicit update was answered.
        self._answers: FIFOCache[str, tuple[int, dict[str, float]]] = FIFOCache(REMEMBERED_REQUESTS)
        # The checksums of the tapes that explicit updates were given.
        self._seen_tapes: FIFOCache[int, None] = FIFOCache(REMEMBERED_REQUESTS)

    def start(self, saved: Saved | None, version: int) -> Progress:
        """Begins afresh or from a checkpoint, and calls those weights `version`."""
        if saved is None:
            self._networks.initialize(self._random)
            if self._curiosity:
                self._curiosity.networks.initialize(self._random)
        else:
            self._restore(saved)
        self._progress.version = version
        return self._report(weights=to_array(self._published.flat))

    def close(self) -> None:
        """Gives the learner's memory and CUDA graphs back. It must be called on the learner's thread."""
        del self._rules, self._networks, self._model, self._published, self._buffer, self._curiosity
        self._graphs.close()

    def change(self, spec: RunSpec) -> Progress:
        """Takes on a spec that differs in live settings."""
        self._spec = spec
        self._buffer.settings = spec.settings
        return self._report()

    def receive(self, tape: Tape | None, stepped: bool, may_learn: bool) -> Generator[None, None, Progress]:
        """Stores the tape, if there is one, and then makes the updates that are due if `may_learn`.

        `stepped` says that the experience came from step messages and not from an upload. A queue then gives
        as much as it can to one update, instead of `batch_size` transitions to each of several.
        """
        progress = self._progress
        if tape is not None:
            lag = progress.version - float(tape.versions[tape.roles == STEP].mean())
            progress.metrics = progress.metrics | {"policy_lag": lag}
            filtered = self._filter(tape, new=True, stepped=stepped)
            self._count_outliers(filtered)
            progress.dropped += filtered.outliers
            tape = filtered.tape
        unstored = tape.transitions if tape else 0
        try:
            if tape is not None and unstored:
                tape = self._with_novelty(tape if stepped else self._with_states(tape), keep=True)
                if self._curiosity:
                    progress.metrics |= yield from self._curiosity.learn(tape)
                progress.dropped += self._buffer.add(tape)
                unstored = 0
            if not (may_learn and self._buffer.allows_update):
                return self._report()
            updated = yield from self._learn(self._spec.settings, self._due_draws(stepped))
            return updated.progress
        except Exception as error:
            # The device may be out of memory. No caller is waiting, and the same batch would fail again.
            if not progress.problem:
                logging.getLogger(__name__).exception("An update failed")
            progress.problem = f"the last update failed and was undone: {error}"
            progress.dropped += unstored or self._buffer.discard()
            return self._report()

    def update(
        self, request_id: str, settings: Settings, tape: Tape | None, steps: int
    ) -> Generator[None, None, Updated]:
        """Makes `steps` updates with these settings, from `tape` or else from the run's experience."""
        progress = self._progress
        if request_id in self._answers:
            return Updated(self._report(), UpdateResult(*self._answers[request_id], None))
        if (
            tape is None
            and self._buffer.empty
            and progress.learned
            and self._spec.settings.learning != "manual"
        ):
            # The run has already learned from all its experience by itself.
            return Updated(self._report(), UpdateResult(progress.version, {}, None))
        if tape is None:
            rows = None
            draws = self._requested_draws(settings, steps)
        else:
            rows = np.flatnonzero(tape.roles == STEP)
            tape = self._with_novelty(self._without_outliers(tape, learning=True))
            # Each update works the recurrent states out again, with the weights that it begins with.
            draws = map(Draw, map(self._with_states, itertools.repeat(tape, steps)))
        updated = yield from self._learn(settings, draws, explained=steps - 1, rows=rows)
        if updated.result is not None:
            self._answers[request_id] = updated.result.version, updated.result.metrics
        return updated

    def targets(self, settings: Settings, tape: Tape, arm: int) -> Targets:
        """What an update with these settings would learn from the tape. It changes nothing."""
        rows = np.flatnonzero(tape.roles == STEP)
        tape = self._with_novelty(self._with_states(self._without_outliers(tape, learning=False)))
        return Targets(self._progress.version, self._rule_for(settings).explain(tape, rows, arm))

    def set_weights(self, named: dict[str, Array]) -> Progress:
        """Lays these tensors over the published weights, as a new version, and learns on from that."""
        versions.assign(self._model, self._published_tensors(), named)
        self._networks.reset_copies()
        self._buffer.forgo_spare_updates()
        return self._new_version()

    def load(self, tensors: dict[str, Array]) -> Progress:
        """Takes on a checkpoint's networks and optimisers, as a new version. ε stays the run's own."""
        self._restore_networks(tensors)
        versions.anchor_inputs(self._model)
        for model in (self._model, self._published):
            model.set_epsilon(epsilon_after(self._progress.learned, self._spec.settings))
        if self._curiosity and (novelty := within("novelty", tensors)):
            self._curiosity.networks.restore(novelty)
        self._buffer.forgo_spare_updates()
        return self._new_version()

    def save(self, rows_saved: int) -> Saved:
        """The learner's part of a checkpoint, and a segment of the rows after the first `rows_saved`."""
        tensors, buffer = self._buffer.save()
        tensors |= self._networks.save()
        if self._published is self._model:
            # The published weights are always "model", so that any program can read them.
            tensors = {re.sub("^online/", "model/", name): array for name, array in tensors.items()}
        if self._curiosity:
            tensors |= under("novelty", self._curiosity.save())
        tensors["magnitudes"] = self._magnitudes
        metadata = {
            "random": self._random.bit_generator.state,
            "progress": self._progress.save(),
            "updates": dict(self._answers),
            "experience": buffer,
        }
        tape = self._buffer.since(rows_saved)
        return Saved(Contents(tensors, metadata), [dict(tape.columns)] if tape else [], self._buffer.span)

    def _restore(self, saved: Saved) -> None:
        tensors, metadata = saved.checkpoint.tensors, saved.checkpoint.metadata
        self._restore_networks(tensors)
        if self._curiosity:
            self._curiosity.restore(within("novelty", tensors))
        self._magnitudes = tensors["magnitudes"]
        segments = [Tape(**segment) for segment in saved.segments]
        lost = self._buffer.restore(tensors, metadata["experience"], segments, saved.gaps)
        self._random.bit_generator.state = metadata["random"]
        self._answers.update(metadata["updates"])
        self._progress = Progress.restore(metadata["progress"])
        self._progress.dropped += lost

    def _restore_networks(self, tensors: dict[str, Array]) -> None:
        """Restores the networks. If the checkpoint has no online model, that takes the published weights."""
        if not within("online", tensors):
            tensors = tensors | under("online", within("model", tensors))
        self._networks.restore(tensors)

    def _rule_for(self, settings: Settings) -> Rule:
        """The rule that the settings name, configured with them. All of a run's rules share its networks."""
        if settings.rule not in self._rules:
            rule_class = RULES[settings.rule]
            self._rules[settings.rule] = rule_class(
                settings, self._networks, self._build_model, self._graphs, self._random
            )
        rule = self._rules[settings.rule]
        rule.configure(settings)
        return rule

    def _filter(self, tape: Tape, new: bool, stepped: bool = False) -> outliers.Filtered:
        spec = self._spec
        ratio = spec.settings.outlier_ratio
        return outliers.remove(
            tape, spec.observations, spec.actions, self._magnitudes, ratio=ratio, new=new, stepped=stepped
        )

    def _without_outliers(self, tape: Tape, learning: bool) -> Tape:
        """Returns the tape of an Update or ComputeTargets call, with its outliers taken out.

        With `learning`, a tape that has only outliers is refused, and any other is added to the run's counts.
        A tape is counted only once, or repeating it would make its outliers usual.
        """
        checksum = zlib.crc32(tape.observations.tobytes(), zlib.crc32(tape.rewards.tobytes()))
        new = checksum not in self._seen_tapes
        filtered = self._filter(tape, new)
        if learning and not filtered.tape.transitions:
            raise invalid(f"all its steps are outliers: it has {filtered.example}; see outlier_ratio")
        if learning and new:
            self._count_outliers(filtered)
            self._seen_tapes[checksum] = None
        return filtered.tape

    def _count_outliers(self, filtered: outliers.Filtered) -> None:
        """Counts a new tape's outliers, and looks for symptoms in the rest of it."""
        progress = self._progress
        self._magnitudes = filtered.magnitudes
        progress.symptoms = symptoms.after(progress.symptoms, filtered.tape)
        if filtered.outliers:
            progress.outliers += filtered.outliers
            progress.outlier = filtered.example
            progress.outlier_steps = progress.symptoms.steps

    def _with_states(self, upload: Tape) -> Tape:
        """Fills in an upload's recurrent states, which it has only where its sequences begin."""
        if not self._model.memory:
            return upload
        lengths = np.diff(np.flatnonzero(upload.roles != STEP), prepend=-1)
        first = upload.states[lengths.cumsum() - lengths]
        return upload.with_columns(states=self._model.recall(upload.observations, lengths, first))

    def _with_novelty(self, tape: Tape, keep: bool = False) -> Tape:
        return self._curiosity.add_rewards(tape, keep) if self._curiosity else tape

    def _due_draws(self, everything: bool) -> Iterator[Draw]:
        """Yields the draws that are due. If none is, it yields one, so that new steps never wait for long."""
        for _ in range(MAX_UPDATES_PER_VERSION):
            yield self._buffer.draw(everything)
            if not self._buffer.due:
                return

    def _requested_draws(self, settings: Settings, steps: int) -> Iterator[Draw]:
        buffer = self._buffer
        if buffer.empty:
            raise not_now("the run has no experience to learn from; step it or send it some")
        needs = RULES[settings.rule].needs(settings)
        if needs != self._spec.needs and (objection := buffer.objection(needs)):
            raise not_now(f"this rule cannot learn from the run's experience, which has {objection}")
        draw = None
        for _ in range(steps):
            # The first draw may empty a queue, and its tape then serves for all steps.
            draw = Draw(draw.tape) if draw and buffer.empty else buffer.draw(everything=True)
            yield draw

    def _learn(
        self,
        settings: Settings,
        draws: Iterable[Draw],
        explained: int | None = None,
        rows: Array | None = None,
    ) -> Generator[None, None, Updated]:
        """Makes an update of each draw, and publishes the result as one version. If it diverges, undoes it.

        An explicit update reports the TD errors of draw number `explained`: of those `rows`, or of all steps.
        """
        rule = self._rule_for(settings)
        before = self._progress
        progress = replace(before, problem="")
        totals: defaultdict[str, float] = defaultdict(float)
        td_errors = None
        with self._undoable() as undo_weights:
            for number, draw in enumerate(draws):
                tape = draw.tape
                if number == explained:
                    steps = np.flatnonzero(tape.roles == STEP) if rows is None else rows
                    td_errors = rule.explain(tape, steps)["td_errors"]
                progress.updates += 1
                progress.learned += draw.new
                if self._model.critic is None and (draw.new or not number):
                    progress.cut_episodes += int(np.count_nonzero(np.isin(tape.roles, (CUT, PAUSE))))
                outcome = yield from rule.update(draw, progress.updates)
                progress.count_gradient_steps(outcome.gradient_steps, draw.new)
                if draw.importance is not None and outcome.errors is not None:
                    self._buffer.prioritize(outcome.errors)
                for name, value in outcome.metrics.items():
                    totals[name] += value
                if not math.isfinite(sum(totals.values())):
                    break
            made = progress.updates - before.updates
            if rule.learns:
                self._model.set_epsilon(epsilon_after(progress.learned, self._spec.settings))
                averaged = made if explained is None else 0
                versions.publish(self._model, self._published, averaged, progress.updates)
            weights = to_array(self._published.flat)
            if not (math.isfinite(sum(totals.values())) and np.isfinite(weights).all()):
                # The draws are not put back, or the run would diverge on them again and again.
                undo_weights()
                before.dropped += progress.learned - before.learned
                before.problem = DIVERGED
                return Updated(self._report(), None)
        metrics = {name: total / made for name, total in totals.items()} | rule.explained_variance()
        if explained is None and settings.replay and progress.recent_transitions:
            metrics["replay_ratio"] = progress.recent_gradient_steps / progress.recent_transitions
        self._progress = replace(progress, version=before.version + made, metrics=before.metrics | metrics)
        return Updated(self._report(weights), UpdateResult(self._progress.version, metrics, td_errors))

    @contextlib.contextmanager
    def _undoable(self) -> Iterator[Callable[[], None]]:
        """Undoes the block's updates and draws if it fails. Yields a function that undoes the updates."""
        state = self._networks.state
        saved = [tensor.clone() for tensor in state]
        buffer = copy.copy(self._buffer)
        random = self._random.bit_generator.state

        def undo_weights() -> None:
            for tensor, before in zip(state, saved, strict=True):
                tensor.copy_(before)

        try:
            yield undo_weights
        except BaseException:
            undo_weights()
            self._buffer = buffer
            self._random.bit_generator.state = random
            raise

    def _published_tensors(self) -> dict[str, Array]:
        return self._published.named(to_array(self._published.flat))

    def _new_version(self) -> Progress:
        self._progress.version += 1
        return self._report(weights=to_array(self._published.flat))

    def _report(self, weights: Array | None = None) -> Progress:
        buffer = self._buffer
        automatic = self._spec.settings.learning != "manual"
        return replace(
            self._progress,
            waiting=buffer.waiting,
            held_bytes=buffer.nbytes,
            due=automatic and buffer.due,
            allows_update=automatic and buffer.allows_update,
            weights=weights,
        )
