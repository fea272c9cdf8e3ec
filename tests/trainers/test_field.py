"""Post-training's other outputs: value heads, nested folders, and PEFT's newer adapters."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import reshard
from tests.support import tiny, weights
from tests.support.trainers import save_verl
from tests.trainers import saves

CAUSAL, BY_TOKEN = transformers.AutoModelForCausalLM, transformers.AutoModelForTokenClassification
IDS = torch.arange(3, 19)[None]


def logits(folder, ids=IDS, kind=CAUSAL):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model(ids).logits.detach()


def assert_expected(out, case, kind=CAUSAL):
    wanted = load_file(case / "expected.safetensors")
    found = logits(out, wanted["input_ids"], kind)
    torch.testing.assert_close(found, wanted["logits"][..., : found.shape[-1]], rtol=0, atol=1e-4)
    return found


@pytest.mark.parametrize(
    ("name", "source", "options"),
    [
        ("nested_run_folder", "actor", {}),
        ("nested_run_folder", "actor/dist_ckpt", {}),
        ("nemo2_prefix", "weights", {"like": "like"}),
        ("nemo2_prefix", ".", {"like": "like"}),
        ("lora_fused_experts", "base", {"adapter": "adapter"}),
        ("lora_resized_vocab", "base", {"adapter": "adapter"}),
    ],
)
def test_each_computes_what_its_trainer_did(name, source, options, tmp_path):
    case = saves.field(name, tmp_path)
    reshard.convert(case / source, tmp_path / "out", "hf", **{key: case / path for key, path in options.items()})
    assert assert_expected(tmp_path / "out", case).shape[-1] == (128 if "resized" in name else 120)


def test_verls_newer_megatron_folders(tmp_path):
    case, run = saves.field("nested_run_folder", tmp_path), tmp_path / "run"
    (run / "global_step_3/actor").mkdir(parents=True)
    (case / "actor").rename(run / "global_step_3/actor/model")
    (run / "latest_checkpointed_iteration.txt").write_text("3")
    reshard.convert(run, tmp_path / "out", "hf")
    assert_expected(tmp_path / "out", case)


def test_a_bare_decoders_keys(tmp_path):
    source = saves.field("bare_model_keys", tmp_path) / "in"
    reshard.convert(source, tmp_path / "mcore", "megatron")
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", {f"model.{key}": value for key, value in weights.load(source).items()})
    assert torch.equal(logits(tmp_path / "out"), logits(source))


@pytest.mark.parametrize(
    "named", ["Qwen2ForTokenClassification", "Qwen2ForSequenceClassification", "Qwen2ForCausalLM", ""]
)
def test_a_critic_whatever_its_config_says(named, tmp_path):
    case = saves.field("critic_value_head", tmp_path)
    like = named and weights.edit_config(case / "like", architectures=[named])
    result = reshard.convert(case / "ckpt", tmp_path / "out", "hf", like=like or None)
    assert_expected(tmp_path / "out", case, BY_TOKEN)
    assert any("has a bias" in warning for warning in result.warnings) == ("Token" not in named)
    reshard.convert(case / "ckpt", tmp_path / "mcore", "megatron", like=like or None, tp=2, pp=2)
    assert reshard.verify(tmp_path / "out", tmp_path / "mcore").ok


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize("bias", [True, False])
def test_a_token_classifier_comes_back(to, bias, tmp_path):
    source = saves.field("token_classifier", tmp_path) / "in"
    weights.edit(source, lambda tensors: tensors["score.bias"].fill_(0.25) if bias else tensors.pop("score.bias"))
    reshard.convert(source, tmp_path / "mcore", to, tp=2, pp=2, accept="num_labels")
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", source)
    assert logits(tmp_path / "out", kind=BY_TOKEN).shape == (1, 16, 1)


def test_verls_critic_has_its_policys_config(tmp_path):
    policy = tiny.build("qwen2").config
    critic = BY_TOKEN.from_config(type(policy)(**policy.to_dict() | {"num_labels": 1})).eval()
    torch.nn.init.ones_(critic.score.bias)
    policy.architectures = ["Qwen2ForCausalLM"]
    reshard.convert(save_verl(tmp_path / "critic", critic.state_dict(), policy), tmp_path / "out", "hf")
    assert torch.equal(logits(tmp_path / "out", kind=BY_TOKEN), critic(IDS).logits)


def adapted(folder, family, targets, **changes):
    model = tiny.build(family, **changes)
    model.save_pretrained(folder / "base")
    settings = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["o_proj"], target_parameters=targets, init_lora_weights=False
    )
    model = peft.get_peft_model(model, settings).eval()
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    "targets", [["gate_up_proj", "down_proj"], ["experts.down_proj"], ["gate_up_proj"]], ids="+".join
)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe", "deepseek_v3"])
def test_an_adapter_on_fused_experts(family, targets, tmp_path):
    model = adapted(tmp_path, family, targets)
    reshard.convert(tmp_path / "base", tmp_path / "out", "hf", adapter=tmp_path / "adapter")
    torch.testing.assert_close(logits(tmp_path / "out"), model(IDS).logits, rtol=0, atol=1e-4)
    assert (logits(tmp_path / "base") - logits(tmp_path / "out")).abs().max() > 0.01


def test_an_adapter_on_the_routers_parameter(tmp_path):
    model = adapted(tmp_path, "qwen3_moe", ["mlp.gate.weight"])
    reshard.convert(tmp_path / "base", tmp_path / "out", "hf", adapter=tmp_path / "adapter")
    torch.testing.assert_close(logits(tmp_path / "out"), model(IDS).logits, rtol=0, atol=1e-4)


def test_factors_the_other_way_round_are_told_by_their_shapes(tmp_path):
    """Before PEFT swapped a fused parameter's inputs and outputs, A had the outputs."""
    model = adapted(tmp_path, "qwen3_moe", ["down_proj"])
    path = tmp_path / "adapter/adapter_model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    for key in [key for key in tensors if "experts.lora_A" in key]:
        a, b = tensors[key].view(4, 3, -1), tensors[key.replace("_A", "_B")].view(-1, 3, 4)
        tensors[key], tensors[key.replace("_A", "_B")] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    weights.save(tmp_path / "adapter", tensors)
    (tmp_path / "adapter/model.safetensors").rename(path)
    reshard.convert(tmp_path / "base", tmp_path / "out", "hf", adapter=tmp_path / "adapter")
    torch.testing.assert_close(logits(tmp_path / "out"), model(IDS).logits, rtol=0, atol=1e-4)


def test_and_are_refused_where_no_shape_tells(tmp_path):
    adapted(tmp_path, "qwen3_moe", ["down_proj"], moe_intermediate_size=24)
    with pytest.raises(reshard.InputError, match="which way round"):
        reshard.inspect(tmp_path / "base", adapter=tmp_path / "adapter")
