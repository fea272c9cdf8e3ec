"""A reference that is a base and a LoRA adapter."""

import dataclasses
import json
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import reshard
from reshard.errors import InputError
from reshard.forward.driver.preflight import require_checkable
from reshard.sources.locations import store_at
from tests.forward.helpers import convert, edit, located, open_side
from tests.support import golden, tiny, tiny_vision
from tests.support.bridge_adapter import save as save_bridge

pytestmark = pytest.mark.slow
DENSE, SPARSE = "peer_swift_qwen3_lora_tp2", "peer_swift_qwen3_moe_lora_tp2ep2"
Q = "model.layers.0.self_attn.q_proj"


def adapted(base, adapter, **options):
    """Opened without the adapter, so that nothing of the merge under test takes part."""
    return dataclasses.replace(open_side(base, **options), adapter=store_at(adapter, None, "source"))


def save_peft(path, base, scales, whole=(), size=0.1, **config):
    """Write an adapter of rank 4 for the modules in `scales`, and return it with the merge that it should give."""
    generator, tensors = torch.Generator().manual_seed(1), {}
    merged = shutil.copytree(base, path.with_name("merged"))

    def merge(weights):
        for module, scale in scales.items():
            weight, table = weights[f"{module}.weight"], "embed" in module
            rows, columns = weight.shape[::-1] if table else weight.shape
            a, b = (torch.randn(shape, generator=generator) * size for shape in ((4, columns), (rows, 4)))
            names = ("lora_embedding_A", "lora_embedding_B") if table else ("lora_A.weight", "lora_B.weight")
            tensors.update({f"base_model.model.{module}.{name}": t for name, t in zip(names, (a, b), strict=True)})
            delta = scale * b.double() @ a.double()
            weights[f"{module}.weight"] = (weight + (delta.T if table else delta)).bfloat16()
        for name in whole:
            weights[name] = tensors[f"base_model.model.{name}"] = weights[name].roll(1, 0)

    edit(merged, merge)
    path.mkdir()
    save_file(tensors, path / "adapter_model.safetensors")
    (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8, **config}))
    return path, merged


@pytest.mark.parametrize("name", [DENSE, SPARSE])
def test_each_base_with_each_adapter_is_ms_swifts_own_merge(run, tmp_path, name):
    folder = golden.unpack(name, tmp_path)
    for base, options in (("hf", {}), ("torch_dist", {"like": folder / "hf"})):
        for adapter in ("peft", "adapter"):
            result = run(adapted(folder / base, folder / adapter, **options), folder / "merged_hf")
            assert located(result) is None, (base, adapter)
            assert result["whole_model"]["all"]["max_error"] < 1e-4


def test_our_merge_passes(run, tmp_path):
    folder = golden.unpack(DENSE, tmp_path)
    target = convert(folder / "hf", tmp_path / "out", tp=2, adapter=folder / "adapter")
    source = open_side(folder / "hf", adapter=folder / "adapter")
    assert located(run(source, target)) is None
    assert located(run(source, target, "bf16")) is None
    assert (
        located(run(source, convert(folder / "hf", tmp_path / "wide", "hf", dtype="fp32", adapter=folder / "peft")))
        is None
    )


def test_fc1_decoded_for_another_tp_fails(run, tmp_path):
    """The fault of ms-swift's own merge at TP1."""
    folder = golden.unpack(DENSE, tmp_path)
    args = json.loads((folder / "adapter/args.json").read_text())
    (folder / "adapter/args.json").write_text(json.dumps(args | {"tensor_model_parallel_size": 1}))
    assert located(run(adapted(folder / "hf", folder / "adapter"), folder / "merged_hf")) == (0, "mlp", None)


def test_one_unmerged_expert_is_located(run, tmp_path):
    folder = golden.unpack(SPARSE, tmp_path)
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    edit(folder / "merged_hf", lambda tensors: tensors.update({name: load_file(folder / "hf/model.safetensors")[name]}))
    assert located(run(adapted(folder / "hf", folder / "adapter"), folder / "merged_hf")) == (1, "expert", 2)


