import numpy as np
import pytest
import torch

from bellwire import Box, Dict, Discrete
from bellwire_server.models.distributions import ClippedNormal
from bellwire_server.models.layout import pack
from bellwire_server.models.moments import Moments
from bellwire_server.models.optimizers import EPSILON, Adam, Part
from bellwire_server.settings.spec import RunSpec


def test_adam_matches_torch():
    generator = torch.Generator().manual_seed(0)
    ours = torch.randn(50, generator=generator)
    theirs = ours.clone().requires_grad_()
    adam, reference = Adam(Part({}, ours)), torch.optim.Adam([theirs], lr=0.01, eps=EPSILON)
    for _ in range(200):
        theirs.grad = torch.randn(50, generator=generator) * torch.logspace(-6, 2, 50)
        adam.apply(3 * theirs.grad, 0.01, divisor=torch.tensor(3.0))
        reference.step()
    torch.testing.assert_close(ours, theirs.detach(), rtol=1e-4, atol=1e-5)


def test_moments_over_batches_are_those_of_all_the_weighted_rows():
    random, moments = np.random.default_rng(0), Moments(3, memory=1e9)
    x = random.normal([1000, 0, -5], [1, 1e-4, 300], (900, 3)).astype(np.float32)
    weights = random.random(900) < 0.7
    for rows in np.split(np.arange(900), [1, 3, 300]):
        moments.observe(torch.from_numpy(x[rows]), torch.from_numpy(weights[rows, None]).float())
    np.testing.assert_allclose(moments.mean, x[weights].mean(0, np.float64), rtol=1e-5)
    np.testing.assert_allclose(moments.std, x[weights].std(0, np.float64), rtol=1e-3)


def test_a_clipped_normal_has_mass_one_and_its_bounds_come_up_as_often_as_it_says():
    policy = ClippedNormal(*(torch.tensor([[value]]) for value in (0.6, 0.8, -1.0, 1.0)))
    inside = torch.linspace(-1, 1, 20_001)[1:-1, None]
    low, high = policy.log_prob(torch.tensor([[-1.0], [1.0]])).exp().ravel().tolist()
    assert policy.log_prob(inside).exp().sum().item() * 1e-4 + low + high == pytest.approx(1, abs=1e-3)
    draws = policy.sample(torch.randn(200_000, 1, generator=torch.Generator().manual_seed(0)))
    assert [(draws == bound).float().mean().item() for bound in (-1, 1)] == pytest.approx(
        [low, high], abs=3e-3
    )


@pytest.mark.parametrize(
    ("draws", "down", "right"), [((0.5, 0.5), 0, 0), ((0, 0.99), 2, -1), ((0.7, 0.1), -1, 1)]
)
def test_a_shift_moves_each_image_and_nothing_else(draws, down, right):
    space = Dict({"eye": Box(0, 255, (20, 10, 3), "uint8"), "speed": Box(shape=(2,))})
    spec = RunSpec.create(space, Discrete(2), {})
    random = np.random.default_rng(0)
    speeds, eyes = (
        random.random((4, 2), np.float32),
        random.integers(256, size=(4, 20, 10, 3), dtype=np.uint8),
    )
    rows = torch.from_numpy(pack(spec.observations, [speeds, eyes.reshape(4, -1)]))
    shifted = spec.build_model(torch.device("cpu")).encoder.shift_images(rows, torch.tensor(draws), 0.1)
    padded = np.pad(eyes, [(0, 0), (2, 2), (1, 1), (0, 0)], "edge")
    moved = padded[:, 2 - down : 22 - down, 1 - right : 11 - right]
    np.testing.assert_array_equal(shifted, pack(spec.observations, [speeds, moved.reshape(4, -1)]))
