"""Batches stay within their limit, however many sources a move draws on."""

from dataclasses import dataclass

import pytest

from reshard.checkpoint.tensors import Part, Stored
from reshard.containers.blob import Blob
from reshard.ops.base import Op, Ref
from reshard.pieces import Box, Piece
from reshard.planner import reads

LIMIT, BOX = 1 << 20, Box.whole(4096, 1024)


@dataclass(frozen=True)
class Mean(Op):
    refs: tuple
    dtype = "bf16"
    apply = None

    def needs(self, box):
        return [(ref, box) for ref in self.refs]


@pytest.mark.parametrize("count", [1, 2, 8])
def test_a_move_is_sized_by_all_its_inputs(count):
    blob = Blob("model.safetensors", 0, 2 * BOX.size, "bf16", BOX.shape)
    tensor = Stored("bf16", BOX.shape, [Part(blob, Piece("embed", BOX, 0, BOX.right, 1))])
    stored = {Ref(f"step {step}", "embed"): tensor for step in range(count)}
    sizes = [batch.cost()[0] for batch in reads.schedule([reads.Want(Mean(tuple(stored)), BOX, None)], stored, LIMIT)]
    assert max(sizes) <= LIMIT and sum(sizes) == count * blob.nbytes
