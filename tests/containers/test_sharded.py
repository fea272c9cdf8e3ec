import itertools
import math
import random

import numpy as np
import pytest

from reshard.checkpoint.shards import locate
from reshard.containers.blob import Blob
from reshard.containers.sharded import Sharded
from reshard.families.family import Fused
from reshard.formats.hf.entry import Entry
from reshard.pieces import Box, tiles


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_any_chunking_gives_the_elements_that_numpy_sliced(transposed, interleaved):
    draw = random.Random(0)
    for _ in range(150):
        size = draw.randint(1, 5), draw.randint(1, 5)
        entry = Entry("", [("gate", "up")] * 3, size, Fused("", ("gate", "up"), transposed, interleaved))
        whole = np.arange(math.prod(entry.stored_shape)).reshape(entry.stored_shape)
        edges = [sorted({0, n, draw.randint(0, n), draw.randint(0, n) * draw.randint(0, 1)}) for n in whole.shape]
        boxes = list(itertools.product(*map(itertools.pairwise, edges)))
        held = {str(box): whole[tuple(slice(*ends) for ends in box)].copy() for box in boxes}
        chunks = [(tuple(a for a, _ in box), Blob(str(box), 0, 0, "int64", held[str(box)].shape)) for box in boxes]
        array = Sharded.of_chunks("int64", whole.shape, chunks)
        for piece in (piece for expert in range(3) for piece in entry.pieces(expert, expert * entry.member_size)):
            parts = list(locate(array, piece))
            assert tiles([part.box for _, part in parts], Box.whole(*size))
            for blob, part in parts:
                assert (part.view(held[blob.path].ravel()) == piece.part(part.box).view(whole.ravel())).all()