def test_a_lost_adapter_of_about_one_bf16_step_fails(run, tmp_path):
    base = tiny.save(tmp_path / "base", "llama")
    adapter, merged = save_peft(tmp_path / "peft", base, {"model.layers.1.mlp.down_proj": 2}, size=0.01)
    assert located(run(adapted(base, adapter), merged)) is None
    assert located(run(adapted(base, adapter), base)) == (1, "mlp", None)


def test_patterns_rslora_router_embedding_and_saved_modules(run, tmp_path):
    base = tiny.save(tmp_path / "base", "mixtral")
    moe = "model.layers.1.block_sparse_moe"
    scales = {Q: 4, "model.layers.1.self_attn.v_proj": 10, f"{moe}.gate": 4, f"{moe}.experts.3.w3": 4}
    whole = ("lm_head.weight", "model.norm.weight", "model.layers.1.input_layernorm.weight")
    settings = {"use_rslora": True, "alpha_pattern": {"layers.1.self_attn.v_proj": 20}}
    adapter, merged = save_peft(tmp_path / "peft", base, scales | {"model.embed_tokens": 4}, whole, **settings)
    assert located(run(adapted(base, adapter), merged)) is None


def test_rank_files_with_fewer_kv_heads_than_ranks_as_the_base(run, tmp_path):
    base = tiny.save(tmp_path / "base", "qwen2_moe", num_key_value_heads=1)
    modules = (
        "self_attn.k_proj",
        "self_attn.q_proj",
        "mlp.gate",
        "mlp.experts.3.up_proj",
        "mlp.shared_expert.gate_proj",
    )
    whole = ("model.norm.weight", "model.layers.1.input_layernorm.weight", "model.layers.1.self_attn.v_proj.bias")
    adapter, merged = save_peft(tmp_path / "peft", base, {f"model.layers.1.{name}": 2 for name in modules}, whole)
    assert located(run(adapted(convert(base, tmp_path / "ranks", "megatron-legacy", tp=2), adapter), merged)) is None


def test_an_adapter_on_one_of_two_tied_tables_leaves_the_other(run, tmp_path):
    base = tiny.save(tmp_path / "base", "qwen2")
    adapter, still_tied = save_peft(tmp_path / "peft", base, {"model.embed_tokens": 2})
    source = open_side(base, adapter=adapter)
    assert located(run(source, convert(base, tmp_path / "out", "hf", adapter=adapter))) is None
    assert located(run(source, still_tied)) == (None, "output", None)


def test_an_adapter_that_brings_a_classifiers_head(run, tmp_path):
    base = tiny.save(tmp_path / "base", "llama")
    adapter, _ = save_peft(tmp_path / "peft", base, {Q: 2}, task_type="SEQ_CLS", modules_to_save=["score"])
    head = {"base_model.model.score.weight": torch.randn(3, 24, generator=torch.Generator().manual_seed(2))}
    save_file(load_file(adapter / "adapter_model.safetensors") | head, adapter / "adapter_model.safetensors")
    result = run(
        open_side(base, adapter=adapter), convert(base, tmp_path / "out", tp=2, adapter=adapter, accept=["num_labels"])
    )
    assert located(result) is None
    assert len(result["whole_model"]["last_token"]["target"]) == 3


def test_an_adapter_on_a_vision_tower(run, tmp_path):
    base = tiny_vision.save(tmp_path / "base", "qwen2_5_vl")
    adapter, merged = save_peft(tmp_path / "peft", base, {Q: 2, "visual.blocks.1.attn.qkv": 2})
    assert located(run(adapted(base, adapter), merged)) is None
    assert located(run(adapted(base, adapter), base)) == (1, "vision_attention", None)
    with pytest.raises(InputError, match=r"visual\.blocks\.1\.attn\.qkv\.weight' of a Megatron base"):
        require_checkable(adapted(convert(base, tmp_path / "out"), adapter), "hf", None)


