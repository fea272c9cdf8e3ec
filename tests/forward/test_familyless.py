"""A Megatron model with no family runs from its saved arguments."""

import json

import pytest
import torch
from safetensors.torch import load_file

from reshard.forward.driver.data import parse
from reshard.forward.driver.evaluate import Settings, evaluate
from tests.forward.helpers import Limited, convert, edit, edit_rank, located, open_side
from tests.support import golden

pytestmark = pytest.mark.slow


def case(name, tmp_path):
    return golden.unpack(f"settings/{name}", tmp_path) / "ckpt"


@pytest.mark.parametrize("name", ["megatron_gpt_defaults", "megatron_no_family"])
def test_it_passes_at_tp2_and_has_the_loss_that_megatron_gave(name, run, group, tmp_path):
    source = case(name, tmp_path)
    target = convert(source, tmp_path / "out", "megatron-legacy", tp=2, layer_spec="local")
    for ranks in (group, Limited(group, cpus=1 / 8)):
        result = run(source, target, on=ranks)
        assert located(result) is None and result["whole_model"]["all"]["max_error"] < 1e-4
    expected, side = load_file(source.parent / "expected.safetensors"), open_side(target)
    ids, logits = expected["input_ids"][0], expected["logits"][0, :-1, :120]
    documents = parse(json.dumps({"input_ids": ids.tolist()}).encode(), "data.jsonl")
    wanted = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    assert evaluate(group, side, documents, Settings(side.layout), print).loss == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("key", "place"),
    [
        ("embedding.position_embeddings.weight", (None, "embedding", None)),
        ("decoder.layers.1.pre_mlp_layernorm.bias", (1, "mlp_norm", None)),
        ("decoder.layers.0.mlp.linear_fc1.bias", (0, "mlp", None)),
        ("decoder.final_layernorm.bias", (None, "final_norm", None)),
    ],
)
def test_a_planted_fault_is_located(key, place, run, tmp_path):
    source = case("megatron_gpt_defaults", tmp_path)
    target = convert(source, tmp_path / "out", "megatron-legacy", layer_spec="local")
    edit_rank(target, "00", lambda model: model[key][-1:].add_(1))
    assert located(run(source, target)) == place


def test_an_export_of_zero_centred_norms_passes_only_with_one_added(run, tmp_path):
    source = case("layernorm_1p", tmp_path)
    export = convert(source, tmp_path / "hf", "hf")
    assert located(run(source, export)) is None
    edit(export, lambda tensors: tensors["model.layers.1.input_layernorm.weight"].sub_(1))
    assert located(run(source, export)) == (1, "attention_norm", None)
