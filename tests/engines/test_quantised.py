"""The engines load our quantised output. With the spelling or the list of 0.2.0 planted in it, they do not."""

import contextlib
import re
import shutil

import pytest

import reshard
from reshard.formats.hf import engine_limits
from tests.engines import twins
from tests.engines.judge import Transformers
from tests.engines.verdict import FAILS, LOADS, MATCHES, WRONG
from tests.support import weights

QUANTISATION = "quantization_config"


def quantised(source, folder, **options):
    """The output, and its values in fp32."""
    reshard.convert(source, folder / "out", "hf", **options)
    reshard.convert(folder / "out", folder / "values", "hf", dtype="fp32", loader="transformers")
    return folder / "out", folder / "values"


def unlisted(out, pattern):
    """A copy whose ignore lists lack the names that match."""
    copy = shutil.copytree(out, out.with_name("planted"))
    settings = weights.config(copy)[QUANTISATION]
    for key in {"ignore", "modules_to_not_convert"} & settings.keys():
        assert any(re.search(pattern, name) for name in settings[key])
        settings[key] = [name for name in settings[key] if not re.search(pattern, name)]
    (copy / "hf_quant_config.json").unlink(missing_ok=True)
    return weights.edit_config(copy, **{QUANTISATION: settings})


@contextlib.contextmanager
def unheeded(monkeypatch):
    """reshard then writes each --dtype in its first spelling, with nothing spared or refused."""
    with monkeypatch.context() as patch:
        patch.setattr(engine_limits, "LIMITS", ())
        yield


