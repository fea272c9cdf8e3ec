"""Inkling 2, beyond what the tests of every family hold it to."""

import json

import pytest
import torch

import reshard
from tests.engines import wide_twins
from tests.support import full_size, peers, weights
from tests.support.trainers import save_verl

EXPERTS = ("w13_weight", "w2_weight")


@pytest.fixture
def saved(tmp_path):
    return peers.unpack("bridge_inkling2", tmp_path)


def with_text(twin, **changes):
    text = weights.config(twin)["text_config"] | changes
    return weights.edit_config(twin, text_config={key: value for key, value in text.items() if value is not ...})


def logits(folder):
    with torch.no_grad():
        return peers.model(folder)(input_ids=torch.arange(3, 19)[None]).logits


@pytest.mark.slow
def test_it_plans_at_full_size(tmp_path):
    """Inkling-2-Small, but with every row of the head scored, since transformers does not count the others."""
    sizes = {"num_hidden_layers": 48, "hidden_size": 4608, "num_attention_heads": 48, "vocab_size": 201024}
    text = sizes | {"unpadded_vocab_size": 201024}
    config = {"model_type": "inkling2", "text_config": text, "vision_config": {}}
    assert full_size.assert_plans(config, tmp_path, tp=4, pp=4, ep=8, etp=1) > 500e9


def test_the_releases_spelling_of_the_config_is_the_same_model(saved, tmp_path):
    twin = saved / "hf"
    wanted = logits(twin)
    release = {"intermediate_size": 20, "sconv_kernel_size": 3, "model_max_length": 256}
    with_text(twin, **release, moe_intermediate_size=..., conv_kernel_size=..., max_position_embeddings=...)
    result = reshard.convert(saved / "torch_dist", tmp_path / "out", "hf", like=twin)
    assert result.warnings == []
    assert torch.equal(logits(tmp_path / "out"), wanted)


def test_the_rows_of_the_head_that_give_no_logit_are_kept(saved, tmp_path):
    twin = with_text(saved / "hf", unpadded_vocab_size=264)
    reshard.convert(twin, tmp_path / "run", "megatron", tp=2, etp=1)
    reshard.convert(tmp_path / "run", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", twin)
    assert logits(tmp_path / "out").shape[-1] == 264


def test_a_trainers_save_that_lacks_those_rows_is_refused(saved, tmp_path):
    model = peers.model(with_text(saved / "hf", unpadded_vocab_size=264))
    with pytest.raises(reshard.InputError, match=r"lm_head.weight.*\[264, 24\]"):
        reshard.plan(save_verl(tmp_path / "actor", model.state_dict(), model.config, (2,)), to="hf")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layer_types": ...}, "local_layer_ids differs from layer_types"),
        ({"intermediate_size": 40}, "intermediate_size differs from moe_intermediate_size"),
        ({"swa_num_key_value_heads": 4}, "swa_num_key_value_heads"),
        ({"use_value_norm_no_gamma": False}, "use_value_norm_no_gamma"),
        ({"n_shared_experts": 1}, "n_shared_experts"),
    ],
)
def test_a_config_that_its_loaders_would_read_differently_is_refused(change, words, saved):
    with pytest.raises(reshard.InputError, match=words):
        reshard.plan(with_text(saved / "hf", **change), to="megatron")


@pytest.mark.parametrize(
    "key", ["d_rel", "n_layers_per_attn_res_block", "log_scaling_alpha", "mlp_up_softcap", "final_logit_softcapping"]
)
def test_a_config_that_contradicts_the_run_is_refused(key, saved):
    twin = saved / "hf"
    with_text(twin, **{key: weights.config(twin)["text_config"][key] + 1})
    with pytest.raises(reshard.InputError, match=f"{key} is .* in the config but"):
        reshard.plan(saved / "torch_dist", to="hf", like=twin)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tp": 2, "etp": 2}, "--etp 1"),
        ({"pp": 2, "vpp": 2}, "Leave out --vpp"),
        ({"layers": "0-2"}, "--layers cannot leave out"),
        ({"vocab_size": 300}, "unpadded_vocab_size"),
    ],
)
def test_what_would_be_another_model_or_would_not_load_is_refused(options, words, saved):
    with pytest.raises(reshard.InputError, match=words):
        reshard.plan(saved / "hf", to="megatron", **options)


def in_whole_blocks(twin):
    """The twin's config at widths that MXFP8 and NVFP4 can hold, with new weights."""
    config = weights.config(with_text(twin, hidden_size=64, moe_intermediate_size=32))
    config["vision_config"]["text_hidden_size"] = 64
    return wide_twins.save_random(twin, config)


def test_the_mxfp8_release_is_decoded_and_written_again(saved, tmp_path):
    twin = in_whole_blocks(saved / "hf")
    values = weights.load(twin)

    def quantise(tensors):
        for key in [key for key in tensors if key.endswith(EXPERTS)]:
            experts, rows, columns = tensors[key].shape
            exponents = torch.randint(118, 124, (experts, rows, columns // 32), dtype=torch.uint8)
            scales = torch.exp2(exponents - 127.0).repeat_interleave(32, -1)
            tensors[key] = (tensors[key] / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale"] = exponents
            values[key] = tensors[key].float() * scales

    declared = {"quant_method": "fp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"}
    weights.edit_config(weights.edit(twin, quantise), quantization_config=declared)
    (twin / "hf_quant_config.json").write_text(json.dumps({"model": {"parameter_groups": []}}))
    reshard.convert(twin, tmp_path / "run", "megatron", ep=2)
    reshard.convert(tmp_path / "run", tmp_path / "plain", "hf")
    peers.assert_same_values(tmp_path / "plain", values)
    assert not (tmp_path / "plain/hf_quant_config.json").exists()

    reshard.convert(tmp_path / "run", tmp_path / "again", "hf", like=twin, dtype="like")
    assert weights.load(tmp_path / "again").keys() == weights.load(twin).keys()
    assert (tmp_path / "again/hf_quant_config.json").exists()
    reshard.convert(tmp_path / "again", tmp_path / "decoded", "hf", dtype="bf16")
    peers.assert_same_values(tmp_path / "decoded", values)


def test_the_nvfp4_release_can_only_be_copied(saved, tmp_path):
    def quantise(tensors):
        for key in [key for key in tensors if key.endswith(EXPERTS)]:
            experts, rows, columns = tensors[key].shape
            tensors[key] = torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8)
            tensors[f"{key}_scale"] = torch.ones(experts, rows, columns // 16).to(torch.float8_e4m3fn)
            tensors[f"{key}_amax"] = torch.ones(experts)
            tensors[f"{key}_outer_scale_denominator"] = torch.tensor(1536.0)

    twin = weights.edit(in_whole_blocks(saved / "hf"), quantise)
    weights.edit_config(twin, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    reshard.convert(twin, tmp_path / "copy", "hf")
    weights.assert_same(tmp_path / "copy", twin)
    with pytest.raises(reshard.InputError, match=r"largest value.*cannot decode"):
        reshard.plan(twin, to="megatron")


def test_the_forward_check_refuses_it(saved, tmp_path):
    with pytest.raises(reshard.InputError, match="forward check"):
        reshard.convert(saved / "hf", tmp_path / "out", "megatron", verify="forward")
    assert not (tmp_path / "out").exists()
