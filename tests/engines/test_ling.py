"""Ling in the engines. The matrix cannot have it, since its config class is code that comes with the model."""

import json

import pytest

import reshard
from reshard.engines import SGLANG
from tests.engines import reference
from tests.engines.verdict import LOADS, MATCHES, WRONG
from tests.support import golden, peers, weights

# It has no defaults, so an engine finds only the keys that the export has.
CONFIG_CLASS = """
from transformers import PreTrainedConfig

class Bare(PreTrainedConfig):
    rope_parameters: dict | None = None
    head_dim: int | None = None
"""
SAVES = {
    "Ling 1": "generations/swift_ling1",
    "Ling 2": "frontier/swift_bailing_moe",
    "Ling 2 with a made config": "frontier/bridge_bailing_moe_v2",
}


def judged(engine, name, folder, monkeypatch, without=None):
    """The verdict on the export of a peer's save, against the logits that were recorded with it."""
    saved = golden.unpack(name, folder)
    like = None if "bridge" in name else saved / "hf"
    out = folder / "out"
    reshard.convert(saved / "torch_dist", out, "hf", like=like, mtp="drop", loader=engine.name)
    (out / "bare.py").write_text(CONFIG_CLASS)
    config = {key: value for key, value in weights.config(out).items() if key != without}
    (out / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "bare.Bare"}}))
    recorded = weights.load(saved)
    monkeypatch.setattr(reference, "PROMPT", recorded["input_ids"][0].tolist())
    right = recorded["logits"][0]
    if engine.name == SGLANG and config["architectures"] == ["BailingMoeV2ForCausalLM"]:
        # It leaves this factor to the experts' GPU kernel, so on a CPU nothing applies it.
        right = reference.forward(peers.model(weights.edit_config(saved / "hf", routed_scaling_factor=1.0)))
    return engine.judge(out, against=right, trust_remote_code=True)


@pytest.mark.parametrize("model", SAVES)
@pytest.mark.sample("vllm-Ling 2", "sglang-Ling 2 with a made config")
def test_an_export_gives_the_recorded_logits(model, engine, tmp_path, monkeypatch):
    verdict = judged(engine, SAVES[model], tmp_path, monkeypatch)
    assert verdict.outcome == MATCHES, verdict


@pytest.mark.sample("sglang")
def test_without_rotary_dim_it_is_another_model(engine, tmp_path, monkeypatch):
    assert judged(engine, SAVES["Ling 2"], tmp_path, monkeypatch, without="rotary_dim").outcome == WRONG


@pytest.mark.sample("sglang")
def test_ling_2_5_loads(engine, tmp_path, monkeypatch):
    """Neither engine runs its attention on a CPU."""
    verdict = judged(engine, "frontier/swift_bailing_hybrid", tmp_path, monkeypatch)
    assert verdict.outcome == LOADS, verdict
