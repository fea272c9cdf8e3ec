"""Weights that are kept between the passes through a step."""

import torch

from reshard.forward.rank.loads import Kept, WeightLoad


def test_a_load_that_takes_a_collective_is_kept_whatever_the_room():
    """Each rank measures its own room. One that fetched such a load again would wait for the others for ever."""
    loads = [WeightLoad(("around",)), WeightLoad(("dense",), is_shared=True), WeightLoad(("expert",))]
    kept = Kept()
    with kept.within(0):
        for load in loads:
            kept.offer(load, {"weight": torch.ones(2)})
        assert [kept.get(load) is not None for load in loads] == [True, True, False]
