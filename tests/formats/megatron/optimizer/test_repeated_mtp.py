"""Megatron-LM resumes a run that applies one MTP layer at several depths, from our output and our flags."""

import pytest

import reshard
from tests.oracle import reference

pytestmark = pytest.mark.slow


def test_it_resumes_at_another_layout_with_the_same_losses(local, tmp_path):
    source = reference.make(tmp_path / "hf", "glm4_moe", mtp=1, vocab_size=384).path  # with no rows of padding
    reshard.convert(source, tmp_path / "seed", "megatron")
    flags = [*reshard.args(tmp_path / "seed").flags, "--finetune", "--mtp-use-repeated-layer", "--mtp-num-layers", "3"]
    local.run(1, flags, ("train", 1), ("save", "default", tmp_path / "run"))
    layout = {"pp": 2, "pipeline_layout": "Et|tmL"}
    reshard.convert(tmp_path / "run", tmp_path / "out", "megatron", like=source, optimizer="drop", **layout)
    ours = reshard.args(tmp_path / "out").flags

    # The second loss follows from the first step's gradients, and so from every depth.
    stages = ["--pipeline-model-parallel-size", "2", "--pipeline-model-parallel-layout", "Et|tmmmL"]
    wanted = local.run(2, [*flags, *stages, "--load", tmp_path / "run"], ("train", 2))["losses"]
    assert local.run(2, [*ours, "--finetune"], ("train", 2))["losses"] == wanted
