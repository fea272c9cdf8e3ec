"""LoRA merges, against PEFT's own, ms-swift's own, and the sum done unsharded in torch."""

import argparse
import json

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers

import reshard
from tests.support import golden, tiny, weights
from tests.support.fp8 import fp8_release


def assert_within_one_step(found, wanted):
    assert found.keys() == wanted.keys()
    for key, value in wanted.items():
        assert found[key].dtype == value.dtype
        assert ((found[key].float() - value.float()).abs() <= value.float().abs() * 2**-7 + 1e-7).all(), key


@pytest.mark.parametrize("name", [name for name in golden.ADAPTED if "_lora_" in name])
@pytest.mark.parametrize(
    ("base", "adapter"), [("hf", "peft"), ("hf", "adapter"), ("torch_dist", "peft"), ("torch_dist", "adapter")]
)
def test_goldens_merge_as_swift_merged_them(tmp_path, name, base, adapter):
    folder = golden.unpack(name, tmp_path)
    options = {"adapter": folder / adapter, "like": folder / "hf"}
    reshard.convert(folder / base, tmp_path / "mcore", "megatron-legacy", tp=4, **options)
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    assert_within_one_step(weights.load(tmp_path / "out"), weights.load(folder / "merged_hf"))
    assert reshard.verify(folder / base, tmp_path / "mcore", **options).ok
    assert not reshard.verify(folder / "hf", tmp_path / "mcore").ok


def trained(base, folder, auto=transformers.AutoModelForCausalLM, model_options=(), **settings):
    model = auto.from_pretrained(base, dtype=torch.float32, **dict(model_options))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "llama",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"k_proj": 2, r"1\.mlp\..*": 3},
                "alpha_pattern": {"v_proj": 1},
            },
        ),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["input_layernorm"]}),
        ("qwen2", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "bias": "lora_only"}),
        ("qwen2", {"target_modules": ["lm_head"]}),
    ],
)
def test_the_merged_model_computes_what_peft_computes(tmp_path, family, settings):
    base = tiny.save(tmp_path / "hf", family)
    model, ids = trained(base, tmp_path / "lora", **settings), torch.arange(16)[None]
    reshard.convert(base, tmp_path / "out", "hf", adapter=tmp_path / "lora", dtype="fp32")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert (merged(ids).logits - model(ids).logits).abs().max() < 1e-4


def test_a_classifier_adapter_on_a_causal_base(tmp_path):
    base, auto = tiny.save(tmp_path / "hf", "llama"), transformers.AutoModelForSequenceClassification
    model, ids = trained(base, tmp_path / "lora", auto, {"num_labels": 3}, task_type="SEQ_CLS"), torch.arange(16)[None]
    reshard.convert(base, tmp_path / "out", "hf", adapter=tmp_path / "lora", dtype="fp32")
    assert (
        auto.from_pretrained(tmp_path / "out", dtype=torch.float32)(ids).logits - model(ids).logits
    ).abs().max() < 1e-4


def by_hand(folder, base, modules, **config):
    """A PEFT adapter of rank 2 and scale 3. Returns the merge in fp32."""
    factors, merged = {}, dict(base)
    for module in modules:
        weight = base[f"{module}.weight"]
        a, b = torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2)
        factors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        merged[f"{module}.weight"] = weight.float() + 3 * b @ a
    folder.mkdir()
    safetensors.torch.save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6, **config}))
    return merged


def test_an_fp8_base_with_adapters_on_an_expert_and_the_router(tmp_path):
    exact = fp8_release(tmp_path / "hf", [16, 16], "qwen3_moe")
    merged = by_hand(tmp_path / "lora", exact, ["model.layers.1.mlp.gate", "model.layers.0.mlp.experts.3.up_proj"])
    reshard.convert(tmp_path / "hf", tmp_path / "out", "hf", adapter=tmp_path / "lora")
    assert_within_one_step(weights.load(tmp_path / "out"), {key: value.bfloat16() for key, value in merged.items()})
    assert "quantization_config" not in weights.config(tmp_path / "out")


