import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reshard.digest import MODULUS, digest, text
from reshard.pieces import Box

BITS = np.random.default_rng(0).integers(0, 2**16, (13, 11), np.uint16)


def whole(bits):
    return digest(bits, Box.whole(*bits.shape))


def test_version_1_is_what_its_definition_says():
    """reshard.json stores these, so the definition is frozen here in plain integers."""

    def weight(seed, index):
        x = (seed + (index + 1) * 0x9E3779B97F4A7C15) % MODULUS
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % MODULUS
        x = (x ^ x >> 27) * 0x94D049BB133111EB % MODULUS
        return x ^ x >> 31 | 1

    total = 0
    for r, row in enumerate(BITS):
        for w in range(6):
            word = int.from_bytes(row.tobytes()[4 * w : 4 * w + 4], "little")
            total += word * weight(0x7265736861726421, r) * weight(0x776F726473212121, w)
    assert text(whole(BITS)) == f"{total % MODULUS:016x}"


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 12), st.integers(1, 10), st.sampled_from([np.uint8, np.uint16, np.uint32, np.uint64]))
def test_any_tiling_adds_up_to_the_whole(row, column, dtype):
    bits = np.asfortranarray(BITS.astype(dtype)) if row % 2 else BITS.astype(dtype)
    boxes = [Box(0, row, 0, column), Box(0, row, column, 11), Box(row, 13, 0, 11)]
    parts = sum(digest(bits[box.within(Box.whole(13, 11))], box) for box in boxes)
    assert parts % MODULUS == whole(np.ascontiguousarray(bits))


@pytest.mark.parametrize(
    "fault",
    [
        lambda bits: bits[[1, 0, *range(2, 11)]],
        lambda bits: bits[:, [1, 0, *range(2, 11)]],
        lambda bits: bits[:, [2, 1, 0, *range(3, 11)]],
        lambda bits: bits.T,
        lambda bits: bits ^ np.uint16(0x8000),
        lambda bits: bits ^ np.eye(11, k=10, dtype=np.uint16),
    ],
)
def test_it_sees_what_a_sum_cannot(fault):
    assert whole(fault(BITS[:11])) != whole(BITS[:11])
