"""The families of twins.py go to Megatron and back, and the engines load the twin and each export."""

import functools
import json
import shutil

import pytest

import reshard
from reshard.families.registry import MULTIMODAL
from reshard.formats.megatron.args import bridge
from reshard.sources.open import SourceSpec
from tests.engines import twins
from tests.engines.judge import Transformers
from tests.engines.verdict import LOADS, MATCHES

TO_MEGATRON = {
    "mimo_v2_flash": {"accept": ["window"]},
    "qwen4_exp": {"loader": "bridge"},
    "qwen4_moe": {"loader": "swift"},
}
GIVE_LOGITS = ("kimi_k25", "mimo_v2_flash")  # the others' attention has no stand-in


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """saved(family) is a folder with its `twin`, and that in `megatron`."""

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        twins.save(folder / "twin", family)
        reshard.convert(folder / "twin", folder / "megatron", "megatron", **TO_MEGATRON.get(family, {}))
        shutil.rmtree(next((folder / "megatron").glob("iter_*/huggingface")))
        return folder

    return make


def assert_served(engine, family, folder, twin, **options):
    if family in GIVE_LOGITS:
        verdict = engine.judge(folder, against=twin, **options)
        assert verdict.outcome == MATCHES, verdict
    if family == "mimo_v2_flash":  # it has no tower
        return
    verdict = engine.load_parts(folder, **options)
    assert verdict.outcome == LOADS, verdict


def written_config(twin):
    """The config of a Bridge save of the twin. That save carries the tower's settings, but not the language model's."""
    model = SourceSpec(twin).open().model
    if "text_config" not in model.config:
        return model.family.write(model.arch)
    saved = {
        "hf_config": {key: value for key, value in model.config.items() if key != "text_config"},
        "mrope_section": model.config["text_config"].get("rope_parameters", {}).get("mrope_section"),
    }
    return bridge._with_towers(MULTIMODAL[model.family.model_type], saved, model.arch)


@pytest.mark.parametrize("family", twins.CONFIGS)
@pytest.mark.sample("vllm-kimi_k25")
def test_the_twin_and_its_export_with_like(engine, family, saved, tmp_path):
    twin = saved(family) / "twin"
    reshard.convert(saved(family) / "megatron", tmp_path / "out", "hf", like=twin)
    for folder in (twin, tmp_path / "out"):
        assert_served(engine, family, folder, twin, **twins.OPTIONS.get(family, {}).get(engine.name, {}))


@pytest.mark.parametrize("family", [family for family in twins.CONFIGS if family != "kimi_k25"])  # it needs --like
@pytest.mark.sample("vllm-deepseek_v4", "sglang-mimo_v2_flash")
def test_a_config_that_reshard_writes(engine, family, saved, tmp_path):
    """Only Bridge's own saves state the others' architectures, at widths that the engines refuse.

    So they get the config that such a save is given, at the twin's widths.
    """
    twin, out = saved(family) / "twin", tmp_path / "out"
    if family == "deepseek_v4":
        reshard.convert(saved(family) / "megatron", out, "hf")
    else:
        (tmp_path / "config.json").write_text(json.dumps(written_config(twin)))
        reshard.convert(saved(family) / "megatron", out, "hf", like=tmp_path / "config.json")
    verdict = Transformers().judge(out, against=twin)
    assert verdict.outcome == MATCHES, verdict
    options = twins.OPTIONS[family].get(engine.name, {}) if family.startswith("qwen4_") else {}
    assert_served(engine, family, out, twin, **options)
