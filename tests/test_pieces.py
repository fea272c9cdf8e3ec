import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from reshard.pieces import Box, Piece, Strip, fills, place, tiles

small = st.integers(1, 6)
seeded = settings(derandomize=True, deadline=None, max_examples=300)


@st.composite
def pieces(draw):
    rows, columns, apart = draw(small), draw(small), draw(st.integers(1, 3))
    steps = (apart, rows * apart) if draw(st.booleans()) and columns > 1 else (columns * apart, 1)
    return Piece("t", Box(2, 2 + rows, 1, 1 + columns), draw(st.integers(0, 5)), *steps)


@seeded
@given(pieces(), st.integers(0, 120), st.integers(0, 120))
def test_between_takes_exactly_the_elements_in_the_range(piece, start, length):
    flat, taken = np.arange(200), np.zeros(piece.box.shape, int)
    for part in piece.between(start, start + length):
        assert np.array_equal(part.view(flat), piece.view(flat)[part.box.within(piece.box)])
        taken[part.box.within(piece.box)] += 1
    assert np.array_equal(taken, (piece.view(flat) >= start) & (piece.view(flat) < start + length))


@seeded
@given(st.integers(0, 11), st.integers(1, 12))
def test_place_finds_interleaved_rows_in_any_window(top, height):
    window = Box(top, min(top + height, 12), 0, 1)
    tensors = {"a": np.arange(6), "b": 100 + np.arange(6)}
    stored = np.full(window.size, -1)
    for piece in place([Strip("a", 0, 6, 0, 2), Strip("b", 0, 6, 1, 2)], window):
        piece.view(stored)[:, 0] = tensors[piece.tensor][piece.box.top : piece.box.bottom]
    assert np.array_equal(stored, np.stack(list(tensors.values()), 1).reshape(-1)[window.top : window.bottom])


def test_a_hole_is_not_made_up_for_by_an_overlap():
    whole = Box(0, 4, 0, 4)
    assert tiles([Box(0, 2, 0, 4), Box(2, 4, 0, 1), Box(2, 4, 1, 4)], whole)
    assert not tiles([Box(0, 2, 0, 4), Box(1, 3, 0, 4)], whole)
    assert not tiles([Box(0, 2, 0, 4)], whole)
    even = Piece("a", Box(0, 2, 0, 4), 0, 8, 1)
    assert fills([even, even._replace(offset=4)], 16)
    assert not fills([even, even._replace(offset=3)], 16)
    assert not fills([even, even], 16)
