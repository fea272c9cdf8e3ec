"""Real megatron-core loads our output strictly, and computes what transformers computes."""

import pytest

import reshard
from reshard.formats.megatron.torch_dist import shards
from tests.oracle.judge import TOLERANCE, as_version_0_16
from tests.support import tiny

pytestmark = pytest.mark.slow

FAMILY_LAYOUTS = {
    "llama": {"tp": 2, "pp": 2},
    "mistral": {"tp": 2},
    "qwen2": {"tp": 2, "pp": 2},
    "qwen3": {"tp": 2},
    "mixtral": {"tp": 2, "ep": 2},
    "qwen2_moe": {"tp": 2, "ep": 2, "etp": 1},
    "qwen3_moe": {"pp": 2, "ep": 2},
    "granitemoe": {"tp": 2},
    "deepseek_v2": {"tp": 2, "etp": 1},
    "deepseek_v3": {"tp": 2, "pp": 2, "ep": 2, "etp": 1},
    "glm4_moe": {"tp": 2},
    "gpt_oss": {"tp": 2, "ep": 2, "etp": 1},
}
# This megatron-core has no muP. test_megatron_lm.py runs Granite with its multipliers.
NO_MULTIPLIERS = {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0}
CHANGES = {"granitemoe": NO_MULTIPLIERS}
DEEP = {"num_hidden_layers": 12}
FEW_KV_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
SQUARE_EXPERTS = {"intermediate_size": 24}
MANY_EXPERTS = {"num_experts": 24, "moe_intermediate_size": 8}
# Name: family, changes to its config, layout.
CASES = {
    "vpp": ("llama", DEEP, {"tp": 2, "pp": 2, "vpp": 3}),
    "first stage": ("llama", DEEP, {"pp": 3, "first_stage_layers": 2}),
    "last stage": ("llama", DEEP, {"pp": 2, "last_stage_layers": 1}),
    "both stages": ("llama", DEEP, {"pp": 3, "first_stage_layers": 1, "last_stage_layers": 4}),
    "first stage, vpp": ("llama", DEEP, {"pp": 3, "vpp": 2, "first_stage_layers": 8}),
    "last stage, vpp": ("llama", DEEP, {"pp": 2, "vpp": 2, "last_stage_layers": 2}),
    "both stages, vpp": ("llama", DEEP, {"pp": 3, "vpp": 2, "first_stage_layers": 2, "last_stage_layers": 4}),
    "counted embedding": ("llama", {"num_hidden_layers": 5}, {"pp": 2, "count_embedding": True}),
    "counted loss": ("llama", {"num_hidden_layers": 5}, {"pp": 2, "vpp": 3, "count_loss": True}),
    "counted both": ("qwen2", {"num_hidden_layers": 4}, {"pp": 3, "count_embedding": True, "count_loss": True}),
    "layout string": ("llama", {"num_hidden_layers": 5}, {"pp": 2, "vpp": 2, "pipeline_layout": "Et|t*3|t|L"}),
    "tied over pp4": ("qwen2", {"num_hidden_layers": 4}, {"pp": 4}),
    "2 kv heads, tp4": ("qwen2", FEW_KV_HEADS | {"vocab_size": 1001}, {"tp": 4}),
    "2 kv heads, tp8": ("llama", FEW_KV_HEADS, {"tp": 8}),
    "12 layers and experts a rank": ("qwen3_moe", DEEP | MANY_EXPERTS, {"ep": 2}),
    "square mlp": ("llama", {"intermediate_size": 24}, {}),
    "square transposed experts": ("gpt_oss", SQUARE_EXPERTS, {"ep": 2}),
    "square fused experts": ("granitemoe", {"intermediate_size": 48} | NO_MULTIPLIERS, {"ep": 2}),
    "etp below tp": ("mixtral", {}, {"tp": 4, "ep": 2, "etp": 2}),
    "fewer expert ranks than tp": ("mixtral", {}, {"tp": 4, "ep": 2, "etp": 1}),
    "all four": ("qwen3_moe", {"num_hidden_layers": 4}, {"tp": 2, "pp": 2, "vpp": 2, "ep": 4, "etp": 1}),
    "no query lora": ("deepseek_v2", {"q_lora_rank": None}, {"tp": 2}),
    "mtp": ("deepseek_v3", {"mtp": 1}, {"tp": 2, "pp": 2}),
    "three mtp layers": ("glm4_moe", {"mtp": 3}, {"ep": 2}),
    "mtp in a layout": ("glm4_moe", {"mtp": 1, "num_hidden_layers": 3}, {"pp": 2, "pipeline_layout": "Ett|tmL"}),
}


def convert(model, folder, to, layout, **options):
    options |= as_version_0_16(model, to)
    reshard.convert(str(model.path), str(folder), to=to, executor="local", **layout, **options)
    return folder


def grouped(model):
    return {"moe_grouped_gemm": hasattr(model.config, "num_experts_per_tok")}


def test_every_family_has_a_layout():
    assert FAMILY_LAYOUTS.keys() == tiny.FAMILIES.keys()


@pytest.mark.parametrize("family", FAMILY_LAYOUTS)
@pytest.mark.sample("mistral", "qwen3", "qwen2_moe", "granitemoe", "deepseek_v3", "gpt_oss")
def test_local_spec_without_transformer_engine(family, models, plain, tmp_path):
    model, layout = models(family, **CHANGES.get(family, {})), FAMILY_LAYOUTS[family]
    dist = convert(model, tmp_path / "dist", "megatron", layout)
    ranks = convert(model, tmp_path / "ranks", "megatron-legacy", layout, layer_spec="local")
    assert plain.load(dist, model, layout, "local") < TOLERANCE
    assert plain.load(ranks, model, layout, "local") < TOLERANCE


