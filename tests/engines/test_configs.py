"""The engines take our config for the model that was written: after a cut, and where it was made from settings."""

import shutil

import pytest

import reshard
from tests.engines import twins
from tests.engines.judge import Transformers
from tests.engines.verdict import FAILS, LOADS, MATCHES, WRONG
from tests.support import peers, weights

RIGHT = (MATCHES, LOADS)
BROKEN = (WRONG, FAILS)


def planted(folder, copy, **changes):
    """A copy with these keys of the language model's config changed. A value of ... removes one."""
    shutil.copytree(folder, copy)
    text = weights.config(copy).get("text_config")
    if text is None:
        return weights.edit_config(copy, **changes)
    changed = {key: value for key, value in (text | changes).items() if value is not ...}
    return weights.edit_config(copy, text_config=changed)


@pytest.mark.parametrize(
    ("engine", "family", "layers", "stale"),
    [
        ("sglang", "qwen3_next", "1-2", {"full_attention_interval": 3}),
        ("sglang", "qwen3_5_moe_text", "1-2", {"full_attention_interval": 3}),
        ("vllm", "llama4", "1,3", {"interleave_moe_layer_step": 2}),
        ("vllm", "glm4_moe_lite", "1-2", {"first_k_dense_replace": 1}),
    ],
    ids=["qwen3_next", "qwen3_5_moe_text", "llama4", "glm4_moe_lite"],
    indirect=["engine"],
)
@pytest.mark.sample("qwen3_5_moe_text", "llama4")
def test_a_cut_has_the_periodic_keys_of_its_layers(engine, family, layers, stale, wide, tmp_path):
    control = engine.judge(wide(family))
    assert control.outcome in RIGHT, control
    reshard.convert(wide(family), tmp_path / "cut", "hf", layers=layers, loader=engine.name)
    verdict = engine.judge(tmp_path / "cut")
    assert verdict.outcome == control.outcome, verdict
    verdict = engine.judge(planted(tmp_path / "cut", tmp_path / "stale", **stale))
    assert verdict.outcome in BROKEN, verdict


