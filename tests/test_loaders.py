"""--loader and --model-class: who will load the output, and what each of them needs."""

import dataclasses
import json
import pickle

import pytest
import torch
from click.testing import CliRunner

import reshard
from reshard.cli.app import app
from tests.support import peers, tiny, weights

BOTH = sorted(
    {name.partition("_")[2] for name in peers.NAMES if name.startswith("swift_") and f"bridge{name[5:]}" in peers.NAMES}
)


def record(folder):
    return json.loads((folder / "reshard.json").read_text())["options"]


@pytest.mark.parametrize(
    ("kind", "saver", "loader"),
    [(kind, "swift", "bridge") for kind in BOTH] + [(kind, "bridge", "swift") for kind in BOTH if kind != "nemotron_h"],
)
def test_one_peers_checkpoint_converts_straight_to_the_others(kind, saver, loader, tmp_path):
    """Each peer has its own twin, so the other's tensors are judged through what its twin converts to."""
    folder = peers.unpack(f"{saver}_{kind}", tmp_path)
    options = {"loader": loader, "dtype": "fp32", "vocab_multiple": 1, "ep": 2}
    options["accept"] = peers.TO_MEGATRON.get(f"{loader}_{kind}", [])
    reshard.convert(folder / "torch_dist", tmp_path / "straight", "megatron", like=folder / "hf", **options)
    reshard.convert(folder / "hf", tmp_path / "from twin", "megatron", **options)
    peers.assert_same_values(peers.tensors(tmp_path / "straight"), peers.tensors(tmp_path / "from twin"))
    assert record(tmp_path / "straight")["loader"] == loader


@pytest.mark.parametrize(
    ("name", "options", "loader", "model_class", "last_norm"),
    [
        ("bridge_qwen3_5_moe_text", {"loader": "bridge"}, "bridge", "hybrid", "decoder.final_norm.weight"),
        (
            "bridge_qwen3_5_moe_text",
            {"loader": "bridge", "model_class": "gpt"},
            "bridge",
            "gpt",
            "decoder.final_layernorm.weight",
        ),
        ("bridge_qwen3_5_moe_text", {"loader": "swift"}, "swift", "gpt", "decoder.final_layernorm.weight"),
        ("bridge_deepseek_v4", {}, "bridge", "hybrid", "decoder.final_norm.weight"),
        ("bridge_minimax_m2", {}, "bridge", "gpt", "decoder.final_layernorm.weight"),
    ],
)
def test_the_choice_is_recorded_named_and_read_back(name, options, loader, model_class, last_norm, tmp_path):
    twin = peers.unpack(name, tmp_path) / "hf"
    flags = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
    summary = CliRunner().invoke(app, ["convert", str(twin), str(tmp_path / "out"), "--to", "megatron", *flags]).stdout
    assert (record(tmp_path / "out")["loader"], record(tmp_path / "out")["model_class"]) == (loader, model_class)
    assert f"{loader}, " in summary and model_class in summary
    assert last_norm in peers.index(tmp_path / "out")
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf")
    peers.assert_same_values(tmp_path / "back", twin)


@pytest.mark.parametrize(
    ("family", "loader", "by_layer"),
    [("qwen3_moe", "slime", True), ("qwen3_moe", "verl", False), ("qwen3_moe", None, False), ("qwen3", "slime", False)],
)
def test_slime_alone_gets_an_moes_keys_by_layer(family, loader, by_layer, tmp_path):
    reshard.convert(tiny.save(tmp_path / "hf", family), tmp_path / "out", "megatron", loader=loader)
    assert any(key.startswith("decoder.layers.1.") for key in peers.index(tmp_path / "out")) == by_layer
    assert ("[1]*2" in reshard.args(tmp_path / "out", loader=loader).flags) == by_layer
    assert record(tmp_path / "out").get("loader") == loader


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize(("loader", "by_layer"), [("bridge", True), ("swift", True), ("megatron", False)])
def test_a_loader_that_lists_dense_layers_gets_keys_by_layer_where_none_is_left(family, loader, by_layer, tmp_path):
    source = tiny.save(tmp_path / "hf", family, first_k_dense_replace=0, n_shared_experts=1)
    reshard.convert(source, tmp_path / "out", "megatron", loader=loader)
    assert any(key.startswith("decoder.layers.1.") for key in peers.index(tmp_path / "out")) == by_layer