@pytest.mark.parametrize("family", FAMILY_LAYOUTS)
@pytest.mark.sample("llama", "qwen2", "mixtral", "qwen3_moe", "deepseek_v2", "glm4_moe")
def test_both_specs_with_transformer_engine(family, models, engine, tmp_path):
    model, layout = models(family, **CHANGES.get(family, {})), FAMILY_LAYOUTS[family]
    dist = convert(model, tmp_path / "dist", "megatron", layout)
    ranks = convert(model, tmp_path / "ranks", "megatron-legacy", layout)
    assert engine.load(dist, model, layout, "te", grouped(model)) < TOLERANCE
    assert engine.load(dist, model, {}, "local") < TOLERANCE  # and at a layout that it was not cut for
    assert engine.load(ranks, model, layout, "te", grouped(model)) < TOLERANCE


def test_a_torch_dist_file_that_was_written_in_parts(models, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "LEAST_FILES", 1)  # so that a small model fills a file as a large one does
    model, layout = models("mixtral", intermediate_size=12288), {"tp": 2, "ep": 2}
    dist = convert(model, tmp_path, "megatron", layout, memory_per_worker="16MiB")
    [file] = dist.glob("*/__*_0.distcp")
    assert file.stat().st_size > 4 << 20  # a part is 2 MiB at most
    assert plain.load(dist, model, layout, "local") < TOLERANCE


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample(
    "vpp",
    "both stages",
    "both stages, vpp",
    "counted both",
    "2 kv heads, tp4",
    "square mlp",
    "etp below tp",
    "no query lora",
    "mtp in a layout",
)
def test_rank_files_at_every_kind_of_layout(case, models, engine, tmp_path):
    family, changes, layout = CASES[case]
    model = models(family, **changes)
    ranks = convert(model, tmp_path / "ranks", "megatron-legacy", layout)
    assert engine.load(ranks, model, layout, "te", grouped(model)) < TOLERANCE


@pytest.mark.parametrize(
    "case",
    [
        "both stages, vpp",
        "tied over pp4",
        "2 kv heads, tp8",
        "12 layers and experts a rank",
        "square transposed experts",
        "etp below tp",
        "no query lora",
        "mtp",
        "three mtp layers",
    ],
)
def test_torch_dist_at_hard_layouts(case, models, engine, tmp_path):
    family, changes, layout = CASES[case]
    model = models(family, **changes)
    dist = convert(model, tmp_path / "dist", "megatron", layout)
    assert engine.load(dist, model, layout, "te", grouped(model)) < TOLERANCE


@pytest.mark.parametrize("case", ["12 layers and experts a rank", "2 kv heads, tp4", "no query lora", "mtp"])
def test_local_spec_at_hard_layouts(case, models, plain, tmp_path):
    family, changes, layout = CASES[case]
    model = models(family, **changes)
    dist = convert(model, tmp_path / "dist", "megatron", layout)
    ranks = convert(model, tmp_path / "ranks", "megatron-legacy", layout, layer_spec="local")
    assert plain.load(dist, model, layout, "local") < TOLERANCE
    assert plain.load(ranks, model, layout, "local") < TOLERANCE


def test_torch_dist_takes_etp_above_tp(models, plain, tmp_path):
    model, layout = models("mixtral"), {"ep": 2, "etp": 2}
    assert plain.load(convert(model, tmp_path / "dist", "megatron", layout), model, layout, "local") < TOLERANCE


def test_sequential_experts_with_transformer_engine(models, engine, tmp_path):
    model, layout = models("qwen3_moe", **DEEP, **MANY_EXPERTS), {"ep": 2}
    dist = convert(model, tmp_path / "dist", "megatron", layout)
    ranks = convert(model, tmp_path / "ranks", "megatron-legacy", layout, experts="sequential")
    assert engine.load(dist, model, layout, "te") < TOLERANCE
    assert engine.load(ranks, model, layout, "te") < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
def test_per_layer_keys(family, models, engine, tmp_path):
    model, layout = models(family), {"pp": 2}
    dist = convert(model, tmp_path / "dist", "megatron", layout, key_scheme="per-layer")
    assert engine.load(dist, model, layout, "te", {"moe_layer_freq": [1, 1]}) < TOLERANCE


@pytest.mark.parametrize("spec", ["te", "local"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_one_spec_alone_holds_no_surplus_key(family, spec, models, request, tmp_path):
    model, judge = models(family), request.getfixturevalue("engine" if spec == "te" else "plain")
    dist = convert(model, tmp_path / "dist", "megatron", {}, layer_spec=spec)
    assert judge.load(dist, model, {}, spec, strictness="raise_all") < TOLERANCE


def test_dropping_mtp_leaves_a_model_without_it(models, engine, tmp_path):
    model = models("deepseek_v3", mtp=1)
    ranks = convert(model, tmp_path / "ranks", "megatron-legacy", {"pp": 2}, mtp="drop")
    without = model._replace(expected={"logits": model.expected["logits"]})
    assert engine.load(ranks, without, {"pp": 2}, "te", grouped(model) | {"mtp_num_layers": None}) < TOLERANCE
