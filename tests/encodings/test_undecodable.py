"""A quantisation that reshard cannot decode is copied, and whatever needs its values is refused by its name."""

import json

import pytest
import torch

import reshard
from tests.support import tiny, weights


def codes(*shape, dtype=torch.int32):
    return torch.randint(1, 100, shape).to(dtype)


def compressed(format, **scheme):
    groups = {"group_0": {"weights": {"type": "int", "num_bits": 4, "group_size": 8} | scheme}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def gptq(rows, columns):
    return {
        "qweight": codes(columns // 8, rows),
        "qzeros": torch.zeros(1, rows // 8, dtype=torch.int32),
        "scales": torch.rand(1, rows).half(),
        "g_idx": torch.zeros(columns, dtype=torch.int32),
    }


def nf4(rows, columns):
    return {
        "weight": codes(rows * columns // 2, 1, dtype=torch.uint8),
        "weight.absmax": torch.rand(rows * columns // 64),
        "weight.quant_state.bitsandbytes__nf4": codes(77, dtype=torch.uint8),
    }


def int8(rows, columns):
    return {"weight": codes(rows, columns, dtype=torch.int8), "weight_scale": torch.rand(rows, 1)}


def reordered(rows, columns):
    return {
        "weight_packed": codes(rows, columns // 8),
        "weight_scale": torch.rand(rows, columns // 8).bfloat16(),
        "weight_shape": torch.tensor([rows, columns]),
        "weight_g_idx": torch.randperm(columns).int() // 8,
    }


def odd_scales(rows, columns):
    return {"weight": codes(rows, columns, dtype=torch.float8_e4m3fn), "weight_scale_inv": torch.rand(3, 1)}


FORMS = {  # by the words of the refusal
    "'gptq'": ({"quant_method": "gptq", "bits": 4}, gptq),
    "'bitsandbytes'": ({"quant_method": "bitsandbytes", "load_in_4bit": True}, nf4),
    "'int-quantized'": (compressed("int-quantized", num_bits=8), int8),
    "activation order": (compressed("pack-quantized", actorder="static"), reordered),
    "another layout of scales": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, odd_scales),
    "the type int8": (None, int8),
}


def stored_as(folder, form):
    settings, arrays = FORMS[form]
    tiny.save(folder, "llama")

    def change(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            made = arrays(*tensors.pop(key).shape)
            tensors.update({key.removesuffix("weight") + leaf: array for leaf, array in made.items()})

    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4}))
    weights.edit(folder, change)
    return weights.edit_config(folder, quantization_config=settings or ...)


@pytest.mark.parametrize("form", FORMS)
def test_it_is_copied_into_other_shards_and_never_cast(form, tmp_path):
    source = stored_as(tmp_path / "in", form)
    result = reshard.convert(source, tmp_path / "out", "hf", max_shard_size="4KB")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    weights.assert_same(tmp_path / "out", source)
    beside = {path: data for path, data in weights.contents(source).items() if "safetensors" not in path}
    assert beside.items() <= weights.contents(tmp_path / "out").items()
    assert not result.dropped and any(form in warning for warning in result.warnings)
    assert reshard.verify(source, tmp_path / "out").ok and reshard.verify(tmp_path / "out").ok
    with pytest.raises(reshard.InputError, match=f"{form}.*cannot decode"):
        reshard.convert(source, tmp_path / "cast", "hf", dtype="bf16")


def test_whatever_needs_its_values_or_its_layers_is_refused(tmp_path):
    source = stored_as(tmp_path / "in", "'gptq'")
    other = stored_as(tmp_path / "other", "'gptq'")
    plain = tiny.save(tmp_path / "plain", "llama")
    out = tmp_path / "out"
    edits = [{"dtype": "fp8"}, {"layers": "0"}, {"vocab_size": 512}, {"mtp": "drop"}, {"verify": "forward"}]
    refused = [
        *(lambda edit=edit: reshard.convert(source, out, "hf", **edit) for edit in edits),
        lambda: reshard.convert(source, out, "megatron"),
        lambda: reshard.average([source, other], out, "hf"),
        lambda: reshard.convert(plain, out, "hf", dtype="like", like=source),
        lambda: reshard.convert(plain, out, "hf", fill_from=source),
        lambda: reshard.diff(plain, source),
        lambda: reshard.args(source),
    ]
    for call in refused:
        with pytest.raises(reshard.InputError, match=r"'gptq'.*cannot decode"):
            call()
        assert not out.exists()


def test_plain_weights_are_not_copied_under_its_config(tmp_path):
    plain = tiny.save(tmp_path / "plain", "llama")
    (plain / "config.json").unlink()
    with pytest.raises(reshard.InputError, match="'gptq'"):
        reshard.convert(plain, tmp_path / "out", "hf", like=stored_as(tmp_path / "in", "'gptq'"))
