"""By any route, an export has the keys that transformers reads, and the guard refuses one that would not."""

import dataclasses

import pytest

import reshard
from reshard.families.registry import family_of
from reshard.formats.hf import spelling, write
from tests.edits import helpers
from tests.engines import wide_twins
from tests.engines.judge import Transformers
from tests.engines.verdict import LOADS, WRONG
from tests.support import peers, tiny, weights


def assert_loads(folder):
    verdict = Transformers().load(folder)
    assert verdict.outcome == LOADS, verdict


def respelt(source, target, names):
    """A copy of the source in which the decoder's layers have these names."""

    def as_given(model, *_):
        usual = {**model.family.names, **model.family.mtp_names}
        return dataclasses.replace(model.family, names={**model.family.names, **in_layers(names)}, mtp_names=usual)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spelling, "as_loaded", as_given)
        patch.setattr(spelling, "require_loaded", lambda *_: None)
        reshard.convert(source, target, "hf", loader="transformers")
    return target


def in_layers(names):
    return {name: key for name, key in names.items() if name not in ("embed", "head")}


@pytest.mark.parametrize("name", helpers.MODELS)
def test_transformers_reads_the_export_of_every_spelling(name, tmp_path):
    source = helpers.save(name, tmp_path)
    family = family_of(weights.config(source))
    reshard.convert(source, tmp_path / "copy", "hf")
    assert_loads(tmp_path / "copy")
    for number, names in enumerate(family.other_names):
        other = respelt(source, tmp_path / f"other{number}", names)
        if names in family.loaded_names:
            assert_loads(other)
        reshard.convert(other, tmp_path / f"kept{number}", "hf")
        reshard.convert(source, tmp_path / f"like{number}", "hf", like=other, dtype="like")
        for folder in (tmp_path / f"kept{number}", tmp_path / f"like{number}"):
            assert_loads(folder)
            if names not in family.loaded_names:
                weights.assert_same(folder, tmp_path / "copy")


@pytest.mark.parametrize("name", helpers.MODELS)
@pytest.mark.sample(
    "llama",
    "mixtral",
    "deepseek_v2",
    "internvl",
    "bridge_qwen4_exp",
    "bridge_nemotron_h",
    "bridge_glm_moe_dsa",
    "bridge_muse_spark",
    "bridge_glm5_next",
    "bridge_exaone_moe",
)
def test_transformers_reads_the_export_by_way_of_megatron(name, tmp_path):
    source = helpers.save(name, tmp_path)
    loader = family_of(weights.config(source)).builds[0].loader
    peers.convert_accepting(source, tmp_path / "megatron", "megatron", loader=loader)
    peers.convert_accepting(tmp_path / "megatron", tmp_path / "out", "hf")
    assert_loads(tmp_path / "out")


@pytest.fixture(scope="module", params=["llama4", "qwen3_vl_moe", "qwen3_5_moe"])
def quantised(request, tmp_path_factory):
    """A plain model with fused experts, and its FP8 form, which has them one by one."""
    folder = tmp_path_factory.mktemp(request.param)
    source = wide_twins.save(folder / "hf", request.param, moe_intermediate_size=384)
    reshard.convert(source, folder / "fp8", "hf", dtype="fp8", loader="vllm")
    assert any(".experts.0." in key for key in weights.load(folder / "fp8"))
    return request.param, folder


@pytest.mark.parametrize(
    "options", [{"dtype": "bf16"}, {"dtype": "fp8", "keep_plain": ["experts"]}], ids=["all", "experts"]
)
def test_transformers_reads_dequantised_experts(quantised, options, tmp_path):
    _, folder = quantised
    reshard.convert(folder / "fp8", tmp_path / "out", "hf", loader="transformers", **options)
    assert_loads(tmp_path / "out")


def test_the_guard_refuses_experts_that_transformers_would_fill_at_random(quantised, tmp_path, monkeypatch):
    family, folder = quantised
    monkeypatch.setattr(spelling, "as_loaded", lambda model, *_: model.family)
    if family == "qwen3_5_moe":  # its loaders read both spellings
        reshard.convert(folder / "fp8", tmp_path / "out", "hf", dtype="bf16")
        assert_loads(tmp_path / "out")
        return
    with pytest.raises(reshard.InputError, match="would not read the keys of 'experts"):
        reshard.plan(folder / "fp8", "hf", dtype="bf16")
    monkeypatch.setattr(spelling, "require_loaded", lambda *_: None)
    reshard.convert(folder / "fp8", tmp_path / "out", "hf", dtype="bf16")
    assert Transformers().load(tmp_path / "out").outcome == WRONG


def test_quantised_experts_are_refused_only_where_transformers_would_miss_them(quantised, tmp_path):
    family, folder = quantised
    if Transformers().load(folder / "fp8").outcome == LOADS:
        assert family != "qwen3_vl_moe"
        reshard.convert(folder / "hf", tmp_path / "out", "hf", dtype="fp8")
        return
    with pytest.raises(reshard.InputError, match="would fill them at random"):
        reshard.convert(folder / "fp8", tmp_path / "out", "hf", loader="transformers")
    copy = reshard.convert(folder / "fp8", tmp_path / "out", "hf")
    assert any("would fill them at random" in warning for warning in copy.warnings)


def test_the_guard_refuses_a_config_that_needs_other_tensors(tmp_path, monkeypatch):
    def untied(model, loader):
        described = for_engines(model, loader)
        return described._replace(config=described.config | {"tie_word_embeddings": False})

    for_engines = write.for_engines
    source = tiny.save(tmp_path, "qwen2")
    monkeypatch.setattr(write, "for_engines", untied)
    with pytest.raises(reshard.InputError, match="would disagree on 'head'"):
        reshard.plan(source, "hf")
