"""MiMo-V2.5, which transformers lacks. ms-swift imported `release`, and its export of that equals `hf`."""

import json

import pytest
import torch

import reshard
from reshard.errors import InputError
from tests.support import golden, peers, weights

FUSED = "model.layers.0.self_attn.qkv_proj.weight"
AUDIO = {"audio_channels": 2, "group_size": 2, "input_local_dim": 4, "input_local_intermediate_size": 6}


@pytest.fixture
def folder(tmp_path):
    return golden.unpack("frontier/remote/swift_mimo_v2", tmp_path)


@pytest.mark.parametrize("name", ["swift_mimo_v2", "swift_mimo_v2_text"])
def test_each_direction_equals_the_peers(name, tmp_path):
    folder = golden.unpack(f"frontier/remote/{name}", tmp_path)
    result = reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", like=folder / "hf")
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    assert peers.unexpected(result) == []
    reshard.convert(folder / "hf", tmp_path / "mcore", "megatron", vocab_multiple=1, **peers.layout(folder))
    ours, theirs = peers.tensors(tmp_path / "mcore"), peers.tensors(folder / "torch_dist")
    peers.assert_same_values({key: ours[key] for key in theirs}, theirs)


def test_the_release_decodes_as_the_peer_decodes_it(folder, tmp_path):
    reshard.convert(folder / "release", tmp_path / "out", "hf", dtype="bf16")
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    assert weights.config(tmp_path / "out").get("attention_projection_layout", "split") == "split"
    reshard.convert(folder / "release", tmp_path / "mcore", "megatron", tp=2, pp=2)
    assert reshard.verify(folder / "hf", tmp_path / "mcore").ok


def test_an_export_like_the_release_does_not_claim_to_be_fused(folder, tmp_path):
    reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", like=folder / "release")
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    assert weights.config(tmp_path / "out").get("attention_projection_layout", "split") == "split"


def test_the_release_is_written_again_as_it_came(folder, tmp_path):
    reshard.convert(folder / "release", tmp_path / "out", "hf", max_shard_size="50KB")
    weights.assert_same(tmp_path / "out", folder / "release")
    assert weights.config(tmp_path / "out") == weights.config(folder / "release")
    reshard.convert(folder / "release", tmp_path / "cut", "hf", layers=[1, 3])
    cut, whole = weights.load(tmp_path / "cut"), weights.load(folder / "release")
    for key in (FUSED, f"{FUSED}_scale_inv"):
        weights.assert_same({key: cut[key]}, {key: whole[key.replace(".0.", ".1.")]})
    assert weights.config(tmp_path / "cut")["hybrid_layer_pattern"] == [1, 0]


