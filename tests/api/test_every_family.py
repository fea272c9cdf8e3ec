"""Every command takes every family that a peer saved."""

import re

import peft
import pytest
import torch

import reshard
from tests.support import peers, weights

# As unlike the peers' layouts as each model allows.
USUAL = {"tp": 1, "pp": 2, "first_stage_layers": 1, "ep": 4}
LAYOUTS = {
    "bridge_qwen3_next": {"tp": 4, "pp": 2, "first_stage_layers": 1, "ep": 2, "etp": 2},
    "bridge_qwen3_5_moe_text": {"tp": 2, "pp": 3, "vpp": 2, "ep": 2, "etp": 2},
    "bridge_qwen3_5": {"pp": 2, "first_stage_layers": 1},
    "bridge_gemma3_text": {"tp": 4, "pp": 3, "vpp": 2},
    **{f"bridge_gemma4_{size}": {"tp": 4} for size in ("31b", "e2b", "e4b")},
    "bridge_deepseek_v4": {"pp": 3, "ep": 4},
    "bridge_nemotron_h": {"tp": 4, "pp": 3, "vpp": 2, "ep": 2, "etp": 2},
    "bridge_qwen4_exp": {"tp": 2, "ep": 2, "etp": 2},
    "swift_qwen4_moe": {"tp": 2, "ep": 2, "etp": 1},
}


@pytest.fixture(params=peers.TWINS)
def folder(request, tmp_path):
    return peers.unpack(request.param, tmp_path)


@pytest.mark.sample(
    "bridge_qwen4_exp",
    "bridge_olmoe",
    "swift_llama4",
    "swift_deepseek_v32",
    "bridge_muse_spark",
    "bridge_hy_v3",
    "bridge_gemma4",
    "bridge_ernie4_5_moe",
)
def test_a_peers_save_is_inspected_compared_and_verified(folder):
    saved, twin = folder / "torch_dist", folder / "hf"
    found = reshard.inspect(saved, like=twin)
    parameters = sum(parameter.numel() for parameter in peers.model(twin).parameters())
    assert (found.family, found.parameters) == (weights.config(twin)["model_type"], pytest.approx(parameters, abs=4))
    assert reshard.verify(twin, saved, like=twin).ok
    assert reshard.diff(twin, saved, like=twin).ok
    weights.edit(twin, lambda tensors: tensors[min(tensors)].view(-1)[:1].add_(1))
    assert not reshard.verify(twin, saved, like=twin).ok
    assert not reshard.diff(twin, saved, like=twin).ok


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.sample(
    "bridge_qwen4_exp-megatron",
    "bridge_qwen3_next-megatron-legacy",
    "bridge_olmoe-megatron",
    "bridge_nemotron_h-megatron-legacy",
    "swift_llama4-megatron",
    "swift_kimi_k25-megatron-legacy",
    "swift_deepseek_v32-megatron",
    "bridge_qwen3_5_moe_text-megatron-legacy",
    "bridge_muse_spark-megatron",
    "bridge_minimax_m3_vl-megatron-legacy",
    "bridge_hy_v3-megatron",
    "bridge_glm5_next-megatron-legacy",
    "bridge_gemma4-megatron",
    "bridge_gemma3_text-megatron-legacy",
    "bridge_ernie4_5_moe-megatron",
    "bridge_deepseek_v4-megatron-legacy",
)
def test_another_layout_holds_the_same_model(folder, tmp_path, to):
    layout = LAYOUTS.get(folder.name, USUAL)
    result = peers.convert_accepting(folder / "torch_dist", tmp_path / "other", to, like=folder / "hf", **layout)
    back = peers.convert_accepting(tmp_path / "other", tmp_path / "out", "hf")
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    assert peers.unexpected(result, "language model alone") == []
    assert peers.unexpected(back, "config.json is kept as it is") == []


@pytest.mark.sample(
    "bridge_qwen3_next",
    "bridge_nemotron_h",
    "swift_kimi_k25",
    "bridge_qwen3_5_moe_text",
    "bridge_minimax_m3_vl",
    "bridge_glm5_next",
    "bridge_gemma3_text",
    "bridge_deepseek_v4",
)
def test_mtp_layers_can_be_dropped(folder, tmp_path):
    peers.convert_accepting(folder / "torch_dist", tmp_path / "out", "hf", like=folder / "hf", mtp="drop")
    twin, last = weights.load(folder / "hf"), reshard.inspect(folder / "hf").layers
    kept = {key: twin[key] for key in twin if not re.match(rf"mtp\.|model\.(language_model\.)?layers\.{last}\.", key)}
    peers.assert_same_values(tmp_path / "out", kept)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.sample(
    "bridge_qwen3_5_moe",
    "bridge_minimax_m2",
    "bridge_glm_moe_dsa",
    "bridge_qwen3_5",
    "bridge_mimo_v2_flash",
    "bridge_glm4_moe_lite",
    "bridge_exaone_moe",
    "bridge_beam",
)
def test_a_merged_adapter_computes_what_peft_computes(folder, tmp_path):
    model, ids = peers.model(folder / "hf"), torch.arange(3, 19)
    linears = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    linears = [name for name in linears if ".layers." in name and not re.search("vis|audio|mixer.out_proj", name)]
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, target_modules=linears))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(parameter.numel()))
    model.save_pretrained(tmp_path / "lora")
    options = {"adapter": tmp_path / "lora", "dtype": "fp32", "loader": peers.loader(folder.name)}
    peers.convert_accepting(folder / "hf", tmp_path / "mcore", "megatron", **options)
    peers.convert_accepting(tmp_path / "mcore", tmp_path / "out", "hf")
    with torch.no_grad():
        merged, wanted = (one.eval()(input_ids=ids[None]).logits for one in (peers.model(tmp_path / "out"), model))
    assert (merged - wanted).abs().max() < 1e-3
