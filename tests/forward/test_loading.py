"""Damage that the frameworks' loaders would pass over in silence. Sides are opened first, and damaged afterwards."""

import dataclasses
import os
import pickle

import pytest
import torch

import reshard
from reshard.errors import InputError
from reshard.forward.driver import tolerance
from tests.forward.helpers import Limited, convert, edit, edit_rank, located, open_side
from tests.support import golden, tiny

pytestmark = pytest.mark.slow
FC2 = "decoder.layers.mlp.experts.experts.linear_fc2.weight"
NORM = "decoder.layers.1.pre_mlp_layernorm.weight"
TABLE = "embedding.word_embeddings.weight"


@pytest.fixture
def root(tmp_path):
    return golden.unpack("mixtral_tp2ep2", tmp_path)


def edit_index(folder, change):
    (path,) = folder.glob("*/.metadata")
    index = pickle.loads(path.read_bytes())
    change(index)
    path.write_bytes(pickle.dumps(index))


def drop(index, word):
    index.state_dict_metadata.pop(next(key for key in index.state_dict_metadata if word in key))


def shorten_vocabulary(index):
    table = index.state_dict_metadata["output_layer.weight"]
    table.size, table.chunks = torch.Size([256, 24]), [chunk for chunk in table.chunks if chunk.offsets[0] == 0]


def add_key(index):
    index.state_dict_metadata["decoder.adapter.weight"] = dataclasses.replace(index.state_dict_metadata[FC2], chunks=[])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda index: drop(index, "router.weight"), "router.weight' is missing"),
        (lambda index: drop(index, "linear_proj._extra_state"), "_extra_state"),
        (lambda index: index.state_dict_metadata[FC2].chunks.pop(), "give 0 of the 480 elements"),
        (shorten_vocabulary, "[256, 24], not [301, 24]"),
        (add_key, "no place for 'decoder.adapter.weight'"),
    ],
)
def test_a_damaged_index_fails(change, words, root, run):
    side = open_side(root / "torch_dist")
    edit_index(root / "torch_dist", change)
    result = run(root / "hf", side)
    assert located(result)[1] == "load"
    assert words in result["first_mismatch"]["message"]


def test_megatrons_own_loader_has_the_last_word(root, run):
    side = open_side(root / "torch_dist")
    (marker,) = (root / "torch_dist").glob("*/metadata.json")
    marker.write_text('{"sharded_backend": "torch_dist", "unknown": 1}')
    result = run(root / "hf", side)
    assert located(result) == (None, "load", None)
    assert "Megatron's loader fails" in result["first_mismatch"]["message"]


def test_a_target_without_a_common_state_fails(root, run):
    """Megatron reads that before any tensor."""
    next((root / "torch_dist").glob("*/common.pt")).unlink()
    side = open_side(root / "torch_dist", like=root / "hf")
    assert "common.pt, which is missing" in run(root / "hf", side)["first_mismatch"]["message"]


def test_a_chunk_that_only_torch_refuses_fails_in_its_layer(root, run):
    """The zip's directory is at a chunk's end, where reshard's own reader never looks."""
    side = open_side(root / "torch_dist")
    (index,) = (root / "torch_dist").glob("*/.metadata")
    places = pickle.loads(index.read_bytes()).storage_data
    place = next(place for item, place in places.items() if item.fqn == FC2 and item.offset[:2] == (1, 2))
    with open(index.parent / place.relative_path, "r+b") as file:
        file.seek(place.offset + place.length - 22)
        file.write(bytes(22))
    result = run(root / "hf", side)
    assert located(result)[:2] == (1, "load")
    assert "Megatron's loader fails" in result["first_mismatch"]["message"]
    assert result["whole_model"] is None


@pytest.mark.parametrize(
    ("change", "where", "words"),
    [
        (lambda model: model.pop(NORM), (1, "load", None), "lacks"),
        (lambda model: model.update({NORM: model[NORM][1:]}), (1, "load", None), "[23], not [24]"),
        (lambda model: model.update(stray=model[NORM]), (None, "load", None), "stray"),
        (lambda model: model.pop("output_layer._extra_state"), (None, "load", None), "_extra_state"),
        (lambda model: model[NORM].mul_(1.01), (1, "mlp_norm", None), "Layer 1"),
        (lambda model: model["embedding.word_embeddings.weight"][40].neg_(), (None, "embedding", None), "token 296"),
        (lambda model: model["output_layer.weight"][3].mul_(1.01), (None, "output", None), "token 259"),
        (lambda model: model["output_layer.weight"][-1].fill_(torch.nan), (None, "weights", None), "NaN"),
    ],
)
def test_one_damaged_rank_file_fails(change, where, words, root, run):
    side = open_side(root / "legacy")
    edit_rank(root / "legacy", "01_000", change)
    result = run(root / "hf", side)
    assert located(result) == where
    assert words in result["first_mismatch"]["message"]


def test_another_ep_ranks_copy_of_a_dense_weight_is_located_by_the_bytes_check(root, run):
    side = open_side(root / "legacy")
    edit_rank(root / "legacy", "01_001", lambda model: model[NORM].mul_(1.01))
    result = reshard.verify(root / "hf", root / "legacy", level="forward", executor="local")
    assert (result.ok, result.first_mismatch["tensor"]) == (False, "layers.1.mlp_norm")
    assert "mp_rank_01_001" in result.first_mismatch["message"]
    edit_rank(root / "legacy", "01_001", lambda model: model.pop(NORM))
    assert located(run(root / "hf", side)) == (1, "load", None)