@pytest.mark.parametrize("loader", ["megatron", "bridge", "swift", "verl"])
def test_a_released_family_is_the_same_for_the_other_loaders(loader, tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen3_moe")
    for name, options in {"usual": {}, "asked": {"loader": loader}}.items():
        reshard.convert(source, tmp_path / name, "megatron", **options)
    usual, asked = ({p.name: p.read_bytes() for p in (tmp_path / n).glob("iter*/*.*")} for n in ("usual", "asked"))
    assert usual == asked


@pytest.mark.parametrize(
    ("name", "to", "options", "words"),
    [
        ("bridge_qwen3_5_moe", "megatron", {"loader": "slime"}, "how slime holds qwen3_5_moe.*--loader bridge or"),
        ("bridge_deepseek_v4", "megatron", {"loader": "swift"}, "how ms-swift holds deepseek_v4"),
        ("bridge_gemma4", "megatron", {"loader": "megatron"}, "how Megatron-LM holds gemma4"),
        ("bridge_qwen3_next", "megatron-legacy", {"loader": "swift"}, "ms-swift loads no rank files"),
        ("bridge_qwen3_next", "megatron", {"loader": "swift", "model_class": "hybrid"}, "only as gpt"),
        ("bridge_nemotron_h", "megatron", {"loader": "swift"}, "skips the weights of a layer that is a dense MLP"),
        ("bridge_nemotron_h", "megatron", {"model_class": "gpt"}, "gpt model cannot hold"),
        ("bridge_nemotron_h", "megatron-legacy", {"experts": "sequential"}, "always groups its experts"),
        ("bridge_glm4_moe_lite", "hf", {"loader": "bridge"}, "--loader"),
    ],
)
@pytest.mark.parametrize("command", ["plan", "convert"])
def test_a_pair_that_nothing_has_judged_is_refused(name, to, options, words, command, tmp_path):
    twin, target = peers.unpack(name, tmp_path) / "hf", [tmp_path / "out"] * (command == "convert")
    with pytest.raises(reshard.InputError, match=words):
        getattr(reshard, command)(twin, *target, to=to, **options)
    assert not (tmp_path / "out").exists()


def test_flags_are_refused_for_a_checkpoint_that_the_loader_holds_otherwise(tmp_path):
    folder = peers.unpack("swift_qwen3_next", tmp_path)
    with pytest.raises(reshard.InputError, match="Convert it with --loader megatron"):
        reshard.args(folder / "torch_dist", like=folder / "hf")
    with pytest.raises(reshard.InputError, match="is not held as Megatron-LM holds"):
        reshard.args(folder / "torch_dist", like=folder / "hf", loader="megatron")


def test_hunyuans_mtp_layer_is_held_as_deepseeks(tmp_path):
    """tests.long.peers has both peers export this."""
    twin = peers.add_hunyuan_mtp(peers.unpack("bridge_hy_v3", tmp_path) / "hf")
    reshard.convert(twin, tmp_path / "out", "megatron")
    found, wanted = peers.tensors(tmp_path / "out"), weights.load(twin)
    for name in ("enorm", "hnorm", "eh_proj", "final_layernorm"):
        assert torch.equal(found[f"mtp.layers.0.{name}.weight"], wanted[f"model.layers.3.{name}.weight"])


def needs_a_loader(source, to, target, **options):
    """Whether the conversion is refused for want of one. What else it would have to accept is accepted."""
    reshard.plan(source, to=to, **options)
    try:
        peers.convert_accepting(source, target, to, **options)
    except reshard.InputError as error:
        assert "with --loader, one of: bridge, " in str(error) and not target.exists()
        return True
    return False


@pytest.mark.parametrize("name", peers.TWINS)
def test_a_loader_is_needed_where_another_would_take_the_output_for_another_model(name, tmp_path):
    twin, family = peers.unpack(name, tmp_path) / "hf", name.partition("_")[2]
    other_values = family.startswith(("qwen3_next", "qwen3_5", "qwen4_"))
    other_numbers = family.startswith(("qwen3_5", "glm_moe_dsa"))
    assert needs_a_loader(twin, "megatron", tmp_path / "dist") == other_values
    assert needs_a_loader(twin, "megatron-legacy", tmp_path / "ranks") == other_numbers


@pytest.mark.parametrize(
    ("name", "to", "needed"), [("bridge_qwen3_5", "megatron", True), ("bridge_glm_moe_dsa", "megatron-legacy", False)]
)
def test_a_model_class_settles_only_the_numbers_of_the_layers(name, to, needed, tmp_path):
    assert needs_a_loader(peers.unpack(name, tmp_path) / "hf", to, tmp_path / "out", model_class="gpt") == needed


def test_an_average_needs_a_loader_too(tmp_path):
    twins = [peers.unpack("bridge_qwen3_next", tmp_path / side) / "hf" for side in "ab"]
    with pytest.raises(reshard.InputError, match="--loader, one of: bridge, megatron, swift, verl"):
        reshard.average(twins, tmp_path / "out", "megatron")


@pytest.mark.parametrize("name", ["swift_qwen3_next", "bridge_qwen3_next", "swift_qwen3_5_moe", "swift_minimax_m2"])
def test_a_megatron_source_keeps_its_loader(name, tmp_path):
    folder = peers.unpack(name, tmp_path)
    reshard.convert(folder / "torch_dist", tmp_path / "out", "megatron", like=folder / "hf", vocab_multiple=1, ep=2)
    ours, theirs = peers.tensors(tmp_path / "out"), peers.tensors(folder / "torch_dist")
    peers.assert_same_values({key: ours[key] for key in theirs}, theirs)
    assert record(tmp_path / "out")["loader"] == peers.loader(name)


def test_a_loader_that_reads_no_rank_files_is_not_kept_for_them(tmp_path):
    folder = peers.unpack("swift_qwen3_5_moe", tmp_path)
    assert needs_a_loader(folder / "torch_dist", "megatron-legacy", tmp_path / "out", like=folder / "hf")


@pytest.mark.parametrize(
    ("options", "module"),
    [
        ({}, "mtp_model_layer"),
        ({"loader": "bridge"}, "mtp_model_layer"),
        ({"loader": "slime"}, "transformer_layer"),
        ({"mtp_module": "transformer_layer"}, "transformer_layer"),
    ],
)
def test_rank_files_name_the_mtp_layer_as_the_loader_does(options, module, tmp_path):
    reshard.convert(
        peers.unpack("bridge_glm4_moe_lite", tmp_path) / "hf", tmp_path / "out", "megatron-legacy", **options
    )
    keys = weights.load_rank(weights.rank_files(tmp_path / "out")["mp_rank_00"])["model"]
    assert {key.split(".")[3] for key in keys if key.startswith("mtp.") and "self_attention" in key} == {module}


def test_a_hybrid_model_has_no_old_name_for_its_mtp_layer(tmp_path):
    twin = peers.unpack("bridge_nemotron_h", tmp_path) / "hf"
    with pytest.raises(reshard.InputError, match="Leave out --mtp-module"):
        reshard.plan(twin, to="megatron-legacy", mtp_module="transformer_layer")


def indexed_layers(state):
    return {int(key.split(".")[1]) for key in state if key.startswith("lightning_indexers.")}


def minimax_in_stages(folder, pipeline_layout):
    """A model with an indexer in its second layer and its third, and rank files of that."""
    twin = peers.unpack("bridge_minimax_m3_vl", folder) / "hf"

    def add_layer(tensors):
        second = [key for key in tensors if key.startswith("language_model.model.layers.1.")]
        tensors.update({key.replace(".1.", ".2.", 1): tensors[key].flip(0) for key in second})

    text = weights.config(weights.edit(twin, add_layer))["text_config"]
    longer = {key: [*value, value[-1]] for key, value in text.items() if key.endswith("layer_types")}
    weights.edit_config(twin, text_config=text | longer | {"num_hidden_layers": 3})
    options = {"pp": 2, "pipeline_layout": pipeline_layout, "accept": ["lightning"]}
    reshard.convert(twin, folder / "run", "megatron-legacy", **options)
    return twin, folder / "run"


@pytest.mark.parametrize(
    ("pipeline_layout", "wanted"),
    [("Ett|tL", [{"model": {1}}, {"model": {2}}]), ("Et|t|t|L", [{"model1": {2}}, {"model0": {1}}])],
)
def test_an_indexer_lies_with_its_layer(pipeline_layout, wanted, tmp_path):
    twin, run = minimax_in_stages(tmp_path, pipeline_layout)
    for path, chunks in zip(weights.rank_files(run).values(), wanted, strict=True):
        found = {
            key: indexed_layers(state) for key, state in weights.load_rank(path).items() if key.startswith("model")
        }
        assert {key: layers for key, layers in found.items() if layers} == chunks
    assert reshard.verify(twin, run).ok


def test_indexers_that_all_lie_on_the_first_stage_are_still_read(tmp_path):
    twin, run = minimax_in_stages(tmp_path, pipeline_layout="Ett|tL")
    first, last = weights.rank_files(run).values()
    moved = {}

    def take(state):
        moved.update({key: state["model"].pop(key) for key in [*state["model"]] if "lightning_indexers" in key})

    weights.edit_rank(last, take)
    weights.edit_rank(first, lambda state: state["model"].update(moved))
    assert moved and reshard.verify(twin, run).ok


@pytest.mark.parametrize(
    ("source", "to", "gap"), [("hf", "megatron", "untrained_tensors"), ("torch_dist", "hf", "lost_tensors")]
)
def test_hyper_connections_that_only_megatrons_mtp_layer_has_are_a_difference(source, to, gap, tmp_path):
    folder = peers.unpack("bridge_glm5_next", tmp_path)
    with pytest.raises(reshard.InputError, match=f"--mtp drop.*--accept {gap}"):
        reshard.convert(folder / source, tmp_path / "out", to)
    assert gap not in [row["name"] for row in reshard.plan(folder / source, to=to, mtp="drop").differences]


@pytest.mark.parametrize("edit", [{"mtp": "drop"}, {"layers": "0-1"}, {"vocab_size": 512}], ids=str)
def test_an_edit_does_not_lose_the_sources_loader(edit, tmp_path):
    folder = peers.unpack("swift_qwen3_next", tmp_path)
    peers.convert_accepting(folder / "torch_dist", tmp_path / "out", "megatron", like=folder / "hf", **edit)
    assert record(tmp_path / "out")["loader"] == "swift"


def test_a_tensor_that_no_block_knows_cannot_follow_to_another_model_class(tmp_path):
    reshard.convert(tiny.save(tmp_path / "hf", "llama"), run := tmp_path / "run", "megatron", key_scheme="per-layer")
    path = next(run.glob("iter_*/.metadata"))
    metadata = pickle.loads(path.read_bytes())
    known, added = "decoder.final_layernorm.weight", "decoder.layers.1.fork.weight"
    metadata.state_dict_metadata[added] = metadata.state_dict_metadata[known]
    for index, place in list(metadata.storage_data.items()):
        if index.fqn == known:
            metadata.storage_data[dataclasses.replace(index, fqn=added)] = place
    path.write_bytes(pickle.dumps(metadata))
    reshard.convert(run, tmp_path / "same", "megatron", tp=2)
    assert added in peers.index(tmp_path / "same")
    with pytest.raises(reshard.InputError, match=r"fork.*Leave out --loader and --model-class"):
        reshard.plan(run, to="megatron", model_class="hybrid")
