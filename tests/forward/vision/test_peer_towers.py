"""The towers of Qwen3.5, Kimi-K2.5, GLM-4.5V, GLM-5.3-Flash and Llama 4, as Megatron Bridge and ms-swift hold them."""

import dataclasses

import pytest
import torch

import reshard
from reshard.forward import configs
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.vision.table import TOWERS, native_network
from tests.forward.helpers import Limited, convert, edit, edit_rank, located, open_side
from tests.support import peers, weights

pytestmark = pytest.mark.slow
QWEN, FLASH, KIMI, LLAMA = "bridge_qwen3_5", "bridge_glm5_next", "swift_kimi_k25", "swift_llama4"
GLM = "bridge_glm4v_moe"
VISION = {"vision_patch_embedding", "vision_attention_norm", "vision_attention", "vision_mlp", "projector"}


def saved(root, form="torch_dist"):
    return open_side(root / form, like=root / "hf")


def for_loader(source, target, to, loader, **layout):
    differences = reshard.plan(source, to=to, loader=loader).differences
    return convert(source, target, to, loader=loader, accept=[gap["name"] for gap in differences], **layout)


def assert_alike(result):
    assert not result["mismatches"], [mismatch["message"] for mismatch in result["mismatches"]]
    assert {row["module"] for row in result["modules"]} >= VISION
    assert result["whole_model"]["all"]["max_error"] < 1e-4
    assert result["whole_model"]["all"]["tokens"] > result["prompt"]["tokens"]  # the image's tokens
    assert not [note for note in result["unexercised"] if "the vision tower" in note]


def test_every_tower_that_runs_has_a_row():
    assert set(TOWERS) == {kind for kind in configs.MODEL_TYPES if configs.has_tower({"model_type": kind})}


@pytest.mark.parametrize(
    ("name", "to", "loader", "layout"),
    [
        (QWEN, "megatron", "bridge", {"tp": 2}),
        (QWEN, "megatron-legacy", "megatron", {"pp": 2, "first_stage_layers": 1}),
        (FLASH, "megatron-legacy", "bridge", {"tp": 2}),
        (GLM, "megatron", "swift", {"tp": 2}),
        (GLM, "megatron-legacy", "megatron", {"pp": 2, "first_stage_layers": 1}),
        (KIMI, "megatron", "bridge", {"tp": 2}),
        (KIMI, "megatron-legacy", "bridge", {"tp": 2}),
        (KIMI, "megatron", "swift", {"tp": 2}),
        (LLAMA, "megatron", "swift", {"pp": 2}),
        (LLAMA, "megatron-legacy", "megatron", {"tp": 2}),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else value,
)
@pytest.mark.sample("swift_kimi_k25-megatron-legacy-bridge-tp", "bridge_qwen3_5-megatron-bridge-tp")
def test_a_conversion_passes(name, to, loader, layout, run, newest, tmp_path):
    source = peers.unpack(name, tmp_path) / "hf"
    assert_alike(run(source, for_loader(source, tmp_path / "out", to, loader, **layout), on=newest))


@pytest.mark.parametrize(
    ("name", "tensor", "place"),
    [
        (QWEN, "blocks.0.attn.qkv.bias", (0, "vision_attention")),
        (QWEN, "blocks.0.norm2.weight", (0, "vision_mlp_norm")),
        (QWEN, "pos_embed.weight", (None, "vision_patch_embedding")),
        (QWEN, "merger.linear_fc1.weight", (None, "projector")),
        (FLASH, "blocks.0.attn.k_norm.weight", (0, "vision_attention")),
        (FLASH, "downsample.weight", (None, "projector")),
        (GLM, "embeddings.position_embedding.weight", (None, "vision_patch_embedding")),
        (GLM, "blocks.0.mlp.up_proj.weight", (0, "vision_mlp")),
        (KIMI, "blocks.0.wqkv.weight", (0, "vision_attention")),
        (KIMI, "blocks.0.norm1.weight", (0, "vision_mlp_norm")),
        (KIMI, "mm_projector.proj.2.bias", (None, "projector")),
        (LLAMA, "vision_model.class_embedding", (None, "vision_patch_embedding")),
        (LLAMA, "layers.0.mlp.fc1.weight", (0, "vision_mlp")),
        (LLAMA, "multi_modal_projector.linear_1.weight", (None, "projector")),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else value,
)
@pytest.mark.sample(
    "bridge_qwen3_5-blocks.0.norm2.weight-vision_mlp_norm",
    "bridge_glm5_next-downsample.weight-projector",
    "swift_kimi_k25-blocks.0.wqkv.weight-vision_attention",
    "swift_llama4-layers.0.mlp.fc1.weight-vision_mlp",
)
def test_a_rolled_weight_is_located_against_the_peers_checkpoint(name, tensor, place, run, newest, tmp_path):
    def rolled(tensors):
        (key,) = (key for key in tensors if key.endswith(tensor))
        tensors[key] = tensors[key].roll(1, 0)

    root = peers.unpack(name, tmp_path)
    target = saved(root)
    assert located(run(edit(root / "hf", rolled), target, on=newest)) == (*place, None)


def test_bridges_rank_files_are_joined_for_one_rank_and_a_fault_in_one_is_located(run, newest, tmp_path):
    def swap_q_and_k(model):
        name = "vision_model.decoder.layers.0.self_attention.linear_qkv.weight"
        model[name] = model[name].view(3, 8, 16)[[1, 0, 2]].reshape(24, 16)

    root = peers.unpack(QWEN, tmp_path)
    target = saved(root, "legacy")
    result = run(root / "hf", target, on=Limited(newest, cpus=0.125))
    assert_alike(result)
    assert result["world_size"] == 1
    assert [note for note in result["unexercised"] if "tanh" in note]
    edit_rank(root / "legacy", "01", swap_q_and_k)
    assert located(run(root / "hf", target, on=newest)) == (0, "vision_attention", None)


def test_a_tower_under_another_loaders_names_fails(run, newest, tmp_path):
    root = peers.unpack(KIMI, tmp_path)
    result = run(root / "hf", dataclasses.replace(saved(root), loader="bridge"), on=newest)
    assert located(result) == (None, "load", None)
    assert "'vision_tower.patch_embed.proj.weight' is missing" in result["first_mismatch"]["message"]


def test_kimis_weights_are_unpacked_as_transformers_loads_them(tmp_path):
    source = peers.unpack(KIMI, tmp_path) / "hf"
    side = open_side(source)
    network = native_network(side, hf.build_empty(side, torch.float32), "cpu")
    stored = weights.load(source)
    loaded = peers.model(source).model.state_dict()
    for name in network.module.state_dict():
        rows = stored[network.stored_name(name)].float()
        if ".wqkv." in network.stored_name(name):
            rows = rows.chunk(3)["qkv".index(name.split(".")[-2][0])]
        assert torch.equal(network.from_stored(name, rows), loaded[name]), name


def test_kimis_config_under_the_releases_names(run, newest, tmp_path):
    root = peers.unpack(KIMI, tmp_path)
    tower = {"patch_size": 2, "init_pos_emb_height": 3, "init_pos_emb_width": 3, "vt_num_attention_heads": 2}
    tower |= {"vt_hidden_size": 16, "vt_intermediate_size": 28, "vt_num_hidden_layers": 1}
    tower |= {"_attn_implementation": "flash_attention_2"}
    config = {**weights.config(root / "hf"), "vision_config": tower}
    del config["projection_hidden_size"]
    assert_alike(run(root / "hf", dataclasses.replace(saved(root), config=config), on=newest))