@pytest.mark.parametrize(("layout", "rank"), [({"tp": 2}, "01"), ({"tp": 4, "ep": 2}, "02_000")])
@pytest.mark.sample("layout0-01")
def test_each_tp_ranks_copy_of_an_expert_is_probed(layout, rank, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "glm4_moe", num_attention_heads=4, num_key_value_heads=4)
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    edit(source, lambda tensors: tensors[bias][1].fill_(-9))  # so that no token chooses this expert
    side = open_side(convert(source, tmp_path / "out", "megatron-legacy", etp=1, **layout))
    name = "decoder.layers.1.mlp.experts.{}"
    spellings = name.format("linear_fc2.weight1"), name.format("local_experts.1.linear_fc2.weight")
    edit_rank(tmp_path / "out", rank, lambda model: next(model[key] for key in spellings if key in model).neg_())
    assert located(run(source, side)) == (1, "expert", 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.pop(TABLE), f"lacks 'model/{TABLE}'"),
        (lambda model: model[TABLE][7].neg_(), "copies of one weight"),
        (lambda model: model.pop("mtp.layers.0.eh_proj._extra_state"), "eh_proj._extra_state"),
    ],
)
def test_the_stage_of_the_mtp_layers_needs_its_embedding_and_its_states(change, words, run, tmp_path):
    source = golden.unpack("peer_swift_deepseek_v3_mtp_ep2", tmp_path) / "hf"
    side = open_side(convert(source, tmp_path / "out", "megatron-legacy", pp=2, layer_spec="local"))
    edit_rank(tmp_path / "out", "00_001", change)
    result = run(source, side)
    assert (located(result), result["mismatch_count"]) == ((None, "load", None), 1)
    assert words in result["first_mismatch"]["message"]


def test_a_smaller_layout_still_compares_the_tp_ranks_copies(root, run, group):
    side = open_side(root / "legacy")
    edit_rank(root / "legacy", "01_000", lambda model: model[NORM].mul_(1.01))
    result = run(root / "hf", side, on=Limited(group, cpus=1 / 8))
    assert located(result) == (1, "load", None)
    assert "copies of one weight" in result["first_mismatch"]["message"]


def test_the_other_specs_name_for_a_norm_is_checked_too(root, run, tmp_path):
    side = open_side(convert(root / "hf", tmp_path / "both"))

    def misdirect(index):
        for place in [place for place in index.storage_data if place.fqn == "decoder.layers.pre_mlp_layernorm.weight"]:
            wrong = dataclasses.replace(place, fqn="decoder.layers.self_attention.linear_qkv.layer_norm_weight")
            index.storage_data[place] = index.storage_data[wrong]

    edit_index(tmp_path / "both", misdirect)
    assert "under the two layer specs" in run(root / "hf", side)["first_mismatch"]["message"]


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_a_pickle_runs(root, run, tmp_path):
    sides = [open_side(root / form) for form in ("torch_dist", "legacy")]
    trap = Trap(tmp_path / "sprung")
    edit_index(root / "torch_dist", lambda index: setattr(index, "planner_data", trap))
    torch.save({"args": trap}, next((root / "torch_dist").glob("*/common.pt")))
    edit_rank(root / "legacy", "00_000", lambda model: model.update({"output_layer._extra_state": trap}))
    assert located(run(*sides)) is None
    assert not (tmp_path / "sprung").exists()


def test_odd_values_are_flagged_even_when_both_sides_have_them(run, tmp_path):
    def spoil(tensors):
        tensors["model.layers.0.block_sparse_moe.experts.2.w2.weight"].zero_()
        tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] = 1e6

    source = edit(tiny.save(tmp_path / "hf", "mixtral"), spoil)
    result = run(source, convert(source, tmp_path / "out"))
    flags = {(flag["side"], flag["kind"], flag["layer"], flag["expert"]) for flag in result["flags"]}
    assert flags == {(side, *odd) for side in ("reference", "target") for odd in (("zero", 0, 2), ("large", 1, None))}
    assert result["ok"]
    assert any(line.startswith("All zero in the target") for line in result["summary"])

    edit(source, lambda tensors: tensors["model.layers.1.block_sparse_moe.experts.3.w1.weight"][0].fill_(torch.nan))
    result = run(source, convert(source, tmp_path / "nan"))
    assert located(result) == (1, "expert", 3)
    assert ("not finite", 1, 3) in {(flag["kind"], flag["layer"], flag["expert"]) for flag in result["flags"]}


def test_the_whole_model_check_fails_on_its_own(run, tmp_path, monkeypatch):
    source = tiny.save(tmp_path / "a", "llama")
    other = edit(tiny.save(tmp_path / "b", "llama"), lambda tensors: tensors["model.norm.weight"].mul_(1.01))
    monkeypatch.setattr(tolerance.Measure, "ok", True)
    assert located(run(source, other)) == (None, "logits", None)


def test_different_architectures_are_a_difference(run, tmp_path):
    result = run(tiny.save(tmp_path / "a", "llama"), tiny.save(tmp_path / "b", "llama", num_hidden_layers=3))
    assert located(result) == (None, "architecture", None)
    assert "layers: 2 in the reference, 3 in the target" in result["first_mismatch"]["message"]


def test_a_format_without_a_runner_is_refused(root, run):
    with pytest.raises(InputError, match="Convert it to hf or megatron"):
        run(dataclasses.replace(open_side(root / "hf"), format="other"), root / "hf")
