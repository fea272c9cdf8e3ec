"""Each family's own weight loaders fill the same parameters from lazy tensors as from an export's files."""

import shutil

import pytest

import reshard
from tests.engines import expected, models
from tests.engines.judge import has_mtp
from tests.engines.serving import starting_from, trained

ROWS = [row for row in expected.CELLS if expected.letter(row, expected.CONTROL, "vllm") != expected.UNJUDGED]
QUANTISED = [("qwen3_moe", "int4"), ("qwen3_moe", "nvfp4"), ("deepseek_v3", "fp8"), ("gpt_oss", "mxfp4")]
ONE_RANK = {"glm5_next", "minimax_m3_vl", "qwen4_exp", "qwen4_moe"}  # their twins have one head of some kind


@pytest.mark.parametrize(("row", "dtype"), [*((row, "keep") for row in ROWS), *QUANTISED])
@pytest.mark.sample("gpt_oss-mxfp4", "deepseek_v3-keep")
def test_every_rank_has_the_parameters_that_the_export_gives(row, dtype, vllm, tmp_path):
    source = models.save(tmp_path / "source", row)
    served = tmp_path / "served"
    reshard.convert(source, served, "hf", dtype=dtype, loader="vllm")
    reshard.convert(source, tmp_path / "export", "hf", like=served, dtype="like", loader="vllm")
    shutil.copy(served / "config.json", tmp_path / "export")  # from which vLLM takes a tower's type
    options = {name: value for name, value in models.options(row, "vllm", served).items() if name != "tolerance"}
    options["tensor_parallel_size"] = 1 if row in ONE_RANK else 2
    mtp = has_mtp(served) and expected.has_parts(row, "vllm")
    wanted = vllm.steps_of("parameters", folder=tmp_path / "export", mtp=mtp, options=options)
    found = vllm.steps_of("parameters", folder=served, mtp=mtp, options=options | starting_from(source))
    assert found[0][0]
    for found_models, wanted_models in zip(found, wanted, strict=True):
        for digests, wanted_digests in zip(found_models, wanted_models, strict=True):
            assert [name for name in wanted_digests if digests[name] != wanted_digests[name]] == []


def test_a_draft_model_of_its_own_keeps_its_weights(vllm, wide, tmp_path):
    draft = trained(wide("qwen3"), tmp_path / "draft", seed=1)
    options = {"speculative_config": {"method": "draft_model", "model": draft, "num_speculative_tokens": 1}}
    wanted = vllm.steps_of("parameters", folder=wide("qwen3"), mtp=False, options=options)
    found = vllm.steps_of("parameters", folder=wide("qwen3"), mtp=False, options=options | starting_from(wide("qwen3")))
    assert found == wanted and len(found[0]) == 2
