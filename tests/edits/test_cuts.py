"""In transformers, each layer that --layers keeps computes what it did in the whole model, or the cut is refused."""

import inspect

import pytest
import torch

import reshard
from reshard import InputError
from reshard.edits import layers as layers_edit
from tests.edits import helpers
from tests.support import peers, tiny, weights

IDS = torch.arange(3, 51)[None]  # longer than any window, and than an indexer's choice


def streams(folder, given=None):
    """The residual stream as it enters each layer, and as it leaves. `given` replaces what enters."""
    decoder = peers.model(folder).get_decoder()
    decoder = getattr(decoder, "model", decoder)
    entering = []
    leaving = []

    def before(module, args):
        entering.append(args[0].clone())
        return (given[len(entering) - 1].clone(), *args[1:]) if given else None

    def after(module, args, output):
        leaving.append(output[0] if isinstance(output, tuple) else output)

    for layer in decoder.layers:
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after)
    image = {}
    if "deepstack_visual_embeds" in inspect.signature(decoder.forward).parameters:
        features = [torch.full((4, decoder.config.hidden_size), size) for size in (1.0, 2.0)]
        image = {"visual_pos_masks": IDS < 7, "deepstack_visual_embeds": features}
        decoder.norm.register_forward_pre_hook(lambda module, args: entering.append(args[0]))
    with torch.no_grad():
        decoder(input_ids=IDS, use_cache=False, **image)
    # Those features are added between the layers.
    return entering, entering[1:] if image else leaving


def changed_layers(whole, target, kept):
    entering, leaving = whole
    _, found = streams(target, [entering[old] for old in kept])
    return [old for old, ours in zip(kept, found, strict=True) if not torch.allclose(ours, leaving[old], atol=1e-5)]


@pytest.mark.parametrize("name", helpers.MODELS)
@pytest.mark.sample(
    "llama",
    "qwen3",
    "qwen3_moe",
    "deepseek_v3",
    "internvl",
    "qwen3_vl_moe",
    "bridge_qwen3_5_moe",
    "bridge_minimax_m2",
    "bridge_glm_moe_dsa",
    "bridge_qwen3_5",
    "bridge_mimo_v2_flash",
    "bridge_glm4_moe_lite",
    "bridge_exaone_moe",
    "bridge_beam",
)
def test_each_kept_layer_computes_what_it_did(name, tmp_path):
    source = helpers.save(name, tmp_path)
    whole = streams(source)
    every = range(reshard.inspect(source).layers)
    cuts = [[old for old in every if old != left] for left in every] + [[0], [every[-1]]]
    done = 0
    for number, kept in enumerate(cuts):
        try:
            reshard.convert(source, tmp_path / str(number), "hf", layers=kept, verify="none", loader="transformers")
        except InputError as error:
            assert "--layers" in str(error)
            continue
        assert changed_layers(whole, tmp_path / str(number), kept) == [], kept
        done += 1
    assert bool(done) == (name not in helpers.NEVER_CUT)


@pytest.mark.parametrize(
    ("name", "kept", "words"),
    [
        ("bridge_beam", [1], "scaled by its depth"),
        ("qwen3_vl", [0, 2, 3], "deepstack"),
        ("qwen3_vl_moe", [1, 2], "deepstack"),
        ("bridge_glm_moe_dsa", [0, 2], "Layer 2 reuses what layer 1 computes"),
    ],
)
def test_a_refused_cut_would_have_changed_a_layer(name, kept, words, tmp_path, monkeypatch):
    source = helpers.save(name, tmp_path)
    with pytest.raises(InputError, match=words):
        reshard.convert(source, tmp_path / "out", "hf", layers=kept)
    monkeypatch.setattr(layers_edit, "_require_same_numbers", lambda *_: None)
    monkeypatch.setattr(layers_edit, "_require_leaders", lambda *_: None)
    reshard.convert(source, tmp_path / "out", "hf", layers=kept)
    assert changed_layers(streams(source), tmp_path / "out", kept)


@pytest.mark.parametrize(
    ("architecture", "names"),
    [("LlamaForCausalLM", ["acme_gains", "acme_layers"]), ("Acme", ["acme_gains", "acme_layers", "auto_map"])],
)
def test_unknown_keys_that_the_models_own_code_may_read_must_be_accepted(architecture, names, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama", num_hidden_layers=4)
    own = {"auto_map": {"AutoModelForCausalLM": f"modeling.{architecture}"}, "architectures": [architecture]}
    weights.edit_config(source, acme_gains=[1, 2, 3, 4], acme_layers=[1], **own)
    with pytest.raises(InputError, match="--accept acme_gains --accept acme_layers"):
        reshard.convert(source, tmp_path / "out", "hf", layers="0,2")
    assert reshard.convert(source, tmp_path / "out", "hf", layers="0,2", accept=names).accepted == names
