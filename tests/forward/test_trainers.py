"""A trainer's shards as the reference, and post-training's other outputs."""

import pytest

from tests.formats.trainers import saves
from tests.forward.helpers import convert, edit, edit_rank, located, open_side
from tests.support import peers
from tests.support.trainers import save_verl

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["verl_fsdp2_qwen3_moe", "zero3_llama_frozen_tied", "dcp_accelerate_qwen3_moe"])
def test_transformers_runs_a_trainers_shards(run, name, tmp_path):
    save = saves.unpack(name, tmp_path)
    source = open_side(save.source, **save.options)
    result = run(source, convert(save.source, tmp_path / "out", **save.options))
    assert located(result) is None and result["whole_model"]
    edit(save.twin, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"].mul_(1.1))
    assert located(run(source, save.twin))[0] == 1


def test_nemos_keys(run, tmp_path):
    case = saves.field("nemo2_prefix", tmp_path)
    out = convert(case / "weights", tmp_path / "out", "hf", like=case / "like")
    assert located(run(open_side(case / "weights", like=case / "like"), out)) is None


def test_a_value_heads_bias_is_checked(run, tmp_path):
    case = saves.field("critic_value_head", tmp_path)
    out = convert(case / "ckpt", tmp_path / "out", "hf", like=case / "like")
    assert located(run(open_side(case / "ckpt", like=case / "like"), out)) is None
    ranks = convert(out, tmp_path / "ranks", "megatron-legacy", tp=2, accept=["num_labels"])
    assert located(run(out, ranks)) is None
    edit_rank(ranks, "01", lambda model: model["output_layer.bias"].add_(0.1))
    assert located(run(out, ranks)) == (None, "score", None)


@pytest.mark.parametrize("name", ["lora_fused_experts", "lora_resized_vocab"])
def test_the_check_merges_the_newer_adapters_itself(run, name, tmp_path):
    case = saves.field(name, tmp_path)
    source = open_side(case / "base", adapter=case / "adapter")
    assert located(run(source, convert(case / "base", tmp_path / "out", adapter=case / "adapter"))) is None
    assert located(run(source, case / "base")) is not None


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
def test_a_family_that_transformers_renames_runs_under_its_names_in_memory(run, family, tmp_path):
    model = peers.model(peers.unpack(f"bridge_{family}", tmp_path) / "hf")
    source = save_verl(tmp_path / "actor", model.state_dict(), model.config, (2,))
    assert located(run(open_side(source), convert(source, tmp_path / "out", "hf"))) is None
