"""The distance, the merge and the fingerprint, against their definitions in Python's own numbers."""

import math

import numpy as np
import pytest

from reshard import kernels
from reshard.kernels import twin
from tests.kernels import cases

pytestmark = pytest.mark.parametrize("loops", [kernels.loops, twin], ids=["chosen", "twin"])
HUGE, TINY, INF, NAN = 2.0**127, 2.0**-149, math.inf, math.nan


@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [
        (HUGE, -HUGE, (2 * HUGE, 4 * HUGE**2, HUGE**2, 1)),
        (TINY, 0, (TINY, TINY**2, TINY**2, 1)),
        (1, 2.0**-40, (1 - 2.0**-40, (1 - 2.0**-40) ** 2, 1, 1)),
        (0.0, -0.0, (0, 0, 0, 0)),
        (NAN, -NAN, (0, 0, 0, 0)),
        (INF, INF, (0, 0, 0, 0)),
        (INF, -INF, (INF, INF, 0, 1)),
        (NAN, INF, (INF, INF, 0, 1)),
        (NAN, 3, (INF, INF, 0, 1)),
        (3, NAN, (INF, INF, 9, 1)),
    ],
)
def test_the_distance_of_one_value_at_any_place(loops, a, b, wanted):
    for place in range(35):
        pair = np.zeros((2, 1, 35), np.float32)
        pair[:, 0, place] = a, b
        assert loops.distance(pair[0].view(np.uint32), "fp32", pair[1].view(np.uint32), "fp32") == wanted


@pytest.mark.parametrize("kind", ["usual", "cancelling", "short"])
def test_a_merge_sums_its_terms_in_order_however_it_is_cut(loops, kind):
    random = np.random.default_rng(0)
    b, a = cases.factor(random, (7, 400), kind), cases.factor(random, (400, 37), kind)
    weights = random.normal(0, 1, (7, 37)).astype(np.float32)
    sums = np.zeros(weights.shape)
    for term in range(400):
        sums += np.outer(b[:, term].astype(float), a[term])
    wanted = weights + (sums * 0.3).astype(np.float32)
    for rows, columns in (np.s_[:, :], np.s_[2:3, :], np.s_[1:, 5:6], np.s_[3:, 20:]):
        out = np.empty_like(weights[rows, columns])
        loops.merge(weights[rows, columns], "fp32", b[rows], a[:, columns], 0.3, out.view(np.uint32), "fp32")
        assert np.array_equal(out, wanted[rows, columns])


def test_a_fingerprint_weighs_each_element_by_its_place(loops):
    halves = np.random.default_rng(0).integers(0, 1 << 16, (3, 2100), np.uint16)
    terms = (int(value) * 3**row * pow(5, column, 1 << 64) for (row, column), value in np.ndenumerate(halves))
    assert loops.fingerprint(halves, 3, 5) == sum(terms) % (1 << 64)
