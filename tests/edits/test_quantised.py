"""--layers and --vocab-size with a quantised source, or with --dtype like."""

import json

import pytest
import torch

import reshard
from reshard import InputError
from tests.edits.helpers import cut
from tests.encodings import forms
from tests.formats.trainers import saves
from tests.support import peers, weights

SIDE_FILE = "hf_quant_config.json"


def declared(folder):
    side_file = weights.config(folder, SIDE_FILE) if (folder / SIDE_FILE).exists() else None
    return weights.config(folder), side_file


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("name", [name for name in forms.NAMES if name != "ct_fp8_block"])  # that has one layer
def test_like_follows_the_layer_that_is_kept(name, layer, tmp_path):
    folder = forms.unpack(name, tmp_path)
    like = {"dtype": "like", "like": folder / "quantised"}
    # No engine can start gpt-oss at layer 1, and another loader would misread the experts of the other two.
    loader = {"mxfp4_gpt_oss": "transformers", "ct_mxfp4": "vllm", "ct_nvfp4": "vllm"}.get(name)
    reshard.convert(folder / "bf16", tmp_path / "whole", "hf", **like, loader=loader)
    kept = {"layers": [layer], "loader": loader}
    reshard.convert(folder / "bf16", tmp_path / "out", "hf", **kept, **like)
    reshard.convert(folder / "quantised", tmp_path / "wanted", "hf", **kept)
    weights.assert_same(tmp_path / "out", cut(weights.load(tmp_path / "whole"), [layer]))
    if (name, layer) not in (("ct_int4", 0), ("int4_kimi", 0)):  # nothing there is quantised
        assert declared(tmp_path / "out") == declared(tmp_path / "wanted")
    assert (tmp_path / "out" / SIDE_FILE).exists() == ("modelopt" in name)


@pytest.mark.parametrize("rows", [-1, 40])
def test_like_with_other_rows_and_a_module_kept_plain(rows, tmp_path):
    folder = forms.unpack("modelopt_nvfp4", tmp_path)
    rows += weights.config(folder / "bf16")["vocab_size"]
    edits = {"layers": "1", "vocab_size": rows}
    like = {"dtype": "like", "like": folder / "quantised", "keep_plain": "layers.0.self_attn.o_proj"}
    reshard.convert(folder / "bf16", tmp_path / "out", "hf", **edits, **like)
    reshard.convert(folder / "quantised", tmp_path / "wanted", "hf", **edits)
    found, wanted = weights.load(tmp_path / "out"), weights.load(tmp_path / "wanted")
    assert [key for key in found if "o_proj" in key] == ["model.layers.0.self_attn.o_proj.weight"]
    weights.assert_same(*({key: side[key] for key in side if "o_proj" not in key} for side in (found, wanted)))
    config, side_file = declared(tmp_path / "out")
    listed = ["lm_head", "model.embed_tokens", "model.layers.0.mlp.gate", "model.layers.0.self_attn.o_proj"]
    assert config["quantization_config"]["ignore"] == side_file["quantization"]["exclude_modules"] == listed


def with_lists(folder, listed):
    """A release as older ModelOpt wrote it, which only its side file declares."""
    release = weights.edit_config(forms.unpack("modelopt_fp8", folder) / "quantised", quantization_config=...)
    document = weights.config(release, SIDE_FILE)
    document["quantization"]["exclude_modules"] = listed
    (release / SIDE_FILE).write_text(json.dumps(document))
    return release


def test_the_side_files_list_is_renumbered(tmp_path):
    unchanged = ["lm_head", "model.layers.*.a", r"re:.*layers\.[0-9]+\.a", "*.experts.1.a", "visual.layers.1.a"]
    release = with_lists(tmp_path, [*unchanged, "model.layers.0.b", "model.layers.1.c*", "model.layers.1*"])
    reshard.convert(release, tmp_path / "out", "hf", layers="1")
    found = weights.config(tmp_path / "out", SIDE_FILE)["quantization"]["exclude_modules"]
    assert found == [*unchanged, "model.layers.0.c*", "model.layers.0.*"]


@pytest.mark.parametrize("pattern", [r"re:.*layers\.[0-3]\.a", r"re:.*layers\.\d\.a", "model.layers.?.a", "*.1.mlp"])
def test_a_pattern_over_numbers_is_refused(pattern, tmp_path):
    with pytest.raises(InputError, match="cannot renumber"):
        reshard.plan(with_lists(tmp_path, [pattern]), "hf", layers="1")


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_an_mtp_layers_activation_scales_go_with_it(family, tmp_path):
    if family == "qwen3_next":  # whose keys count MTP layers from 0
        source = peers.unpack("bridge_qwen3_next", tmp_path) / "hf"
    else:
        source = saves.field("mtp_stale_copies", tmp_path) / "in"
    plain, release = tmp_path / "plain", tmp_path / "release"
    reshard.convert(source, plain, "hf", mtp="refresh")
    reshard.convert(plain, release, "hf", dtype="fp8")

    def add_scales(tensors):
        for number, key in enumerate([key for key in tensors if key.endswith(".weight_scale_inv")]):
            tensors[key.replace("weight_scale_inv", "input_scale")] = torch.tensor(1.0 + number)

    weights.edit(release, add_scales)
    count = reshard.inspect(plain).layers
    like = {"dtype": "like", "like": release}
    reshard.convert(plain, tmp_path / "no-mtp", "hf", mtp="drop")
    reshard.convert(tmp_path / "no-mtp", tmp_path / "lacking", "hf", **like)
    weights.assert_same(tmp_path / "lacking", cut(weights.load(release), range(count)))
    for kept in ([count - 1], [count - 1, count]):
        wanted = cut(weights.load(release), kept)
        if count in kept:
            wanted |= {key: value for key, value in weights.load(release).items() if key.startswith("mtp.")}
        for name, (folder, options) in {"own": (release, {}), "like": (plain, like)}.items():
            reshard.convert(folder, tmp_path / f"{name}{len(kept)}", "hf", layers=kept, **options)
            weights.assert_same(tmp_path / f"{name}{len(kept)}", wanted)