def test_an_adapter_under_megatron_bridges_names(run, tmp_path):
    folder = golden.unpack(DENSE, tmp_path)
    peft = {
        name.removeprefix("base_model.model.model.layers."): t
        for name, t in load_file(folder / "peft/adapter_model.safetensors").items()
    }

    def stack(module, factor):
        return torch.stack([peft[f"{layer}.{module}.lora_{factor}.weight"] for layer in (0, 1)])

    places = {f"self_attention.linear_qkv.adapter.adapter_{part}": f"self_attn.{part}_proj" for part in "qkv"}
    places |= {"self_attention.linear_proj.adapter": "self_attn.o_proj", "mlp.linear_fc2.adapter": "mlp.down_proj"}
    places |= {"mlp.linear_fc1.adapter": "mlp.gate_proj"}
    state = {f"decoder.layers.{key}.linear_in.weight": stack(module, "A") for key, module in places.items()}
    state |= {f"decoder.layers.{key}.linear_out.weight": stack(module, "B") for key, module in places.items()}
    fc1 = "decoder.layers.mlp.linear_fc1.adapter.linear_out.weight"
    state[fc1] = torch.cat([state[fc1], stack("mlp.up_proj", "B")], 1)
    with warnings.catch_warnings(action="ignore"):  # of the missing process group
        dcp.save(state, checkpoint_id=tmp_path / "bridge", no_dist=True)
    for alpha, place in ((8, None), (9, (0, "attention", None))):
        (tmp_path / "bridge/run_config.yaml").write_text(f"peft: {{alpha: {alpha}, dim: 4}}")
        assert located(run(adapted(folder / "hf", tmp_path / "bridge"), folder / "merged_hf")) == place


@pytest.mark.parametrize(
    ("family", "module", "config", "named"),
    [
        ("llama", Q, {"use_dora": True}, "use_dora"),
        ("llama", Q, {"peft_type": "IA3"}, "IA3"),
        ("qwen2", "model.embed_tokens", {}, "tied embeddings"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, family, module, config, named):
    base = tiny.save(tmp_path / "base", family)
    adapter, _ = save_peft(tmp_path / "peft", base, {module: 2}, **config)
    with pytest.raises(InputError, match=f"{named}.*Use --verify bytes"):
        require_checkable(adapted(base, adapter), "hf", None)


@pytest.mark.parametrize(
    ("name", "adapter"), [("bridge_lora_router_bias", "adapter"), ("verl_megatron_lora", "actor/model/dist_ckpt")]
)
def test_bridges_own_saves_are_bridges_own_merge(run, tmp_path, name, adapter):
    case = golden.unpack(f"field/{name}", tmp_path)
    changed = load_file(case / "changed.safetensors")
    merged = shutil.copytree(case / "base", tmp_path / "merged")
    edit(merged, lambda tensors: tensors.update(changed))
    source = adapted(case / "base", case / adapter)
    assert located(run(source, merged)) is None
    stale = {key: value for key, value in load_file(case / "base/model.safetensors").items() if "score" in key}
    if stale:
        edit(merged, lambda tensors: tensors.update(stale))
        assert located(run(source, merged))[0] == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_canonical_gate_of_two_ranks(run, tmp_path):
    base = tiny.save(tmp_path / "base", "llama")
    module = "decoder.layers.0.mlp.linear_fc1.adapter.adapter_gate"
    state = {f"{module}.linear_in.weight": torch.randn(2, 24), f"{module}.linear_out.weight": torch.randn(88, 2)}
    in_halves = save_bridge(tmp_path / "in_halves", state, alpha=1, chunks=4)
    out = convert(base, tmp_path / "out", "hf", adapter=in_halves)
    assert located(run(adapted(base, in_halves), out)) is None
    assert located(run(adapted(base, save_bridge(tmp_path / "in_order", state, alpha=1)), out)) == (0, "mlp", None)


@pytest.mark.parametrize(
    ("name", "adapter", "named"),
    [
        ("bridge_lora_deltanet", "adapter", "HybridModel"),
        ("bridge_lora_mamba", "adapter", "HybridModel"),
        ("zero3_lora", "checkpoint-1", "only from PEFT's or Megatron's own files"),
    ],
)
def test_a_trainers_adapter_that_cannot_be_run_stops_before_any_write(tmp_path, name, adapter, named):
    case = golden.unpack(f"field/{name}", tmp_path)
    with pytest.raises(InputError, match=f"{named}.*Use --verify bytes"):
        reshard.convert(case / "base", tmp_path / "out", "hf", adapter=case / adapter, verify="forward")
    assert not (tmp_path / "out").exists()
