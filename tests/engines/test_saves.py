"""What the real trainers and quantisers wrote, exported and then served. The twin beside each is the control."""

import pytest

import reshard
from tests.encodings import forms
from tests.engines import reference
from tests.engines.verdict import MATCHES
from tests.formats.trainers import saves
from tests.support import golden

MEGATRON = [
    "llama_tp2pp2",
    "te_deepseek_v3_tp2pp2ep2",
    "v021_qwen3_moe_tp2pp2ep2etp1",
    "peer_bridge_glm4_moe",
    "peer_swift_deepseek_v3_mtp_ep2",
]
# An engine refuses each other release as it is, for its tiny widths or its config.
RELEASES = ["ct_fp8_channel", "ct_nvfp4", "fp8_tensor", "modelopt_fp8", "modelopt_nvfp4"]


@pytest.fixture(autouse=True)
def small_vocabulary(monkeypatch):
    monkeypatch.setattr(reference, "PROMPT", [token % 60 for token in reference.PROMPT])


def assert_matches(engine, folder, twin):
    verdict = engine.judge(folder, against=twin)
    assert verdict.outcome == MATCHES, f"{verdict}. The twin: {engine.judge(twin)}"


@pytest.mark.parametrize("name", MEGATRON)
@pytest.mark.sample("vllm-llama_tp2pp2")
def test_a_megatron_save_in_several_shards(engine, name, tmp_path):
    folder = golden.unpack(name, tmp_path)
    reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", like=folder / "hf", max_shard_size="20KB")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert_matches(engine, tmp_path / "out", folder / "hf")


@pytest.mark.parametrize("name", saves.NAMES)
@pytest.mark.sample("sglang-verl_fsdp2_qwen3_moe")
def test_a_trainers_save(engine, name, tmp_path):
    save = saves.unpack(name, tmp_path)
    reshard.convert(save.source, tmp_path / "out", "hf", **save.options)
    assert_matches(engine, tmp_path / "out", save.twin)


@pytest.mark.parametrize("name", ["nanotron_llama_tp2", "nanotron_qwen2_tp2"])
@pytest.mark.sample("sglang-nanotron_llama_tp2")
def test_nanotrons_save(engine, name, tmp_path):
    folder = golden.unpack(name, tmp_path)
    reshard.convert(folder / "nanotron", tmp_path / "out", "hf")
    assert_matches(engine, tmp_path / "out", folder / "hf")


@pytest.mark.parametrize("name", RELEASES)
@pytest.mark.sample("vllm-modelopt_nvfp4")
def test_dtype_like_gives_the_releases_form(engine, name, tmp_path):
    folder = forms.unpack(name, tmp_path)
    control = engine.judge(folder / "quantised", against=folder / "hf", tolerance=1e-2)  # hf/ is rounded to bf16
    assert control.outcome == MATCHES, control
    reshard.convert(
        folder / "bf16", tmp_path / "out", "hf", like=folder / "quantised", dtype="like", loader=engine.name
    )
    reshard.convert(tmp_path / "out", tmp_path / "plain", "hf", dtype="fp32")
    assert_matches(engine, tmp_path / "out", tmp_path / "plain")