@pytest.mark.parametrize(
    ("engine", "family", "changes", "layers"),
    [
        ("vllm", "gpt_oss", {}, "1"),
        ("vllm", "llama4", {}, "1-3"),
        ("vllm", "exaone_moe", {}, "1"),
        ("sglang", "qwen3_5_moe_text", {"num_hidden_layers": 4, "layer_types": None}, "2-3"),
        ("sglang", "qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [0]}, "0-1"),
    ],
    ids=["gpt_oss", "llama4", "exaone_moe", "qwen3_5_moe_text", "qwen3_moe"],
    indirect=["engine"],
)
@pytest.mark.sample("gpt_oss")
def test_a_cut_is_refused_for_an_engine_that_would_misload_it(engine, family, changes, layers, wide, tmp_path):
    source = wide(family, **changes)
    for loader in (None, engine.name):
        with pytest.raises(reshard.InputError, match="would build another model"):
            reshard.convert(source, tmp_path / "cut", "hf", layers=layers, loader=loader)
    reshard.convert(source, tmp_path / "cut", "hf", layers=layers, loader="transformers")
    verdict = engine.judge(tmp_path / "cut")
    assert verdict.outcome in BROKEN, verdict


@pytest.mark.parametrize(
    ("engine", "family", "key"),
    [
        ("vllm", "glm4_moe_lite", "first_k_dense_replace"),
        ("sglang", "glm4_moe_lite", "first_k_dense_replace"),
        ("vllm", "glm_moe_dsa", "first_k_dense_replace"),
        ("vllm", "minimax_m2", "use_routing_bias"),
        ("sglang", "minimax_m2", "use_qk_norm"),
        ("vllm", "hy_v3", "expert_hidden_dim"),
        ("sglang", "hy_v3", "qk_norm"),
        ("sglang", "qwen3_next", "full_attention_interval"),
        ("sglang", "qwen3_5_moe_text", "full_attention_interval"),
    ],
    indirect=["engine"],
)
@pytest.mark.sample("vllm-glm4_moe_lite-first_k_dense_replace", "sglang-hy_v3-qk_norm")
def test_a_config_made_from_bridges_settings_has_the_keys(engine, family, key, tmp_path):
    folder = peers.unpack(f"bridge_{family}", tmp_path)
    reshard.convert(folder / "torch_dist", tmp_path / "out", "hf")
    verdict = engine.judge(tmp_path / "out", against=folder / "hf")
    assert verdict.outcome in RIGHT, verdict
    verdict = engine.judge(planted(tmp_path / "out", tmp_path / "lacking", **{key: ...}), against=folder / "hf")
    assert verdict.outcome in BROKEN, verdict


def test_a_config_that_transformers_saved_gains_the_keys(engine, wide, tmp_path):
    twin = wide("deepseek_v3")
    saved = planted(twin, tmp_path / "saved", scoring_func=..., topk_method=..., moe_layer_freq=...)
    assert engine.judge(saved).outcome in BROKEN
    reshard.convert(saved, tmp_path / "megatron", "megatron")
    for name, options in (("like", {"like": saved}), ("named", {"loader": engine.name})):
        reshard.convert(tmp_path / "megatron", tmp_path / name, "hf", **options)
        verdict = engine.judge(tmp_path / name, against=twin)
        assert verdict.outcome == MATCHES, verdict


def test_a_dequantised_llama4_loads(loader, wide, tmp_path):
    reshard.convert(wide("llama4"), tmp_path / "fp8", "hf", dtype="fp8", loader="vllm")
    reshard.convert(tmp_path / "fp8", tmp_path / "out", "hf", dtype="fp32")
    verdict = loader.judge(tmp_path / "out")
    assert verdict.outcome in RIGHT, verdict


def test_square_experts_lie_as_the_loader_reads_them(loader, wide, tmp_path):
    twin = wide("qwen3_vl_moe", moe_intermediate_size=128)
    reshard.convert(twin, tmp_path / "out", "hf", loader=loader.name)
    verdict = loader.judge(tmp_path / "out", against=twin)
    assert verdict.outcome == MATCHES, verdict
    other = "vllm" if loader.name == "transformers" else "transformers"
    reshard.convert(twin, tmp_path / "other", "hf", loader=other)
    verdict = loader.judge(tmp_path / "other", against=twin)
    assert verdict.outcome in BROKEN, verdict


@pytest.mark.parametrize(
    ("engine", "family"),
    [
        *[("sglang", family) for family in ("mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")],
        ("vllm", "qwen3"),
    ],
    indirect=["engine"],
)
@pytest.mark.sample("sglang-mistral")
def test_an_engine_that_has_no_window_for_a_family_is_named(engine, family, wide, tmp_path):
    window = {"sliding_window": 4}
    if family.startswith("qwen"):
        window |= {"use_sliding_window": True, "max_window_layers": 1, "layer_types": None}
    source = wide(family, **window)
    with pytest.raises(reshard.InputError, match="attends to every token"):
        reshard.convert(source, tmp_path / "out", "hf", loader=engine.name)
    result = reshard.convert(source, tmp_path / "out", "hf")
    assert any("attends to every token" in warning for warning in result.warnings)
    verdict = engine.judge(tmp_path / "out")
    assert verdict.outcome in BROKEN, verdict


def test_an_epsilon_that_sglang_would_ignore_needs_a_loader(sglang, wide, tmp_path):
    source = wide("olmoe", num_key_value_heads=4)
    with pytest.raises(reshard.InputError, match="takes rms_norm_eps to be"):
        reshard.convert(source, tmp_path / "out", "hf", set={"rms_norm_eps": 0.01})
    reshard.convert(source, tmp_path / "out", "hf", set={"rms_norm_eps": 0.01}, loader="vllm")
    verdict = sglang.judge(tmp_path / "out")
    assert verdict.outcome == WRONG, verdict


def test_sglang_is_given_its_key_for_mambas_groups(sglang, wide, tmp_path):
    source = wide("nemotron_h", n_groups=2)
    assert sglang.load(source).outcome == FAILS
    reshard.convert(source, tmp_path / "out", "hf", loader="sglang")
    verdict = sglang.load(tmp_path / "out")
    assert verdict.outcome == LOADS, verdict


def test_a_cut_gives_transformers_the_lists_that_the_release_lacks(tmp_path):
    source = twins.save(tmp_path / "twin", "mimo_v2_flash")
    reshard.convert(source, tmp_path / "cut", "hf", layers="1-2")
    assert Transformers().load(tmp_path / "cut").outcome == LOADS
    for key in ("layer_types", "mlp_layer_types"):
        verdict = Transformers().load(planted(tmp_path / "cut", tmp_path / key, **{key: ...}))
        assert verdict.outcome in BROKEN, verdict
