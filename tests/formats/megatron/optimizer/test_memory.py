"""The bytes that a plan gives for each rank are those that Megatron-LM allocates."""

import statistics

import pytest

import reshard
from tests.formats.megatron.optimizer import saved
from tests.support import tiny

pytestmark = pytest.mark.slow

JOBS = {  # family, changes to its config, layout, type
    "experts apart": ("glm4_moe", {"num_nextn_predict_layers": 0}, {"ep": 2}, "bf16"),
    "experts twice": ("qwen3_moe", {}, {"tp": 2, "etp": 1}, "bf16"),
    "tied in stages": ("llama", {"tie_word_embeddings": True}, {"pp": 2}, "fp32"),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.sample("experts apart")
def test_a_ranks_weights_and_state_after_one_step(job, local, tmp_path):
    family, changes, layout, dtype = JOBS[job]
    source = tiny.save(tmp_path / "hf", family, **changes)
    stages = reshard.plan(source / "config.json", "megatron", dtype=dtype, **layout).ranks
    saved.convert(source, tmp_path / "seed", dtype=dtype, **layout)
    flags = [*reshard.args(tmp_path / "seed").flags, "--finetune", "--use-distributed-optimizer"]
    step = ("invent",) if "tp" in layout else ("train", 1)  # experts under TP train only with sequence parallelism
    measured = local.run(2, flags, step, ("measure",))["memory"]
    for stage in stages:
        ranks = [rank for rank in measured if rank["pp"] == stage["pp"]]
        assert [rank["weights"] for rank in ranks] == [stage["weight_bytes_per_rank"]] * stage["ranks"]
        # Megatron pads its buffers before it divides them, so the shares of a tiny model are a little unequal.
        assert statistics.mean(rank["adam"] for rank in ranks) == stage["adam_bytes_per_rank"]
        assert max(rank["adam"] for rank in ranks) < 1.02 * stage["adam_bytes_per_rank"]
