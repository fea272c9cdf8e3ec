"""Tower, projector and language model, with an image."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import reshard
from reshard.errors import InputError
from reshard.forward.driver.data import parse
from reshard.forward.driver.evaluate import Settings, evaluate
from reshard.forward.driver.preflight import require_checkable
from tests.forward.helpers import convert, edit, edit_rank, located, open_side
from tests.support import tiny_vision

pytestmark = pytest.mark.slow
FAMILIES = ("internvl", "internvl_chat", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision-language")
    saved = {family: tiny_vision.save(folder / family, family) for family in FAMILIES if family != "internvl_chat"}
    return saved | {"internvl_chat": tiny_vision.save_opengvlab(folder / "chat", saved["internvl"])}


def assert_alike(result, ranks):
    assert located(result) is None
    assert result["world_size"] == ranks
    assert result["whole_model"]["all"]["max_error"] < 1e-4
    assert result["whole_model"]["all"]["tokens"] > result["prompt"]["tokens"]  # the image's tokens
    assert {"vision_patch_embedding", "vision_mlp", "projector", "output"} <= {r["module"] for r in result["modules"]}


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(
    "internvl-megatron",
    "internvl_chat-megatron-legacy",
    "qwen2_5_vl-megatron",
    "qwen3_vl-megatron-legacy",
    "qwen3_vl_moe-megatron",
)
def test_each_family_passes_at_tp2_and_comes_back_bit_for_bit(run, models, tmp_path, family, to):
    target = convert(models[family], tmp_path / "out", to, tp=2)
    assert_alike(run(models[family], target), 2)
    back = convert(target, tmp_path / "back", "hf")
    ours = {name: tensor for path in back.glob("*.safetensors") for name, tensor in load_file(path).items()}
    theirs = load_file(models[family] / "model.safetensors")
    if family == "qwen3_vl_moe":  # its experts come back as the release has them, which serving engines need
        theirs |= {name: value.mT.contiguous() for name, value in theirs.items() if ".mlp.experts." in name}
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name].view(torch.int16), theirs[name].view(torch.int16)) for name in theirs)
    for name in ("config.json", "preprocessor_config.json"):
        assert json.loads((back / name).read_text()) == json.loads((models[family] / name).read_text())


@pytest.mark.parametrize(
    ("family", "rank", "name", "place"),
    [
        ("internvl", "01", "vision_projection.encoder.linear_fc1.bias", (None, "projector")),
        ("internvl", "00", "vision_projection.encoder.linear_fc1.layer_norm_bias", (None, "projector")),
        ("internvl_chat", "01", "vision_model.decoder.layers.1.mlp.linear_fc2.bias", (1, "vision_mlp")),
        ("internvl", "01", "language_model.decoder.layers.1.self_attention.linear_qkv.bias", (1, "attention")),
        ("qwen2_5_vl", "01", "visual.visual.blocks.2.attn.qkv.bias", (2, "vision_attention")),
        ("qwen2_5_vl", "00", "visual.visual.merger.mlp.0.weight", (None, "projector")),
        ("qwen3_vl", "01", "visual.visual.deepstack_merger_list.1.linear_fc1.weight", (1, "vision_deepstack")),
        ("qwen3_vl_moe", "00", "visual.visual.pos_embed.weight", (None, "vision_patch_embedding")),
    ],
)
def test_a_rolled_weight_on_one_rank_is_located(run, models, tmp_path, family, rank, name, place):
    target = open_side(convert(models[family], tmp_path / "out", "megatron-legacy", tp=2))
    edit_rank(tmp_path / "out", rank, lambda model: model[name].copy_(model[name].roll(1, 0)))
    result = run(models[family], target)
    assert located(result) == (*place, None)
    assert result["whole_model"]["all"]["tokens"] > result["prompt"]["tokens"]
    if rank == "00":  # whose values go on, where ranks hold copies
        assert result["whole_model"]["all"]["max_error"] > 1e-3


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_other_rotary_sections_are_located(run, models, tmp_path, family):
    """Text alone could not show this: its three positions are equal."""
    target = open_side(convert(models[family], tmp_path / "out", tp=2))
    config = json.loads(json.dumps(target.config))
    sections = config["text_config"]["rope_parameters"]["mrope_section"]
    sections[0], sections[1] = sections[0] + 1, sections[1] - 1
    assert located(run(models[family], dataclasses.replace(target, config=config))) == (0, "attention", None)


def test_a_key_that_neither_part_claims_is_reported(run, models, tmp_path):
    target = open_side(convert(models["qwen3_vl"], tmp_path / "out", tp=2))
    config = json.loads(json.dumps(target.config))
    config["vision_config"]["depth"] = 2
    result = run(models["qwen3_vl"], dataclasses.replace(target, config=config))
    assert "no place for 'visual.visual.blocks.2." in result["first_mismatch"]["message"]


def test_bf16_passes(run, models, tmp_path):
    for family in ("internvl", "qwen3_vl_moe"):
        assert located(run(models[family], convert(models[family], tmp_path / family, tp=2), "bf16")) is None


def test_eval_scores_text_alone(group, models, tmp_path):
    ids = list(range(5, 45))
    with torch.no_grad():
        want = float(tiny_vision.build("qwen3_vl")(torch.tensor([ids]), labels=torch.tensor([ids])).loss)
    documents = parse(json.dumps({"input_ids": ids}).encode(), "data.jsonl")
    for side in map(open_side, (convert(models["qwen3_vl"], tmp_path / "out", tp=2), models["qwen3_vl"])):
        result = evaluate(group, side, documents, Settings(side.layout), print)
        assert result.loss == pytest.approx(want, abs=1e-4)
        assert "the vision tower took no part" in result.summary[-1]


def test_experts_stored_by_input_as_in_the_releases(run, models, tmp_path):
    source = shutil.copytree(models["qwen3_vl_moe"], tmp_path / "source")
    edit(source, lambda tensors: tensors.update({n: t.mT for n, t in tensors.items() if ".experts." in n}))
    assert_alike(run(source, convert(source, tmp_path / "out", tp=2, ep=2, etp=1)), 2)


def test_a_flat_config_with_tied_embeddings_as_in_the_releases(run, tmp_path):
    source = tiny_vision.save(tmp_path / "source", "qwen2_5_vl", tie_word_embeddings=True)
    config = json.loads((source / "config.json").read_text())
    config = config.pop("text_config") | config | {"rope_theta": 50000.0}
    config["rope_scaling"] = {"type": "mrope", "mrope_section": config.pop("rope_parameters")["mrope_section"]}
    (source / "config.json").write_text(json.dumps(config))
    assert_alike(run(source, convert(source, tmp_path / "out", pp=2)), 2)


@pytest.mark.parametrize(
    ("family", "to", "layout"),
    [("internvl", "megatron-legacy", {"pp": 2}), ("qwen3_vl", "megatron", {"pp": 2, "vpp": 2})],
)
def test_pipelines_pass(run, models, tmp_path, family, to, layout):
    """At VPP 2, the second layer is on the second stage, and still takes the tower's deepstack features."""
    assert_alike(run(models[family], convert(models[family], tmp_path / "out", to, **layout)), 2)


@pytest.mark.parametrize("setting", [{"ps_version": "v1"}, {"select_layer": -2}, {"downsample_ratio": 0.25}])
def test_what_megatron_would_compute_otherwise_is_refused(models, setting):
    side = open_side(models["internvl_chat"])
    with pytest.raises(InputError, match=next(iter(setting))):
        require_checkable(dataclasses.replace(side, config={**side.config, **setting}), "megatron", None)


def test_convert_runs_the_check(models, tmp_path):
    done = reshard.convert(
        models["internvl_chat"], tmp_path / "out", "megatron", tp=2, verify="forward", executor="local"
    )
    assert_alike(done.verify["forward"], 2)
