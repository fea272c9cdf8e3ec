"""Every planted fault, in every family, is caught and located; and no clean conversion raises an alarm."""

import json

import pytest
import torch

from tests.forward import faults
from tests.forward.helpers import LLAMA3, YARN, convert, located, two_ranks
from tests.support import tiny

pytestmark = pytest.mark.slow
FORMATS = ("megatron", "megatron-legacy")
VARIANTS = {
    **{family: (family, {}) for family in tiny.FAMILIES},
    "llama3_scaling": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 131072}),
    "llama_linear_scaling": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "one_kv_head": ("llama", {"num_key_value_heads": 1}),
    "qwen3_yarn": ("qwen3", {"rope_parameters": YARN}),
    "deepseek_v2_lite": (
        "deepseek_v2",
        {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek_v3_yarn": ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "deepseek_v3_no_q_lora": ("deepseek_v3", {"q_lora_rank": None}),
    "kimi_k2": ("deepseek_v3", {"n_group": 1, "topk_group": 1}),
}


def faults_of(family):
    routed = "num_experts_per_tok" in tiny.FAMILIES[family]
    biased = family in ("deepseek_v3", "glm4_moe", "gpt_oss")
    return faults.EVERYWHERE + faults.WITH_EXPERTS * routed + faults.WITH_ROUTER_BIAS * biased


def square(family):
    """Three layers, so that two are alike in every family, and an output projection that can be transposed."""
    hidden = 56 if family.startswith("deepseek") else 48 if family == "granitemoe" else 96
    return tiny.build(family, num_hidden_layers=3, hidden_size=hidden)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    saved = {}

    def original(family):
        if family not in saved:
            square(family).save_pretrained(saved.setdefault(family, tmp_path_factory.mktemp(family)))
        return saved[family]

    return original


@pytest.mark.parametrize(
    ("family", "fault"),
    [pytest.param(f, fault, id=f"{f}-{fault.__name__}") for f in tiny.FAMILIES for fault in faults_of(f)],
)
@pytest.mark.sample(
    "llama-swapped_gate_and_up",
    "mistral-three_percent_too_large",
    "qwen2-swapped_k_and_v",
    "qwen3-qkv_not_interleaved",
    "mixtral-square_transpose",
    "qwen2_moe-swapped_norms",
    "qwen3_moe-swapped_layers",
    "granitemoe-changed_rope_base",
    "deepseek_v2-swapped_experts",
    "deepseek_v3-rolled_router",
    "glm4_moe-wrong_router_bias",
)
def test_a_planted_fault_is_located(family, fault, original, run, tmp_path):
    model = square(family)
    with torch.no_grad():
        module, expert = fault(model)
    model.save_pretrained(tmp_path / "wrong")
    to = FORMATS[(list(tiny.FAMILIES).index(family) + faults_of(family).index(fault)) % 2]
    result = run(original(family), convert(tmp_path / "wrong", tmp_path / "out", to, **two_ranks(family)))
    layers = {faults.changed_rope_base: {0, 1, 2}, faults.swapped_layers: {1, 2}}.get(fault, {1})
    assert located(result) == (min(layers), module, expert)
    assert {mismatch["layer"] for mismatch in result["mismatches"] if mismatch["module"] != "logits"} == layers
    if fault is faults.swapped_experts:
        assert "holds the reference's expert 3" in result["first_mismatch"]["message"]
        grid = result["experts"]
        assert [e for e, ok in enumerate(grid["ok"][grid["layers"].index(1)]) if not ok] == [1, 3]


@pytest.mark.parametrize(("dtype", "to"), [("fp32", "megatron"), ("bf16", "megatron-legacy")])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.sample(
    "llama-fp32-megatron",
    "mistral-bf16-megatron-legacy",
    "qwen2-fp32-megatron",
    "qwen3-bf16-megatron-legacy",
    "mixtral-fp32-megatron",
    "qwen2_moe-bf16-megatron-legacy",
    "qwen3_moe-fp32-megatron",
    "granitemoe-bf16-megatron-legacy",
    "deepseek_v2-fp32-megatron",
    "deepseek_v3-bf16-megatron-legacy",
    "glm4_moe-fp32-megatron",
    "gpt_oss-bf16-megatron-legacy",
    "llama3_scaling-fp32-megatron",
    "llama_linear_scaling-bf16-megatron-legacy",
    "one_kv_head-fp32-megatron",
    "qwen3_yarn-bf16-megatron-legacy",
    "deepseek_v2_lite-fp32-megatron",
    "deepseek_v3_yarn-bf16-megatron-legacy",
    "deepseek_v3_no_q_lora-fp32-megatron",
    "kimi_k2-bf16-megatron-legacy",
)
def test_a_clean_conversion_passes(variant, dtype, to, run, tmp_path):
    family, changes = VARIANTS[variant]
    source = tiny.save(tmp_path / "hf", family, **changes)
    if variant == "kimi_k2":
        config = json.loads((source / "config.json").read_text())
        remote = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "remote.Config"}}
        (source / "config.json").write_text(json.dumps(config | remote))
        (source / "remote.py").write_text("raise SystemExit('the code of a checkpoint was run')\n")
    accept = [name for name in changes if name == "q_lora_rank"]
    result = run(source, convert(source, tmp_path / "out", to, accept=accept, **two_ranks(family)), dtype)
    assert located(result) is None
    assert result["world_size"] == 2
    assert result["whole_model"]["all"]["max_error"] < (1e-4 if dtype == "fp32" else 0.5)
    if result["experts"]:
        assert result["experts"]["exercised"] == result["experts"]["total"]
    if dtype == "bf16":  # the tolerance is the measured noise's, and is tight enough to mean something
        assert all(1e-3 < row["tolerance"] < 0.08 for row in result["modules"] if row["module"] in ("attention", "mlp"))