@pytest.mark.parametrize(
    ("config", "base", "message"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa"),
        ({"r": 4}, {}, "shape"),
        ({"base_model_name_or_path": "acme/wide"}, {"hidden_size": 48}, "does not fit.*acme/wide"),
        ({}, {"num_hidden_layers": 1}, r"layers\.1\.mlp\.up_proj\.lora_A"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, config, base, message):
    by_hand(
        tmp_path / "lora", weights.load(tiny.save(tmp_path / "own", "llama")), ["model.layers.1.mlp.up_proj"], **config
    )
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(tiny.save(tmp_path / "hf", "llama", **base), tmp_path / "out", "hf", adapter=tmp_path / "lora")


@pytest.mark.parametrize("to", ["hf", "peft"])
@pytest.mark.parametrize(
    ("key", "twin", "shape"),
    [
        ("model.norm.weight", "model.norm.modules_to_save.weight", ()),
        ("model.layers.1.mlp.up_proj.lora_A.weight", "model.layers.1.mlp.up_proj.lora_A.default.weight", (2,)),
    ],
)
def test_two_copies_of_a_tensor_in_an_adapter_must_be_equal(tmp_path, key, twin, shape, to):
    base = tiny.save(tmp_path / "hf", "llama")
    adapter = tmp_path / "lora"
    by_hand(adapter, weights.load(base), ["model.layers.1.mlp.up_proj"])
    path = adapter / "adapter_model.safetensors"
    saved = safetensors.torch.load(path.read_bytes())
    values = torch.randn(*shape, weights.config(base)["hidden_size"])
    saved[f"base_model.model.{key}"] = values
    options = {"adapter": adapter, "executor": "local", "loader": "transformers"}

    safetensors.torch.save_file(saved | {f"base_model.model.{twin}": values + 1}, path)
    with pytest.raises(reshard.InputError, match=r"should hold the same values\. Remove the copy"):
        reshard.convert(base, tmp_path / "out", to, **options)

    safetensors.torch.save_file(saved | {f"base_model.model.{twin}": values.clone()}, path)
    assert reshard.convert(base, tmp_path / "out", to, **options).verify["ok"]


def test_another_adapter_is_another_conversion(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    reshard.convert(folder / "hf", tmp_path / "out", "hf", adapter=folder / "peft")
    weights.edit_config(folder / "peft", "adapter_config.json", lora_alpha=16)
    with pytest.raises(reshard.InputError, match="--adapter, or one of its files, has changed"):
        reshard.convert(folder / "hf", tmp_path / "out", "hf", adapter=folder / "peft")


def test_a_merge_that_the_forward_check_cannot_judge_is_refused_before_any_write(tmp_path):
    folder = golden.unpack("llama_tp2pp2", tmp_path)
    by_hand(tmp_path / "lora", weights.load(folder / "hf"), ["lm_head"])
    with pytest.raises(reshard.InputError, match="--verify bytes"):
        reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", adapter=tmp_path / "lora", verify="forward")
    assert not (tmp_path / "out").exists()


def test_swifts_b_is_refused_when_the_saving_tp_is_in_doubt(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    weights.edit_config(folder / "adapter", "args.json", tensor_model_parallel_size=4)
    with pytest.raises(reshard.InputError, match="order of its rows"):
        reshard.convert(folder / "hf", tmp_path / "out", "hf", adapter=folder / "adapter")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_bridge_adapter_fused_and_canonical(tmp_path):
    base = tiny.save(tmp_path / "hf", "qwen3_moe")
    hf = {key: value.float() for key, value in weights.load(base).items()}
    shapes = {"self_attention.linear_qkv.adapter": ((), 160), "mlp.experts.experts.linear_fc1.adapter": ((4,), 80)}
    shapes |= {"mlp.router.adapter": ((), 4)}
    state, deltas = {}, []
    for module, (experts, rows) in shapes.items():
        a, b = torch.randn(2, *experts, 2, 24), torch.randn(2, *experts, rows, 2)
        state |= {f"decoder.layers.{module}.linear_in.weight": a, f"decoder.layers.{module}.linear_out.weight": b}
        deltas.append(4 * b @ a)
    for layer, (qkv, fc1, router) in enumerate(zip(*deltas, strict=True)):
        at = f"model.layers.{layer}."
        for x, part in zip("qkv", qkv.view(4, 40, 24).split([24, 8, 8], 1), strict=True):
            hf[f"{at}self_attn.{x}_proj.weight"] += part.flatten(0, 1)
        for expert, (gate, up) in enumerate(fc1.view(4, 2, 40, 24)):
            hf[f"{at}mlp.experts.{expert}.gate_proj.weight"] += gate
            hf[f"{at}mlp.experts.{expert}.up_proj.weight"] += up
        hf[f"{at}mlp.gate.weight"] += router

    def merged(name, state):
        dcp.save(state, checkpoint_id=tmp_path / name, no_dist=True)
        torch.save({"args": argparse.Namespace()}, tmp_path / name / "common.pt")
        (tmp_path / name / "run_config.yaml").write_text(
            "peft: {_target_: megatron.bridge.peft.lora.LoRA, alpha: 8, dim: 2}"
        )
        reshard.convert(base, tmp_path / f"{name}-out", "hf", adapter=tmp_path / name)
        reshard.convert(base, tmp_path / f"{name}-peft", "peft", adapter=tmp_path / name, loader="transformers")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        peft.PeftModel.from_pretrained(loaded, tmp_path / f"{name}-peft").merge_and_unload().bfloat16().save_pretrained(
            tmp_path / "by-peft"
        )
        assert_within_one_step(weights.load(tmp_path / "by-peft"), weights.load(tmp_path / f"{name}-out"))
        return weights.load(tmp_path / f"{name}-out")

    assert_within_one_step(merged("fused", state), {key: value.bfloat16() for key, value in hf.items()})
    a, b, key = torch.randn(2, 24), torch.randn(32, 2), "model.layers.1.self_attn.k_proj.weight"
    module = "decoder.layers.1.self_attention.linear_qkv.adapter.adapter_k"
    found = merged("canonical", {f"{module}.linear_in.weight": a, f"{module}.linear_out.weight": b})
    assert_within_one_step(found, weights.load(base) | {key: (weights.load(base)[key].float() + 4 * b @ a).bfloat16()})


@pytest.mark.parametrize(
    ("setting", "words"),
    [({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "rope_type"), ({"use_mup": True}, "muP")],
)
def test_an_adapter_that_was_trained_under_other_settings_is_refused(setting, words, tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    assert reshard.plan(folder / "hf", "hf", adapter=folder / "adapter").differences == []
    for path in (folder / "adapter").rglob("args.json"):
        weights.edit_config(path.parent, path.name, **setting)
    with pytest.raises(reshard.InputError, match=f"{words}.*--accept adapter_settings"):
        reshard.convert(folder / "hf", tmp_path / "out", "hf", adapter=folder / "adapter")


def test_an_adapter_of_experts_whose_rows_alternated_is_refused(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_moe_lora_tp2ep2", tmp_path)
    for path in (folder / "adapter").rglob("args.json"):
        weights.edit_config(path.parent, path.name, moe_mlp_glu_interleave_size=4, moe_grouped_gemm=True)
    with pytest.raises(reshard.InputError, match="an adapter of its experts holds gate and up rows in alternating"):
        reshard.convert(folder / "hf", tmp_path / "out", "hf", adapter=folder / "adapter")
