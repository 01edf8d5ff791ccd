"""A checkpoint names each of its tensors, so it does not depend on the order of a model's modules."""

import numpy as np
import pytest
import torch

from bellwire import Box, Discrete
from bellwire_server.experience.tape import STEP
from bellwire_server.learning.learner import Learner
from bellwire_server.models.flat import Flat
from bellwire_server.settings.spec import RunSpec
from helpers import refused

CPU = torch.device("cpu")


def reverse_all_modules(monkeypatch):
    """From now on, every network has its modules and their parameters in the opposite order."""
    flatten = Flat.flatten

    def reversed_flatten(self, device):
        for module in list(self.modules()):
            if not isinstance(module, torch.nn.ModuleList):
                module._modules = dict(reversed(module._modules.items()))
                module._parameters = dict(reversed(module._parameters.items()))
        flatten(self, device)

    monkeypatch.setattr(Flat, "flatten", reversed_flatten)


def updated(learner, spec, seed):
    """Makes three updates from a random log, and returns the checkpoint."""
    tape, random = spec.row.blank(40), np.random.default_rng(seed)
    tape.roles[:-1] = STEP
    tape.observations[:], tape.rewards[:-1] = random.normal(size=(40, 2)), random.normal(size=(39, 1))
    list(learner.update(str(seed), spec.settings, tape, 3))
    return learner.save(0)


@pytest.mark.parametrize(
    ("actions", "settings"),
    [(Discrete(2), {"preset": "agent57"}), (Box(-1, 1, (1,)), {"rule": "off_policy"})],
)
def test_a_model_whose_modules_are_reordered_learns_on_from_a_checkpoint_alike(
    monkeypatch, actions, settings
):
    spec = RunSpec.create(Box(shape=(2,)), actions, {"seed": 0, "hidden_size": 8} | settings)
    first = Learner(spec, CPU)
    first.start(None, 0)
    saved = updated(first, spec, 1)
    reverse_all_modules(monkeypatch)
    second = Learner(spec, CPU)
    second.start(saved, 3)
    expected, found = (updated(each, spec, 2).checkpoint.tensors for each in (first, second))
    assert list(found) != list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 1e-4, 1e-6, err_msg=name)


def test_a_checkpoint_that_lacks_a_tensor_is_refused_by_name_and_changes_nothing():
    spec = RunSpec.create(Box(shape=(2,)), Discrete(2), {"rule": "actor_critic", "seed": 0})
    learner = Learner(spec, CPU)
    learner.start(None, 0)
    old = learner.save(0).checkpoint.tensors
    before = updated(learner, spec, 1).checkpoint.tensors
    del old[name := "optimizer/online/critic.approximator.layers.1.bias/square"]
    with refused("DATA_LOSS", f"{name} is missing"):
        learner.load(old)
    np.testing.assert_equal(learner.save(0).checkpoint.tensors, before)
