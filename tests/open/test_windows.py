"""Every window of every way in which an export lays an array out, against numpy's slice of the whole."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from reshard.checkpoint.target import OutArray
from reshard.formats.hf.keys import Entry
from reshard.planner.windows import KeyedArray, cut_out, shape_of, whole_window


def made(window, pieces):
    """Each element says which tensor it is from, and from which row and column."""
    flat = np.full(math.prod(shape_of(window)), -1)
    for piece in pieces:
        top, bottom, left, right = piece.box
        piece.view(flat)[...] = int(piece.tensor) * 10_000 + np.arange(top, bottom)[:, None] * 100 + range(left, right)
    return flat.reshape(shape_of(window))


def assert_every_window(entry):
    members = [OutArray("int8", entry.member_size, entry.pieces(number)) for number in range(len(entry.members))]
    array = KeyedArray("int8", entry.stored_shape, members)
    whole = made(whole_window(array.shape), entry.all_pieces())
    ranges = [[range(*ends) for ends in itertools.combinations(range(size + 1), 2)] for size in array.shape]
    for wanted in itertools.product(*ranges):
        window, pieces = cut_out(array, wanted)
        assert all(set(inner) <= set(outer) for inner, outer in zip(wanted, window, strict=True))
        assert np.array_equal(made(window, pieces), whole[np.ix_(*window)]), (entry, wanted)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_one_tensor(axes):
    for shape in itertools.product((1, 3), repeat=axes):
        assert_every_window(Entry("key", [("1",)], shape))


def test_heads_with_their_even_rows_first():
    assert_every_window(Entry("key", [("1",)], (8, 3), halved_heads=2))


@pytest.mark.parametrize("shape", [(1,), (3,), (1, 1), (1, 3), (3, 1), (2, 3)], ids=str)
def test_stacked_experts(shape):
    for parts, transposed, interleaved in itertools.product((1, 2), (False, True), (False, True)):
        fused = SimpleNamespace(parts=range(parts), transposed=transposed, interleaved=interleaved)
        assert_every_window(Entry("key", [("1", "2")[:parts], ("3", "4")[:parts]], shape, fused=fused))
