"""NaN, infinity and matrices of zeros stop a conversion, and what sound models hold does not."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import reshard
from reshard.gaps import GapError
from tests.support import golden, tiny, weights

EXPERT = "model.layers.1.mlp.experts.2.down_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"
WIDE = {"hidden_size": 128, "moe_intermediate_size": 128, "num_attention_heads": 16}  # whole blocks
QUANTISED = ["fp8", "mxfp8", "mxfp4", "nvfp4", "int4"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("original"), "qwen3_moe", **WIDE)


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


def zero(folder, key):
    return weights.edit(folder, lambda tensors: tensors[key].view(-1).view(torch.uint8).zero_())


def plant(folder, key, value):
    def change(tensors):
        tensors[key].view(-1)[-1] = value

    return weights.edit(folder, change)


def refusal(source, target, to="hf", **options):
    with pytest.raises(GapError) as raised:
        reshard.convert(source, target, to, **options)
    with pytest.raises(reshard.InputError):
        reshard.inspect(target)
    return str(raised.value)


@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-legacy"])
def test_damage_stops_the_job_until_it_is_accepted(source, tmp_path, to):
    zero(plant(source, QUERY, torch.nan), EXPERT)
    options = {} if to == "hf" else {"tp": 2, "ep": 2}
    out = tmp_path / "out"
    message = refusal(source, out, to, **options)
    assert f"NaN or infinity in layers.0.attn.q ('{QUERY}' in model.safetensors)" in message
    assert f"zeros in layers.1.experts.2.down ('{EXPERT}' in model.safetensors)" in message
    assert "--accept not_finite --accept zeros" in message
    assert "NaN" not in refusal(source, out, to, accept="not_finite", **options)

    done = reshard.convert(source, out, to, accept=["zeros", "not_finite"], **options)
    assert done.resumed_bytes > done.write_bytes
    assert [row["name"] for row in done.verify["bytes"]["differences"]] == ["not_finite", "zeros"]
    assert done.accepted == weights.config(out, "reshard.json")["accepted"] == ["not_finite", "zeros"]
    assert reshard.verify(source, out).ok


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_one_value_is_found_in_every_float_type(source, tmp_path, dtype, value):
    weights.save(source, {key: tensor.to(dtype) for key, tensor in weights.load(source).items()})
    plant(source, QUERY, torch.finfo(dtype).max)
    plant(source, "model.norm.weight", value)
    assert "infinity in norm ('model.norm.weight' in model.safetensors)." in refusal(source, tmp_path / "out")


def test_a_cast_that_overflows_is_not_blamed_on_the_source(source, tmp_path):
    weights.save(source, {key: tensor.float() for key, tensor in weights.load(source).items()})
    plant(source, QUERY, torch.finfo(torch.float32).max)
    assert "layers.0.attn.q (as this conversion makes it)" in refusal(source, tmp_path / "out", dtype="bf16")


def test_negative_zeros_are_zeros_and_one_value_is_enough(source, tmp_path):
    weights.edit(source, lambda tensors: tensors[EXPERT].mul_(0))
    assert EXPERT in refusal(source, tmp_path / "out")
    assert reshard.convert(plant(source, EXPERT, 1e-38), tmp_path / "other", "hf").verify["ok"]


def test_a_download_whose_second_half_is_zeros_is_counted(source, tmp_path):
    data = (source / "model.safetensors").read_bytes()
    (source / "model.safetensors").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    wiped = [key for key, tensor in weights.load(source).items() if not tensor.any()]
    assert f"and {len(wiped) - 3} more" in refusal(source, tmp_path / "out")


@pytest.mark.parametrize("dtype", ["fp16", "fp32", *QUANTISED])
def test_zeros_are_found_after_a_change_of_type(source, tmp_path, dtype):
    message = refusal(zero(source, EXPERT), tmp_path / "out", dtype=dtype, loader="vllm")
    assert f"zeros in layers.1.experts.2.down ('{EXPERT}' in model.safetensors), where" in message


@pytest.mark.parametrize("dtype", QUANTISED)
def test_wiped_codes_or_scales_are_found_whether_or_not_they_are_decoded(source, tmp_path, dtype):
    reshard.convert(source, tmp_path / "sound", "hf", dtype=dtype, loader="vllm")
    keys = [key for key in weights.load(tmp_path / "sound") if key.startswith(EXPERT) and "shape" not in key]
    assert len(keys) >= 2
    for key in keys:
        damaged = zero(shutil.copytree(tmp_path / "sound", tmp_path / key), key)
        for result in ("keep", "bf16"):
            assert repr(key) in refusal(damaged, tmp_path / f"{key}-{result}", dtype=result)


@pytest.mark.parametrize(
    ("dtype", "ending"),
    [("fp8", ""), ("fp8", "_scale_inv"), ("mxfp8", "_scale"), ("mxfp4", "_scale"), ("nvfp4", "_scale")],
)
def test_a_code_or_a_scale_that_is_nan_is_found(source, tmp_path, dtype, ending):
    packed = tmp_path / "packed"
    reshard.convert(source, packed, "hf", dtype=dtype, loader="vllm")

    def change(tensors):
        tensor = tensors[EXPERT + ending]
        tensor.view(-1).view(torch.uint8)[: tensor.element_size()] = 0xFF

    message = refusal(weights.edit(packed, change), tmp_path / "out")
    assert f"infinity in layers.1.experts.2.down ('{EXPERT}{ending}'" in message


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_a_megatron_source_is_named_by_its_own_key(source, tmp_path, to):
    reshard.convert(zero(source, QUERY), tmp_path / "run", to, tp=2, accept="zeros")
    assert "self_attention.linear_qkv.weight' in " in refusal(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("position", [0, 1])
def test_an_average_does_not_hide_a_wiped_source(original, source, tmp_path, position):
    sources = [original]
    sources.insert(position, zero(source, EXPERT))
    with pytest.raises(GapError, match=f"{EXPERT}' in model.safetensors{' of the source 2' * position}\\)"):
        reshard.average(sources, tmp_path / "out", "hf")


def fresh_lora(base, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj", "embed_tokens"])
    peft.get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=False)
    assert sum(not tensor.any() for tensor in weights.load(folder).values()) == 5
    return folder


def test_a_fresh_lora_passes_and_does_not_hide_a_wiped_base(source, tmp_path):
    adapter = fresh_lora(source, tmp_path / "adapter")
    assert reshard.verify(adapter).findings == []
    for to in ("hf", "peft"):
        assert reshard.convert(source, tmp_path / to, to, adapter=adapter, loader="transformers").verify["ok"]
        assert reshard.verify(tmp_path / to).findings == []

    trained = {key: torch.randn_like(tensor) for key, tensor in weights.load(adapter).items()}
    weights.save(adapter, trained)
    (adapter / "model.safetensors").replace(adapter / "adapter_model.safetensors")
    assert QUERY in refusal(zero(source, QUERY), tmp_path / "out", adapter=adapter)


@pytest.mark.parametrize("to", ["hf", "peft"])
@pytest.mark.parametrize(("factor", "value"), [("lora_A", 0), ("lora_B", torch.nan)])
def test_a_damaged_adapter_is_named(source, tmp_path, to, factor, value):
    adapter = fresh_lora(source, tmp_path / "adapter")
    tensors = weights.load(adapter)
    key = next(key for key in tensors if f"q_proj.{factor}" in key)
    weights.save(adapter, tensors | {key: torch.full_like(tensors[key], value)})
    (adapter / "model.safetensors").replace(adapter / "adapter_model.safetensors")
    options = {"adapter": adapter, "loader": "transformers"}
    assert f"'{key}' in adapter_model.safetensors" in refusal(source, tmp_path / "out", to, **options)
    assert [finding["tensor"] for finding in reshard.verify(adapter).findings] == [key]


def test_biases_and_padding_may_be_zero(tmp_path):
    def change(tensors):
        for key in tensors:
            if "bias" in key or "sinks" in key:
                tensors[key].zero_()

    source = weights.edit(tiny.save(tmp_path / "source", "gpt_oss"), change)
    assert reshard.convert(source, tmp_path / "out", "megatron", tp=2, etp=1, vocab_multiple=1024).verify["ok"]


def test_only_a_norm_that_is_not_zero_centred_must_have_values(source, tmp_path):
    assert "zeros in norm (" in refusal(zero(source, "model.norm.weight"), tmp_path / "plain")

    sizes = {"hidden_size": 32, "vocab_size": 64, "num_hidden_layers": 4, "num_experts": 4, "num_experts_per_tok": 2}
    fresh = tmp_path / "fresh"
    transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(**sizes)).save_pretrained(fresh)
    assert not weights.load(fresh)["model.norm.weight"].any()
    options = {"to": "megatron", "loader": "bridge"}
    assert reshard.convert(fresh, tmp_path / "run", **options).verify["ok"]  # its gated norms are stored as zeros

    gated = "model.layers.0.linear_attn.norm.weight"
    assert "layers.0.deltanet.norm" in refusal(zero(fresh, gated), tmp_path / "minus one", **options)


def test_with_no_family_only_a_layers_weight_must_have_values(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text(json.dumps({"model_type": "novel"}))
    zeros = ["a.token_type_embeddings.weight", "a.rel_pos_h", "a.queue", "experts.down_proj_bias", "a.lora_B.weight"]
    sound = {key: torch.zeros(16, 16) for key in zeros}
    sound |= {"a.weight": torch.randn(16, 16), "experts.down_proj": torch.randn(3, 16, 16)}
    sound |= {"a.input_max": torch.tensor(torch.inf), "a.norm.weight": torch.zeros(16)}
    weights.save(source, sound)
    assert reshard.convert(source, tmp_path / "sound", "hf").verify["ok"]

    sound["experts.down_proj"][1] = 0
    weights.save(source, sound | {"a.weight": torch.zeros(16, 16), "a.input_max": torch.tensor(torch.nan)})
    found = {(finding["kind"], finding["tensor"]) for finding in reshard.verify(source).findings}
    assert found == {("zeros", "a.weight"), ("zeros", "experts.down_proj[1]"), ("not_finite", "a.input_max")}
    assert "experts.down_proj[1]" in refusal(source, tmp_path / "out")


def test_a_reward_models_one_row_counts_as_a_matrix(tmp_path):
    config = transformers.AutoConfig.for_model("llama", **tiny.BASE, num_labels=1)
    transformers.LlamaForSequenceClassification(config).save_pretrained(tmp_path / "source")
    assert "score.weight" in refusal(zero(tmp_path / "source", "score.weight"), tmp_path / "out")


@pytest.mark.parametrize("name", golden.NAMES)
def test_no_golden_checkpoint_shows_damage(name, tmp_path):
    for config in golden.unpack(name, tmp_path).glob("hf/config.json"):
        assert reshard.verify(config.parent).findings == []
