"""The operators against slow transcriptions of their papers."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from bellwire_server.operators import histograms, returns

SEEDS, LENGTHS = st.integers(0, 2**32), st.integers(1, 40)


@given(SEEDS, LENGTHS)
def test_the_doubling_scan_solves_the_recurrence(seed, length):
    a, b = torch.from_numpy(np.random.default_rng(seed).uniform(-1, 1, (2, length, 3)))
    expected = [torch.zeros(3)]
    for t in reversed(range(length)):
        expected.insert(0, a[t] + b[t] * expected[0])
    torch.testing.assert_close(returns.backward_scan(a, b), torch.stack(expected[:-1]))


@given(SEEDS, LENGTHS)
def test_vtrace_is_the_sum_in_the_paper(seed, length):
    errors, discounts, lambdas, ratios = np.random.default_rng(seed).random((4, length)) * [
        [1],
        [1],
        [1],
        [2],
    ]
    rhos = np.minimum(1, ratios)
    expected = [
        sum(np.prod((discounts * lambdas * rhos)[s:t]) * rhos[t] * errors[t] for t in range(s, length))
        for s in range(length)
    ]
    corrections, _ = returns.vtrace(*map(torch.from_numpy, (errors, discounts, lambdas, rhos, rhos)))
    np.testing.assert_allclose(corrections, expected)


def test_the_mean_of_a_targets_histogram_is_the_target():
    targets = torch.linspace(-4.2, 4.2, 1001).sinh()
    probs = histograms.histograms(targets, histograms.positions())
    torch.testing.assert_close(probs @ histograms.atoms(), targets, rtol=1e-4, atol=1e-4)


def test_a_target_beyond_the_histograms_reach_goes_to_its_last_atom():
    probs = histograms.histograms(torch.tensor([-1e30, 1e30]), histograms.positions())
    assert probs[0, 0] == probs[1, -1] == 1
