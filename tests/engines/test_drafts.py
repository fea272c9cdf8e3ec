"""The engines draft with the MTP layers of MiMo, EXAONE and Qwen4, and compute what the peers' own layers did."""

import pytest
from safetensors.torch import load_file

import reshard
from tests.engines import models, mtp_layers
from tests.engines.verdict import LOADS
from tests.support import peers, weights

# The engine that can run each save's layer, and the options of its export.
JUDGED = {
    "bridge_exaone_moe": ("vllm", {}),
    "bridge_mimo_v2_flash": ("vllm", {"layers": "0-2"}),  # vLLM reads only the first MTP layer
    "swift_qwen4_exp": ("sglang", {}),
}
SWAPS = {
    "bridge_exaone_moe": ("mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight"),
    "bridge_mimo_v2_flash": ("model.mtp.layers.0.enorm.weight", "model.mtp.layers.0.hnorm.weight"),
    "swift_qwen4_exp": ("mtp.fc_embedding.weight", "mtp.fc_hidden.weight"),
}


def exported(name, folder, **options):
    """The export of a peer's save, and the record of its MTP layer. Only ms-swift's save needs a config."""
    saved = peers.unpack(f"mtp/{name}", folder)
    like = saved / "hf" if peers.loader(name) == "swift" else None
    reshard.convert(saved / "torch_dist", folder / "out", "hf", like=like, **options)
    return folder / "out", load_file(saved / "mtp.safetensors")


def suit_the_engines(out):
    """Change the keys that the engines read otherwise than transformers, or take no tiny value of."""
    config = weights.config(out)
    if "sliding_window_size" in config:  # vLLM counts the token itself in this window
        config["sliding_window_size"] += 1
    if "text_config" in config:
        config["text_config"]["indexer_budget"] = 1024
        config["vision_config"]["deepstack_visual_indexes"] = []
    weights.edit_config(out, **config)


@pytest.mark.parametrize(("name", "engine"), [(name, JUDGED[name][0]) for name in JUDGED], indirect=["engine"])
@pytest.mark.sample("bridge_exaone_moe-vllm")
def test_the_draft_model_computes_what_the_peers_layer_did(name, engine, tmp_path):
    out, recorded = exported(name, tmp_path, **JUDGED[name][1])
    suit_the_engines(out)
    assert engine.draft_error(out, recorded) < 1e-5

    one, other = SWAPS[name]
    weights.edit(out, lambda tensors: tensors.update({one: tensors[other], other: tensors[one]}))
    assert engine.draft_error(out, recorded) > 0.1


def test_vllm_computes_a_full_layer_otherwise_than_bridge(vllm, tmp_path):
    """So the difference named mtp_attention is real."""
    out, recorded = exported("bridge_exaone_moe_full", tmp_path, accept=["mtp_attention"])
    assert vllm.draft_error(out, recorded) > 0.1


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "int4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("family", ["exaone_moe", "mimo_v2_flash", "qwen4_exp", "qwen4_moe"])
@pytest.mark.sample("sglang-mimo_v2_flash-fp8")
def test_the_draft_model_loads_strictly(engine, family, dtype, tmp_path):
    twin = models.save(tmp_path / "twin", family)
    weights.edit(twin, lambda tensors: tensors.update(mtp_layers.made_from(tensors, family)))
    reshard.convert(twin, tmp_path / "out", "hf", dtype=dtype, loader=engine.name)
    verdict = engine.load_parts(tmp_path / "out", **models.options(family, engine.name, tmp_path / "out"))
    assert verdict.outcome == LOADS, verdict
    assert " and " in verdict.model  # the draft model's class
