"""The forward check and eval, with a nanotron checkpoint on either side."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

from reshard.api._sides import side_of
from reshard.errors import InputError
from reshard.forward.driver.check import check
from reshard.forward.driver.data import parse
from reshard.forward.driver.evaluate import Settings, evaluate
from reshard.forward.driver.local import LocalGroup
from reshard.sources.open import SourceSpec
from tests.formats.nanotron.helpers import GOLDENS, convert, edit_json, edit_shard, save_tiny, shard, unpack

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def group():
    with LocalGroup() as ranks:
        yield ranks


def side(path):
    return side_of(SourceSpec(path).open())


def first_mismatch(group, a, b):
    result = check(group, a, b, "fp32", None, lambda text: None)
    found = result["first_mismatch"]
    assert result["ok"] is (found is None)
    return found and (found["layer"], found["module"], found["expert"])


@pytest.mark.parametrize("name", GOLDENS)
def test_eval_gives_the_loss_of_the_recorded_logits(name, group, tmp_path):
    golden = unpack(name, tmp_path)
    expected = load_file(golden / "expected.safetensors")
    ids, saved = expected["input_ids"], side(golden / "nanotron")
    wanted = torch.nn.functional.cross_entropy(expected["logits"][:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    documents = parse("".join(f'{{"input_ids": {row}}}\n' for row in ids.tolist()).encode(), "data.jsonl")
    result = evaluate(group, saved, documents, Settings(saved.layout), lambda text: None)
    assert (result.tokens, result.loss) == (30, pytest.approx(float(wanted), abs=1e-5))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {}),
        ("qwen2", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        ("qwen2_moe", {"moe_intermediate_size": 48, "mlp_only_layers": [0]}),
    ],
)
def test_our_output_passes(family, changes, group, tmp_path):
    source = save_tiny(tmp_path / "hf", family, **changes)
    written = convert(source, tmp_path / "out", "nanotron", tp=4, pp=2, rope_interleaved=True)
    assert first_mismatch(group, side(source), side(written)) is None


@pytest.mark.parametrize("name", ["llama_tp2", "llama_tp2_interleaved"])
def test_a_wrong_rope_order_is_noticed_and_the_users_word_is_heeded(name, group, tmp_path):
    golden, interleaved = unpack(name, tmp_path), "interleaved" in name
    edit_json(golden / "nanotron/model_config.json", rope_interleaved=not interleaved)
    saved, twin = side(golden / "nanotron"), side(golden / "hf")
    assert first_mismatch(group, twin, saved) == (0, "attention", None)
    assert first_mismatch(group, dataclasses.replace(saved, rope_interleaved=interleaved), twin) is None


def test_swapped_experts_are_noticed(group, tmp_path):
    golden = unpack("qwen2moe_tp1", tmp_path)
    path = golden / "nanotron/model/model/decoder/1/pp_block/mlp/experts/model_merged_down_proj.safetensors"
    edit_shard(path, lambda data: data[[0, 1, 3, 2]])
    layer, _, expert = first_mismatch(group, side(golden / "hf"), side(golden / "nanotron"))
    assert (layer, expert) == (1, 2)


def test_the_loader_goes_by_nanotrons_files_and_not_by_what_the_converter_made_of_them(group, tmp_path):
    golden = unpack("llama_tp2", tmp_path)
    saved, twin = side(golden / "nanotron"), side(golden / "hf")
    edit_json(golden / "nanotron/model_config.json", rope_theta=10000.0)
    assert first_mismatch(group, twin, saved) == (0, "attention", None)
    (golden / "nanotron" / shard(1)).unlink()
    with pytest.raises(InputError, match="do not cover it once"):
        first_mismatch(group, twin, saved)
