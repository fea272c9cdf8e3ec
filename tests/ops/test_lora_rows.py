"""Factors that change only some rows of a weight."""

import itertools

import numpy as np

from reshard.ops.base import Copy, Ref
from reshard.ops.lora import Lora
from reshard.pieces import Box


def test_every_run_of_rows_is_merged_alike():
    random = np.random.default_rng(0)
    shapes = {"weight": (9, 4), "a": (2, 4), "b": (3, 2)}
    stored = {name: random.integers(1, 9, shape).astype(np.float32) for name, shape in shapes.items()}
    wanted = stored["weight"].copy()
    wanted[3:6] += 0.5 * stored["b"] @ stored["a"]
    weight, a, b = (Copy(Ref("source", name), "fp32") for name in stored)
    merge = Lora(2, 0.5, range(3, 6))(weight, [lambda _: a, lambda _: b], "fp32")

    for top, bottom in itertools.combinations(range(10), 2):
        box = Box(top, bottom, 0, 4)
        needed = merge.needs(box)
        assert all(part.overlap(Box.whole(*shapes[ref.tensor])) == part for ref, part in needed)
        fetched = {(ref, part): stored[ref.tensor][part.top : part.bottom].view(np.uint32) for ref, part in needed}
        merged = merge.apply(box, lambda ref, part, fetched=fetched: fetched[ref, part])
        assert np.array_equal(merged.view(np.float32), wanted[top:bottom])
