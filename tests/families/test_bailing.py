"""The generations of Ling, beyond what the tests of every family hold them to. transformers has none of them."""

import json

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.edits import helpers
from tests.support import golden, peers, weights

NAMES = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
SIZES = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 4}
LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
SINCE_2 = SIZES | {"head_dim": 128, "partial_rotary_factor": 0.5, "num_shared_experts": 1}
LINEAR = {"layer_group_size": 8, "group_norm_size": 8}
LITE = {"num_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "num_shared_experts": 2}
# The type, the class, the sizes, and the parameters of mlx-lm's model without the router's bias.
FULL_SIZE = {
    "Ling-lite-1.5": ("bailing_moe", "BailingMoe", (28, 2048, 16, 4, 1408, 126464), LITE, 16_801_974_272),
    "Ling-1T": ("bailing_moe", "BailingMoeV2", (80, 8192, 64, 8, 18432, 157184), SINCE_2, 999_705_309_184),
    "Ling-2.5-1T": (
        "bailing_hybrid",
        "BailingMoeV2_5",
        (80, 8192, 64, 64, 18432, 157184),
        SINCE_2 | LATENT | LINEAR,
        1_012_231_140_864,
    ),
}


def twin(kind, folder):
    return peers.unpack(f"swift_{kind}", folder) / "hf"


@pytest.mark.parametrize("model", FULL_SIZE)
@pytest.mark.sample("Ling-lite-1.5")
def test_it_plans_at_full_size(model, tmp_path):
    model_type, stem, sizes, more, parameters = FULL_SIZE[model]
    config = {"model_type": model_type, "architectures": [f"{stem}ForCausalLM"], "dtype": "bfloat16"}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config | dict(zip(NAMES.split(), sizes, strict=True)) | more))
    plan = reshard.plan(path, to="megatron", tp=4, pp=2, ep=8)
    assert plan.parameters == parameters
    assert plan.write_bytes >= 2 * parameters


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("swift_bailing_moe", "megatron"),
        ("bridge_bailing_moe_v2", "megatron-legacy"),
        ("swift_bailing_hybrid", "megatron"),
    ],
)
def test_another_layout_holds_the_same_model(name, to, tmp_path):
    folder = peers.unpack(name, tmp_path)
    reshard.convert(folder / "torch_dist", tmp_path / "other", to, like=folder / "hf", tp=4, ep=3, etp=2)
    assert reshard.verify(folder / "hf", tmp_path / "other").ok
    reshard.convert(tmp_path / "other", tmp_path / "out", "hf", mtp="drop")
    kept = {key: tensor for key, tensor in weights.load(folder / "hf").items() if ".layers.4." not in key}
    peers.assert_same_values(tmp_path / "out", kept)


def test_a_cut_of_ling_2_computes_what_its_layers_did(tmp_path):
    source = twin("bailing_moe", tmp_path)
    reshard.convert(source, tmp_path / "out", "hf", layers="1,3")
    model = peers.model(source)
    for left_out in (0, 2):
        model.model.layers[left_out].forward = lambda hidden, *args, **kwargs: hidden
    torch.testing.assert_close(helpers.logits(tmp_path / "out"), model(helpers.IDS, use_cache=False).logits)


def test_ling_1_is_held_as_ms_swift_holds_it(tmp_path):
    folder = golden.unpack("generations/swift_ling1", tmp_path)
    result = reshard.convert(folder / "torch_dist", tmp_path / "hf", "hf", like=folder / "hf")
    weights.assert_same(tmp_path / "hf", folder / "hf")
    assert result.warnings == []
    options = {"loader": "swift", "vocab_multiple": 1, **peers.layout(folder)}
    reshard.convert(folder / "hf", tmp_path / "run", "megatron", **options)
    ours, theirs = peers.tensors(tmp_path / "run"), peers.tensors(folder / "torch_dist")
    peers.assert_same_values({key: ours[key] for key in theirs}, theirs)


@pytest.mark.parametrize(
    ("kind", "classes", "words"),
    [
        ("bailing_hybrid", ["BailingMoeV3ForCausalLM"], "this is Ling 3"),
        ("bailing_hybrid", ["BailingHybridForCausalLM"], "this is Ling 3"),
        ("bailing_hybrid", None, "such as BailingMoeV2_5ForCausalLM"),
        ("bailing_moe", ["BailingMoeV9ForCausalLM"], "such as BailingMoeV2ForCausalLM"),
    ],
)
def test_another_generation_has_no_family(kind, classes, words, tmp_path):
    source = weights.edit_config(twin(kind, tmp_path), architectures=classes)
    with pytest.raises(reshard.InputError, match=words):
        reshard.plan(source, to="megatron")
    reshard.convert(source, tmp_path / "copy", "hf")
    weights.assert_same(tmp_path / "copy", source)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("bailing_moe", "norm_head", True),
        ("bailing_moe", "score_function", "softmax"),
        ("bailing_moe", "norm_topk_prob", False),
        ("bailing_moe", "rotary_dim", 16),
        ("bailing_moe", "moe_shared_expert_intermediate_size", 24),
        ("bailing_hybrid", "linear_silu", True),
        ("bailing_hybrid", "rope_interleave", False),
        ("bailing_hybrid", "partial_rotary_factor", 1.0),
    ],
)
def test_a_config_that_its_loaders_would_read_differently_is_refused(kind, key, value, tmp_path):
    source = weights.edit_config(twin(kind, tmp_path), **{key: value})
    with pytest.raises(reshard.InputError, match=key):
        reshard.plan(source, to="megatron")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pp": 2, "first_stage_layers": 1}, "stage that starts at layer 1"),
        ({"layers": "0-1"}, "--layers cannot leave out"),
        ({"loader": "bridge"}, "Use --loader swift"),
    ],
)
def test_what_the_hybrid_cannot_take_is_refused(options, words, tmp_path):
    with pytest.raises(reshard.InputError, match=words):
        reshard.plan(twin("bailing_hybrid", tmp_path), to="megatron", **options)


def test_scaled_positions_of_the_hybrid_are_a_difference(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    source = weights.edit_config(twin("bailing_hybrid", tmp_path), rope_scaling=scaling)
    assert [row["name"] for row in reshard.plan(source, to="megatron").differences] == ["rope_scaling"]


@pytest.mark.parametrize("kind", ["bailing_moe", "bailing_hybrid"])
def test_an_adapter_on_the_releases_own_modules_is_merged(kind, tmp_path):
    source = twin(kind, tmp_path)
    wanted = {key: tensor.float() for key, tensor in weights.load(source).items()}
    targets = ["query_key_value", "dense", "g_proj", "kv_b_proj"]
    factors = {}
    for key, weight in wanted.items():
        module = key.removesuffix(".weight")
        if module.rpartition(".")[2] in targets and ".layers.4." not in key:
            a = factors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(2, weight.shape[1])
            b = factors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(weight.shape[0], 2)
            weight += 1.5 * b @ a
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    reshard.convert(source, tmp_path / "run", "megatron", adapter=adapter, dtype="fp32", tp=2)
    reshard.convert(tmp_path / "run", tmp_path / "out", "hf")
    torch.testing.assert_close(weights.load(tmp_path / "out"), wanted)


def test_a_width_that_ms_swift_takes_for_all_of_ling_1s_shared_experts_is_a_difference(tmp_path):
    source = golden.unpack("generations/swift_ling1", tmp_path) / "hf"
    weights.edit_config(source, moe_shared_expert_intermediate_size=12)
    differences = reshard.plan(source, to="megatron", loader="swift").differences
    assert [row["name"] for row in differences] == ["n_shared_experts"]
