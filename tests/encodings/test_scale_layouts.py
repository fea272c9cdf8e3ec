"""FP8 whose scales are not one for each block of a matrix: by tensor under the blocks' name, and by KV head."""

import math

import pytest
import torch
import transformers

import reshard
from reshard.containers.state_dict import file_arrays
from reshard.forward.rank.hf.quantised import find_quantised
from reshard.sources.locations import store_at
from tests.encodings import forms
from tests.support import peers, tiny, weights

E4M3 = torch.float8_e4m3fn


def decoded_by_the_check(folder):
    store = store_at(folder, None, "source")
    blobs = file_arrays(store, "model.safetensors", store.files()["model.safetensors"])
    stored = weights.load(folder)
    found = find_quantised(blobs, weights.config(folder)["quantization_config"])
    return {name: weight.decode(*(stored[key] for key in weight.stored)).bfloat16() for name, weight in found.items()}


def by_tensor(folder, axes, block):
    """Quantises each projection as transformers does with no blocks. Returns the values."""
    values = weights.load(folder)

    def change(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            scale = (tensors[key].abs().max() / 448).bfloat16()
            tensors[key] = (tensors[key].float() / scale).clamp(-448, 448).to(E4M3)
            tensors[f"{key}_scale_inv"] = scale.reshape((1,) * axes)
            tensors[key.replace(".weight", ".activation_scale")] = torch.tensor(0.5).bfloat16()
            values[key] = tensors[key].float() * scale.float()

    weights.edit(folder, change)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    weights.edit_config(folder, quantization_config=settings)
    return {key: value.bfloat16() for key, value in values.items()}


@pytest.mark.parametrize(
    ("model_type", "axes", "block"),
    [("llama", 0, None), ("acme", 0, None), ("llama", 1, [8, 8]), ("acme", 0, [8, 8]), ("llama", 2, None)],
)
def test_one_scale_inv_for_a_whole_matrix(model_type, axes, block, tmp_path):
    source = weights.edit_config(tiny.save(tmp_path / "in", "llama"), model_type=model_type)
    wanted = by_tensor(source, axes, block)
    reshard.convert(source, tmp_path / "out", "hf", dtype="bf16")
    peers.assert_same_values(tmp_path / "out", wanted)
    assert forms.declared(tmp_path / "out") == {}
    reshard.convert(source, tmp_path / "kept", "hf")
    weights.assert_same(tmp_path / "kept", source)
    checked = decoded_by_the_check(source)
    weights.assert_same(checked, {key: value for key, value in wanted.items() if key.endswith("_proj.weight")})


def quantised(matrix, block):
    """The codes, scales and values of one matrix in ordinary blocks."""
    grid = [math.ceil(size / block) for size in matrix.shape]
    scales = torch.rand(grid) / 100 + 0.001
    spread = torch.kron(scales, torch.ones(block, block))[: matrix.shape[0], : matrix.shape[1]]
    codes = (matrix.float() / spread).clamp(-448, 448).to(E4M3)
    return codes, scales, (codes.float() * spread).bfloat16()


def mimo(folder, head_dim=24, v_head_dim=16, block=16, by_head=(0,)):
    """Three layers, of which the first two are full. Those in `by_head` are cut so. Returns the values."""
    torch.manual_seed(0)
    config = transformers.MiMoV2FlashConfig(
        vocab_size=64,
        hidden_size=40,
        intermediate_size=16,
        moe_intermediate_size=8,
        n_routed_experts=4,
        num_experts_per_tok=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        num_hidden_layers=3,
        layer_types=["full_attention", "full_attention", "sliding_attention"],
        mlp_layer_types=["dense", "sparse", "sparse"],
    )
    transformers.MiMoV2FlashForCausalLM(config).bfloat16().save_pretrained(folder)
    values = weights.load(folder)

    def change(tensors):
        for layer in range(3):
            k, v = (f"model.layers.{layer}.self_attn.{x}_proj.weight" for x in "kv")
            if layer not in by_head:
                for key in (k, v):
                    tensors[key], tensors[f"{key}_scale_inv"], values[key] = quantised(tensors[key], block)
                continue
            heads = zip(tensors[k].split(head_dim), tensors[v].split(v_head_dim), strict=True)
            codes, scales, decoded = zip(*(quantised(torch.cat(head), block) for head in heads), strict=True)
            for into, ending, parts, cut in (
                (tensors, "", codes, head_dim),
                (tensors, "_scale_inv", scales, math.ceil(head_dim / block)),
                (values, "", decoded, head_dim),
            ):
                into[k + ending] = torch.cat([part[:cut] for part in parts])
                into[v + ending] = torch.cat([part[cut:] for part in parts])

    weights.edit(folder, change)
    weights.edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [block, block]})
    return values


def keys_and_values(tensors):
    return {key: value for key, value in tensors.items() if key.endswith(("k_proj.weight", "v_proj.weight"))}


@pytest.mark.parametrize(
    "sizes", [{}, {"by_head": (1,)}, {"by_head": (0, 1), "head_dim": 18, "v_head_dim": 23, "block": 8}]
)
def test_keys_and_values_that_were_cut_into_blocks_by_head(sizes, tmp_path):
    """The first two have a layer of each kind, with value arrays of equal shapes."""
    source = tmp_path / "in"
    wanted = keys_and_values(mimo(source, **sizes))
    reshard.convert(source, tmp_path / "out", "hf", dtype="bf16")
    weights.assert_same(keys_and_values(weights.load(tmp_path / "out")), wanted)
    weights.assert_same(decoded_by_the_check(source), wanted)
    assert reshard.verify(source, tmp_path / "out").ok and reshard.verify(tmp_path / "out", source).ok
    reshard.convert(source, tmp_path / "kept", "hf", max_shard_size="2KB")
    weights.assert_same(tmp_path / "kept", source)
    reshard.convert(source, tmp_path / "mcore", "megatron", tp=2, accept="window")
    assert reshard.verify(tmp_path / "out", tmp_path / "mcore").ok


def test_by_head_without_a_family_and_in_an_average(tmp_path):
    source = tmp_path / "in"
    wanted = keys_and_values(mimo(source))
    reshard.convert(source, tmp_path / "copy", "hf")
    reshard.average([source, tmp_path / "copy"], tmp_path / "mean", "hf", dtype="bf16")
    reshard.convert(weights.edit_config(source, model_type="mimo_v2"), tmp_path / "keyed", "hf", dtype="bf16")
    for name in ("mean", "keyed"):
        weights.assert_same(keys_and_values(weights.load(tmp_path / name)), wanted)


def test_by_head_is_not_written(tmp_path):
    mimo(tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "plain", "hf", dtype="bf16")
    with pytest.raises(reshard.InputError, match="by KV head, which reshard reads and does not write"):
        reshard.convert(tmp_path / "plain", tmp_path / "out", "hf", dtype="like", like=tmp_path / "in")