def test_fused_rows_of_no_certain_order_are_only_copied(folder, tmp_path):
    """vLLM and SGLang take a plain fused matrix to be in chunks, and NeMo Automodel to have all queries first."""

    def fuse(tensors):
        tensors[FUSED] = torch.cat([tensors.pop(FUSED.replace("qkv", part)) for part in "qkv"])

    weights.edit(folder / "hf", fuse)
    with pytest.raises(InputError, match="disagree on the order of its rows"):
        reshard.plan(folder / "hf", to="megatron")
    reshard.convert(folder / "hf", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", folder / "hf")


def test_scales_that_do_not_go_by_chunk_are_refused(folder):
    key = f"{FUSED}_scale_inv"
    weights.edit(folder / "release", lambda tensors: tensors.update({key: tensors[key][:11].clone()}))
    with pytest.raises(InputError, match="not 2 chunks of 6 rows"):
        reshard.plan(folder / "release", to="megatron")


def test_experts_in_mxfp4(tmp_path):
    """MiMo-V2.6 has them so: the low half of a byte first, and a power of two for each 32 inputs."""
    source = golden.unpack("frontier/remote/swift_mimo_v2", tmp_path) / "release"
    steps = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    wanted = {}

    def widen_and_pack(tensors):
        for key in [key for key in tensors if ".experts." in key and key.endswith("weight")]:
            del tensors[f"{key}_scale_inv"]
            if "down" not in key:
                tensors[key] = torch.randn(32, 24).bfloat16()
                continue
            codes, powers = torch.randint(16, (24, 32)), torch.randint(120, 130, (24, 1))
            tensors |= {key: (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), f"{key}_scale": powers.byte()}
            wanted[key] = (torch.cat([steps, -steps])[codes] * 2.0 ** (powers - 127)).bfloat16()

    weights.edit(source, widen_and_pack)
    declared = weights.config(source)["quantization_config"] | {"store_dtype": "mxfp4", "mxfp4_block_size": 32}
    weights.edit_config(source, moe_intermediate_size=32, quantization_config=declared)
    reshard.convert(source, tmp_path / "out", "hf", dtype="bf16")
    peers.assert_same_values({key: weights.load(tmp_path / "out")[key] for key in wanted}, wanted)


def test_the_audio_tower_that_swift_leaves_out_comes_from_the_base(folder, tmp_path):
    base = weights.edit_config(folder / "hf", audio_config=AUDIO | {"input_local_layers": 1, "speech_vocab_size": "7"})
    layer = "audio_encoder.input_local_transformer.layers.0"
    shapes = {
        **{f"speech_embeddings.{number}.weight": (7, 4) for number in range(2)},
        **{f"{layer}.self_attn.{part}_proj.weight": (4, 4) for part in "qkvo"},
        **{f"{layer}.self_attn.{part}_proj.bias": (4,) for part in "qkv"},
        **{f"{layer}.{place}_layernorm.weight": (4,) for place in ("input", "post_attention")},
        **{f"{layer}.mlp.{part}_proj.weight": (6, 4) for part in ("gate", "up")},
        f"{layer}.mlp.down_proj.weight": (4, 6),
        "audio_encoder.input_local_transformer.norm.weight": (4,),
        "audio_encoder.projection.mlp.0.weight": (32, 8),
        "audio_encoder.projection.mlp.2.weight": (24, 32),
    }
    weights.edit(base, lambda tensors: tensors.update({key: torch.randn(shapes[key]).bfloat16() for key in shapes}))
    with pytest.raises(InputError, match="give --fill-from"):
        reshard.plan(folder / "torch_dist", to="hf", like=base)
    reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", like=base, fill_from=base)
    peers.assert_same_values(tmp_path / "out", base)
    reshard.convert(base, tmp_path / "mcore", "megatron")
    assert reshard.verify(base, tmp_path / "mcore").ok


def test_swifts_window_is_narrower_under_the_releases_keys(folder):
    weights.edit_config(folder / "hf", sliding_window=4)
    assert [row["name"] for row in reshard.plan(folder / "hf", to="megatron").differences] == ["window"]


def test_the_forward_check_says_that_it_cannot_run(folder, tmp_path):
    with pytest.raises(InputError, match="transformers has no MiMoV2ForCausalLM"):
        reshard.convert(folder / "hf", tmp_path / "out", "hf", verify="forward", executor="local")


def test_it_has_the_parameters_of_its_release(tmp_path):
    """The files of MiMo-V2.5 hold 310,775,040,000 values, with scales, the routers' biases and three MTP layers."""
    config = {
        "model_type": "mimo_v2",
        "num_hidden_layers": 48,
        "hidden_size": 4096,
        "intermediate_size": 16384,
        "vocab_size": 152576,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "swa_num_key_value_heads": 8,
        "head_dim": 192,
        "v_head_dim": 128,
        "sliding_window": 128,
        "add_swa_attention_sink_bias": True,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "hybrid_layer_pattern": [int(layer > 0 and layer % 6 != 5) for layer in range(48)],
        "moe_layer_freq": [0] + [1] * 47,
        "vision_config": {"use_sink": True, "fullatt_block_indexes": [0, 9, 18, 27]},
        "audio_config": {"audio_channels": 20},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    scales = (9 * 108 + 42 * 116) * 32 + 4 * 3 * 4096 + 47 * 256 * 3 * 512
    mtp = 3 * (4096 * (2 * 8192 + 3 * 16384 + 14848 + 5) + 64)
    plan = reshard.plan(tmp_path / "config.json", to="megatron", tp=4, pp=4, ep=8)
    assert plan.parameters == 310_775_040_000 - scales - 47 * 256 - mtp