@pytest.mark.parametrize("dtype", ["fp8", "mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.sample("vllm-fp8", "sglang-nvfp4")
def test_granites_plain_experts_stay_plain(engine, dtype, wide, tmp_path):
    out, values = quantised(wide("granitemoe"), tmp_path, dtype=dtype, keep_plain="experts")
    assert (verdict := engine.judge(out, values)).outcome == MATCHES, verdict
    assert engine.judge(unlisted(out, r"\.experts"), values).outcome in (WRONG, FAILS)


@pytest.mark.parametrize(
    ("family", "dtype", "plain"),
    [
        ("gemma4", "fp8", "experts"),
        ("gemma4", "mxfp4", "experts"),
        ("gemma4", "nvfp4", "experts"),
        ("qwen3_moe", "nvfp4", "layers.1.mlp.experts"),
        ("mixtral", "int4", "layers.1"),
        ("minimax_m2", "nvfp4", "layers.1"),
        ("nemotron_h", "fp8", "layers.1"),
        ("internvl", "nvfp4", "layers.1"),
        ("qwen2_5_vl", "int4", "layers.1"),
        ("qwen3_next", "nvfp4", "layers.1"),
        ("llama4", "nvfp4", "layers.1"),
        ("deepseek_v3", "nvfp4", "layers.1.self_attn"),
    ],
)
@pytest.mark.sample("vllm-gemma4-fp8-experts", "sglang-mixtral-int4-layers.1")
def test_engines_find_their_own_names_for_plain_modules(engine, family, dtype, plain, wide, tmp_path):
    reshard.convert(wide(family), tmp_path, "hf", dtype=dtype, keep_plain=plain, loader=engine.name)
    assert (verdict := engine.load(tmp_path)).outcome == LOADS, verdict


@pytest.mark.parametrize("family", ["nemotron_h", "hy_v3", "internvl"])
@pytest.mark.sample("nemotron_h")
def test_transformers_finds_its_own_names_for_plain_modules(family, wide, tmp_path):
    out, _ = quantised(wide(family), tmp_path, dtype="int4", loader="transformers")
    assert (verdict := Transformers().load(out)).outcome == LOADS, verdict
    assert Transformers().load(unlisted(out, r"^model\.")).outcome in (WRONG, FAILS)


@pytest.mark.parametrize("dtype", ["fp8", "fp8-ue8m0", "mxfp8"])
@pytest.mark.sample("transformers-fp8", "vllm-mxfp8", "sglang-fp8-ue8m0")
def test_a_llama_in_8_bits_loads_everywhere(loader, dtype, wide, tmp_path):
    out, values = quantised(wide("llama"), tmp_path, dtype=dtype)
    if isinstance(loader, Transformers):  # it quantises the activations too, so its logits are not the values'
        assert (verdict := loader.load(out)).outcome == LOADS, verdict
    else:
        assert (verdict := loader.judge(out, values)).outcome == MATCHES, verdict


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [("llama", "fp8", {}), ("glm4_moe_lite", "nvfp4", {"routed_scaling_factor": 1.0})],
)
def test_sglang_is_spared_what_it_would_misread_with_no_error(
    sglang, family, dtype, changes, wide, tmp_path, monkeypatch
):
    """On a CPU, SGLang would apply routed_scaling_factor twice under NVFP4."""
    out, values = quantised(wide(family, **changes), tmp_path / "new", dtype=dtype)
    assert (verdict := sglang.judge(out, values)).outcome == MATCHES, verdict
    with unheeded(monkeypatch):
        out, values = quantised(wide(family, **changes), tmp_path / "old", dtype=dtype)
    assert sglang.judge(out, values).outcome == WRONG


def test_sglang_misreads_mxfp4_experts_and_loads_what_is_offered_instead(sglang, wide, tmp_path):
    source = wide("qwen3_moe")
    assert sglang.judge(*quantised(source, tmp_path / "mxfp4", dtype="mxfp4", loader="vllm")).outcome == WRONG
    with pytest.raises(reshard.InputError) as refusal:
        reshard.convert(source, tmp_path / "refused", "hf", dtype="mxfp4", loader="sglang")
    offered = re.search(r"--dtype (\S+)", str(refusal.value))[1]
    verdict = sglang.judge(*quantised(source, tmp_path / offered, dtype=offered, loader="sglang"))
    assert verdict.outcome == MATCHES, verdict


def test_int4_leaves_all_of_a_shared_expert_plain(engine, wide, tmp_path):
    out, values = quantised(wide("glm4_moe"), tmp_path, dtype="int4")
    assert (verdict := engine.judge(out, values)).outcome == MATCHES, verdict
    assert engine.load(unlisted(out, r"shared_experts\.(up|down)_proj")).outcome == FAILS


def test_mxfp8_experts_load_under_the_loaders_own_name_for_the_scales(loader, wide, tmp_path):
    out, values = quantised(wide("qwen3_moe"), tmp_path, dtype="mxfp8", loader=loader.name)
    assert (verdict := loader.judge(out, values)).outcome == MATCHES, verdict
    other = "vllm" if loader.name == "transformers" else "transformers"
    reshard.convert(wide("qwen3_moe"), tmp_path / "other", "hf", dtype="mxfp8", loader=other)
    expected = {"transformers": WRONG, "vllm": FAILS, "sglang": LOADS}
    assert loader.load(tmp_path / "other").outcome == expected[loader.name]


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@pytest.mark.sample("deepseek_v3")
def test_vllm_drafts_with_the_mtp_layer_of_nvfp4(vllm, family, wide, tmp_path):
    out = tmp_path / "out"
    reshard.convert(wide(family, num_nextn_predict_layers=1), out, "hf", dtype="nvfp4")
    assert (verdict := vllm.load_parts(out)).outcome == LOADS, verdict
    assert vllm.load_parts(unlisted(out, r"\d\.head$")).outcome == FAILS


@pytest.mark.parametrize("dtype", ["int4", "nvfp4"])
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@pytest.mark.sample("glm4_moe-nvfp4")
def test_sglang_drafts_with_a_quantised_models_mtp_layer(sglang, family, dtype, wide, tmp_path):
    out = tmp_path / "out"
    reshard.convert(wide(family, num_nextn_predict_layers=1), out, "hf", dtype=dtype)
    assert (verdict := sglang.load_parts(out)).outcome == LOADS, verdict


@pytest.mark.parametrize("dtype", ["fp8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("family", ["glm5_next", "minimax_m3_vl"])
def test_vllm_loads_a_family_whose_attention_it_builds_partly_plain(vllm, family, dtype, tmp_path):
    reshard.convert(twins.save(tmp_path / "hf", family), tmp_path / "out", "hf", dtype=dtype, loader="vllm")
    assert (verdict := vllm.load_parts(tmp_path / "out")).outcome == LOADS, verdict


def test_vllm_gets_exaones_nvfp4_in_the_spelling_that_it_can_load(vllm, wide, tmp_path, monkeypatch):
    out, values = quantised(wide("exaone_moe"), tmp_path / "new", dtype="nvfp4", loader="vllm")
    assert (verdict := vllm.judge(out, values)).outcome == MATCHES, verdict
    with unheeded(monkeypatch):
        reshard.convert(wide("exaone_moe"), tmp_path / "old", "hf", dtype="nvfp4", loader="vllm")
    assert vllm.load(tmp_path / "old").outcome == FAILS


@pytest.mark.parametrize(("latent", "by_default"), [(512, FAILS), (128, WRONG)], ids=["as_released", "evenly_divided"])
def test_fp8_that_ends_inside_a_block_stays_plain_for_transformers(latent, by_default, wide, tmp_path):
    source = wide("deepseek_v3", kv_lora_rank=latent)
    out, values = quantised(source, tmp_path, dtype="fp8", loader="transformers")
    assert (verdict := Transformers().judge(out, values)).outcome == MATCHES, verdict
    result = reshard.convert(source, tmp_path / "default", "hf", dtype="fp8")
    assert any("give --dtype fp8 --loader transformers" in warning for warning in result.warnings)
    assert Transformers().judge(tmp_path / "default", values).outcome == by_default
