"""Each direction on its own, against what real nanotron saved and computed."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import reshard
from tests.formats.nanotron.helpers import GOLDENS, contents, convert, differing, identical, shards, unpack


def logit_error(model_folder, golden):
    expected = load_file(golden / "expected.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    with torch.no_grad():
        return float((model(expected["input_ids"]).logits - expected["logits"]).abs().max())


def as_saved(golden):
    layout = json.loads((golden / "about.json").read_text())["layout"]
    return {key: layout[key] for key in ("tp", "pp", "rope_interleaved")}


@pytest.mark.parametrize("name", GOLDENS)
def test_export_equals_the_twin_and_gives_the_recorded_logits(name, tmp_path):
    golden = unpack(name, tmp_path)
    exported = convert(golden / "nanotron", tmp_path / "hf", "hf")
    assert differing(exported, golden / "hf") == []
    assert logit_error(exported, golden) < 1e-4


@pytest.mark.parametrize("name", GOLDENS)
def test_import_equals_nanotrons_own_shards(name, tmp_path):
    golden = unpack(name, tmp_path)
    imported = convert(golden / "hf", tmp_path / "ours", "nanotron", **as_saved(golden))
    ours, theirs = shards(imported), shards(golden / "nanotron")
    assert ours.keys() == theirs.keys()
    for path, (data, record) in theirs.items():
        assert identical(ours[path][0], data, by_value="/router/" in path), path
        assert ours[path][1] == {key: re.sub(r"np\.int64\((\d+)\)", r"\1", text) for key, text in record.items()}
    written, saved = (json.loads((f / "model_config.json").read_text()) for f in (imported, golden / "nanotron"))
    saved = {"rope_interleaved": True, "rope_theta": 10000.0} | saved  # what 0.4 does without a key
    assert (written.pop("moe_config", None) or {}).items() <= (saved.get("moe_config") or {}).items()
    assert written.items() <= saved.items()


@pytest.mark.parametrize("name", ["llama_tp2_interleaved", "llama_tp2pp2_tied_v04", "qwen2_tp2"])
def test_the_wrong_rope_order_shows_in_the_logits(name, tmp_path):
    golden = unpack(name, tmp_path)
    wrong = not as_saved(golden)["rope_interleaved"]
    result = reshard.convert(golden / "nanotron", tmp_path / "hf", "hf", executor="local", rope_interleaved=wrong)
    assert any("means the opposite" in warning for warning in result.warnings)
    assert {name.split(".")[-2] for name in differing(tmp_path / "hf", golden / "hf")} == {"q_proj", "k_proj"}
    assert logit_error(tmp_path / "hf", golden) > 0.5


@pytest.mark.parametrize(
    ("name", "to", "layout"),
    [
        ("llama_tp2_interleaved", "megatron-legacy", {"tp": 4, "pp": 2}),
        ("llama_tp2pp2_tied_v04", "megatron", {"pp": 2}),
        ("qwen2_tp2", "megatron", {"tp": 2}),
        ("qwen2moe_tp1", "megatron-legacy", {"tp": 2, "ep": 2}),
        ("qwen2moe_tp1", "megatron", {"ep": 2}),
    ],
)
def test_straight_to_and_from_megatron(name, to, layout, tmp_path):
    golden = unpack(name, tmp_path)
    megatron = convert(golden / "nanotron", tmp_path / "megatron", to, **layout)
    assert differing(convert(megatron, tmp_path / "hf", "hf"), golden / "hf") == []
    ours = shards(convert(megatron, tmp_path / "back", "nanotron", **as_saved(golden)))
    theirs = shards(golden / "nanotron")
    assert ours.keys() == theirs.keys()
    assert all(identical(ours[path][0], data) for path, (data, _) in theirs.items())


def test_resharding_gives_what_nanotron_saved_at_the_other_tp(tmp_path):
    one, two = (unpack(name, tmp_path) / "nanotron" for name in ("llama_tp1", "llama_tp2"))
    ours, theirs = shards(convert(one, tmp_path / "ours", "nanotron", tp=2)), shards(two)
    assert ours.keys() == theirs.keys()
    assert all(identical(ours[path][0], data) for path, (data, _) in theirs.items())


def test_inspect_reports_the_layout_and_the_rope_order(tmp_path):
    found = reshard.inspect(unpack("llama_tp2pp2_tied_v04", tmp_path) / "nanotron")
    assert (found.format, found.family, found.details) == ("nanotron", "llama", {"rope_interleaved": "true"})
    assert (found.layout["tp"], found.layout["pp"], found.layout["pipeline_layout"]) == (2, 2, "Et*3|tL")
    assert not any("rope_interleaved" in warning for warning in found.warnings)  # version 1.2 decides it


def test_optimizer_and_rng_files_are_dropped_unopened(tmp_path):
    golden = unpack("llama_tp2_optimizer", tmp_path)
    for path in (golden / "nanotron").rglob("*.pt"):
        path.write_bytes(b"no reader could make sense of this")
    result = reshard.convert(golden / "nanotron", tmp_path / "hf", "hf", executor="local")
    assert result.dropped == {"optimizer state": 3, "RNG state, FP8 history and other run state": 4}
    assert set(contents(tmp_path / "hf")) == {"config.json", "model.safetensors"}
