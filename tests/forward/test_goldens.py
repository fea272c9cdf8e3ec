"""Checkpoints that real Megatron and other converters wrote, on either side and at any size of group."""

import json

import pytest
import torch

from tests.forward.helpers import Limited, convert, edit, edit_rank, located, open_side
from tests.support import golden, tiny, weights

pytestmark = pytest.mark.slow
OTHER_KINDS = ("internvit", "nanotron", "seq_cls", "lora")
LANGUAGE_MODELS = [name for name in golden.NAMES if not any(kind in name for kind in OTHER_KINDS)]
WITH_MTP = ("peer_swift_deepseek_v3_mtp_ep2", "te_deepseek_v3_tp2pp2ep2")


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@pytest.mark.sample(
    "deepseek_v3_pp2ep2_te_names",
    "mixtral_tp2ep2",
    "peer_bridge_qwen3_moe",
    "qwen2_tied_tp2pp2",
    "te_deepseek_v3_tp2pp2ep2",
    "v021_deepseek_v3_pp2ep2",
    "v021_llama_tp2pp2vpp2",
)
def test_each_matches_its_twin(name, run, tmp_path):
    root = golden.unpack(name, tmp_path)
    result = run(
        root / "hf", open_side(root / ("legacy" if (root / "legacy").exists() else "torch_dist"), like=root / "hf")
    )
    assert located(result) is None
    assert result["whole_model"]["all"]["max_error"] < 1e-4
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert any(row["module"] == "mtp_norm" for row in result["modules"]) == (name in WITH_MTP)


def test_a_reference_in_pytorch_model_bin(run, tmp_path):
    root = golden.unpack("llama_tp2pp2", tmp_path)
    tensors = {name: value.clone() for name, value in weights.load(root / "hf").items()}
    (root / "hf/model.safetensors").unlink()
    torch.save(tensors, root / "hf/pytorch_model.bin")
    assert located(run(root / "hf", open_side(root / "torch_dist", like=root / "hf"))) is None


def test_megatron_against_megatron_at_another_layout(run, tmp_path):
    root = golden.unpack("mixtral_tp2ep2", tmp_path)
    other = convert(root / "torch_dist", tmp_path / "other", pp=2)
    result = run(root / "legacy", other, "bf16")
    assert located(result) is None
    assert (result["reference"]["layout"], result["target"]["layout"], result["world_size"]) == ("TP2 x EP2", "PP2", 4)
    edit_rank(
        root / "legacy", "01_001", lambda m: m["decoder.layers.1.mlp.experts.local_experts.1.linear_fc2.weight"].neg_()
    )
    assert located(run(root / "legacy", other)) == (1, "expert", 3)


@pytest.mark.parametrize("machines", [1, 2])
def test_hugging_face_against_itself(machines, run, group, tmp_path, monkeypatch):
    monkeypatch.setattr("reshard.forward.driver.sizing.WORTH_BYTES", 1)
    on = Limited(group, machines=machines, idle=machines)
    source = tiny.save(tmp_path / "one-by-one", "qwen2_moe")
    fused = tiny.save(tmp_path / "fused", "qwen2_moe", save_options={"save_original_format": False})
    result = run(source, fused, on=on)
    assert (located(result), result["world_size"], result["reference"]["ranks"]) == (None, 0, machines)
    assert result["experts"]["exercised"] == 8
    edit(fused, lambda tensors: tensors["model.layers.1.mlp.shared_expert_gate.weight"].mul_(1.1))
    assert located(run(source, fused, on=on)) == (1, "shared_expert", None)


@pytest.mark.parametrize(
    ("name", "form", "ranks"),
    [
        ("v021_qwen3_moe_tp2pp2ep2etp1", "torch_dist", 2),
        ("te_deepseek_v3_tp2pp2ep2", "legacy", 2),
        ("te_deepseek_v3_tp2pp2ep2", "legacy", 1),
        ("te_qwen3_moe_grouped_tp2ep2", "legacy", 1),
        ("v021_llama_tp2pp2vpp2", "legacy", 1),
        ("qwen2_tied_tp2pp2", "legacy", 1),
    ],
)
def test_small_hardware_runs_a_smaller_layout_and_says_so(name, form, ranks, run, group, tmp_path):
    root = golden.unpack(name, tmp_path)
    result = run(root / "hf", open_side(root / form, like=root / "hf"), on=Limited(group, cpus=ranks / 8))
    assert (located(result), result["world_size"]) == (None, ranks)
    assert f"as {result['target']['asked']} is too large" in result["summary"][1]


@pytest.mark.parametrize(
    "placement",
    [
        {"pp": 2, "pipeline_layout": "Et|t|tt|L"},
        {"pp": 2, "first_stage_layers": 1},
        {"pp": 3, "count_embedding": True, "count_loss": True},
    ],
)
def test_uneven_pipelines(placement, run, group, tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen2", num_hidden_layers=4)
    target = convert(source, tmp_path / "out", "megatron-legacy", **placement)
    results = run(source, target), run(source, target, on=Limited(group, cpus=1 / 8))
    assert [(located(result), result["world_size"]) for result in results] == [(None, placement["pp"]), (None, 1)]


def test_mtp_layers_on_a_stage_of_their_own(run, tmp_path):
    source = golden.unpack(WITH_MTP[0], tmp_path) / "hf"
    target = convert(source, tmp_path / "out", "megatron-legacy", pp=3, pipeline_layout="Ett|m|L")
    assert located(run(source, target)) is None


def test_a_mistral_with_a_window_in_some_layers_only(run, tmp_path):
    source = tiny.save(tmp_path / "hf", "mistral")
    weights.edit_config(source, layer_types=["sliding_attention", "full_attention"])
    assert located(run(source, convert(source, tmp_path / "out"))) is None


def test_a_repeated_mtp_layer_runs_once(run, newest, tmp_path):
    saved = golden.unpack("field/mtp_repeated_layer", tmp_path) / "ckpt"
    target = convert(saved, tmp_path / "out")
    assert open_side(target).megatron_args["mtp_num_layers"] == 2
    result = run(saved, target, on=newest)
    assert (located(result), [row["module"] for row in result["modules"]].count("mtp_norm")) == (None, 1)
