"""Drives a run's Actor and Learner with no server. The GPU tests and benchmark reach them only from here."""

import itertools
from unittest import mock

import numpy as np
import torch

from bellwire_server.acting.actor import Actor
from bellwire_server.acting.snapshot import Query
from bellwire_server.acting.statistics import Statistics
from bellwire_server.acting.step import Step
from bellwire_server.devices.graphs import Graphed
from bellwire_server.devices.streams import padded_rows
from bellwire_server.learning.learner import Learner
from bellwire_server.models.layout import pack
from bellwire_server.settings.spec import RunSpec


class LocalRun:
    """An Actor and a Learner on the calling thread, which must have called `devices.enter`."""

    def __init__(self, observation_space, action_space, settings, device):
        self.spec = RunSpec.create(observation_space, action_space, settings)
        self._learner = Learner(self.spec, device)
        self._actor = Actor(self.spec, device, Statistics())
        self._numbers = itertools.count(1)
        self._request_ids = map(str, itertools.count())
        self.choices = self._actor.model.choices
        self._publish(self._learner.start(None, 0))

    def random_observations(self, rows, random):
        """Returns that many observations, packed as the actor takes them."""
        columns = []
        for part in self.spec.observations.parts:
            numbers = abs(random.normal(3, 2, (rows, part.space.size)))
            if part.indexed:
                numbers = numbers % (part.high.ravel() + 1) // 1
            columns.append(numbers.astype(part.dtype))
        return pack(self.spec.observations, columns)

    def step(self, ids, kinds, observations, rewards, masks=None):
        """Steps these agents, and returns their actions. `rewards` has a column for each head."""
        step = Step(
            simulator="simulator",
            sequence=next(self._numbers),
            ids=ids,
            kinds=kinds,
            observations=observations,
            rewards=rewards,
            masks=masks,
        )
        ticket = self._actor.admit(step)
        self._actor.act()
        return ticket.reply.actions

    def sampler(self, observations, random):
        """Returns a function that does only the forward pass of a step, from arrays to arrays."""
        noise = random.random((len(observations), self.choices), np.float32)
        return lambda: self._actor.snapshot.draw(observations, None, noise)

    def learn_if_due(self):
        """Passes a full batch of steps to the learner, and publishes what it learns from them."""
        tape = self._actor.take() if self._actor.collector.due else None
        if tape:
            self._publish(_finish(self._learner.receive(tape, True, True)))

    def store_steps(self):
        """Passes all steps so far to the learner, which keeps them and does not learn yet."""
        _finish(self._learner.receive(self._actor.take(), True, False))

    def update(self, steps):
        """Makes that many updates from the stored experience, without publishing them."""
        _finish(self._learner.update(next(self._request_ids), self.spec.settings, None, steps))

    def change(self, **settings):
        self.spec = self.spec.changed(settings)
        self._learner.change(self.spec)

    def answers(self, observations, masks):
        """Returns the published version's policy and values for these observations."""
        states = self.spec.row.blank(len(observations)).states
        query = Query(observations, masks, states=states)
        return self._actor.snapshot.policy(query) | self._actor.snapshot.values(query)

    def weights(self):
        return self._actor.snapshot.weights()

    def close(self):
        self._learner.close()
        self._actor.close()

    def _publish(self, progress):
        if progress.weights is not None:
            self._actor.publish(progress.weights, progress.version)
            self.version = progress.version


def without_graphs():
    """Returns a context in which a GPU calls each wrapped function eagerly, with no padding."""

    def call_eagerly(self, arguments, columns, to_host):
        results = _call(self, arguments, columns, lambda array: torch.from_numpy(array).cuda())
        return {name: result.cpu() if to_host else result for name, result in results.items()}

    return mock.patch.object(Graphed, "_replay", call_eagerly)


def with_padding():
    """Returns a context in which a CPU pads each wrapped function's arrays as a GPU would."""

    def pad(array):
        widths = [(0, padded_rows(len(array)) - len(array))] + [(0, 0)] * (array.ndim - 1)
        return torch.from_numpy(np.pad(array, widths))

    def call(self, *arguments, **columns):
        return _call(self, arguments, columns, pad)

    def fetch(self, *arguments, rows=None, **columns):
        return {name: result.numpy()[:rows] for name, result in self(*arguments, **columns).items()}

    return mock.patch.multiple(Graphed, __call__=call, fetch=fetch)


def _call(graphed, arguments, columns, to_tensor):
    def convert(value):
        return to_tensor(value) if isinstance(value, np.ndarray) else value

    named = {name: convert(column) for name, column in columns.items()}
    return graphed._function(*map(convert, arguments), **named)


def _finish(work):
    """Runs a learner's generator to its end, and returns its result."""
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value
