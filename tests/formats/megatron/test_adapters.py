"""Megatron Bridge's and ms-swift's adapters: on every linear module, with what else they save, in any folder."""

import re
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import reshard
from tests.support import golden, peers, tiny, tiny_vision, weights
from tests.support.bridge_adapter import save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
PEERS = [f"frontier/{path.name.removesuffix('.tar.xz')}" for path in sorted(golden.ARCHIVES.glob("frontier/*.xz"))]
PEERS += peers.WITH_MTP
PEERS += ["peer_bridge_glm4_moe", "peer_bridge_gpt_oss", "peer_swift_deepseek_v3_mtp_ep2"]
TOWER_QKV = "model.visual.blocks.0.attn.qkv.weight"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
NO_LINEAR_MODULE = re.compile(r"embed|conv|norm|output_layer|\.[eh]_proj\.")
# Values that only fill a place in Bridge's model: the V of Gemma 4's full layers, and the streams of GLM's MTP layer.
FILLERS = {"frontier/bridge_gemma4": 1536, "frontier/bridge_gemma4_31b": 1536, "frontier/bridge_glm5_next": 5376}
FC1 = "decoder.layers.0.mlp.linear_fc1"


def load(folder):
    (index,) = folder.rglob(".metadata")
    stored = dcp.FileSystemReader(index.parent).read_metadata().state_dict_metadata
    state = {key: torch.zeros(item.size) for key, item in stored.items() if hasattr(item, "size")}
    dcp.load(state, checkpoint_id=index.parent, no_dist=True)
    return state


def merged(base, adapter, **options):
    out = adapter.with_name("out")
    shutil.rmtree(out, ignore_errors=True)
    reshard.convert(base, out, "hf", adapter=adapter, executor="local", **options)
    return weights.load(out)


@pytest.mark.parametrize(
    ("name", "adapter"),
    [
        ("bridge_lora_router_bias", "adapter"),
        ("bridge_lora_mamba", "adapter"),
        ("bridge_lora_deltanet", "adapter"),
        ("verl_megatron_lora", "actor"),
        ("verl_megatron_lora", "actor/model/dist_ckpt"),
    ],
)
def test_bridges_own_saves_merge_as_bridge_merged_them(tmp_path, name, adapter):
    case = golden.unpack(f"field/{name}", tmp_path)
    base = weights.load(case / "base")
    wanted = base | load_file(case / "changed.safetensors")
    if TOWER_QKV in wanted:
        # Bridge trains this matrix head by head, and its merge leaves the update in that order. In the test below,
        # Bridge's own saves of the weight show the order.
        update = (wanted[TOWER_QKV].float() - base[TOWER_QKV].float()).view(2, 3, 8, 16)
        wanted[TOWER_QKV] = (base[TOWER_QKV] + update.transpose(0, 1).reshape(48, 16)).bfloat16()
    reshard.convert(case / "base", tmp_path / "out", "hf", adapter=case / adapter, executor="local")
    found = weights.load(tmp_path / "out")
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.012, check_dtype=False)
    assert all(torch.equal(found[key], wanted[key]) for key in wanted if key.endswith("correction_bias"))


def linear_weights(state):
    """A whole model's matrices, by their modules. Only Mamba's sections stay apart in a factor."""
    modules = {}
    for key, value in state.items():
        module, is_weight, section = key.rpartition(".weight")
        axes = len(re.findall(r"(decoder\.layers|experts\.experts)\.(?!\d)", key))
        if is_weight and value.ndim == axes + 2 and not NO_LINEAR_MODULE.search(key):
            modules.setdefault(module, {})[section] = value
    return modules


def doubling(state, of_swift):
    """An adapter whose B is the weight as that tool has saved it, and whose A is the identity. Both are padded."""
    modules = linear_weights(state)
    rank = max(value.shape[-1] for sections in modules.values() for value in sections.values())
    factors = {}
    for module, sections in modules.items():
        a, b = (f"{module}.adapter.linear_{end}.weight" for end in ("in", "out"))
        if of_swift:
            a, b = (f"{module}.lora_{letter}.default.weight" for letter in "AB")
        if len(sections) > 1 and (of_swift or ".mixer." not in module):
            order = (
                ".z .x .B .C .dt" if ".mixer." in module else ".query .key .value .z .beta .alpha ._qkv ._gate _w _v"
            )
            sections = {"": torch.cat([sections[name] for name in order.split() if name in sections], -2)}
        for section, value in sections.items():
            *axes, _, columns = value.shape
            factors[a] = torch.eye(rank, columns).expand(*axes, -1, -1).contiguous()
            factors[b + section] = torch.nn.functional.pad(value, (0, rank - columns))
    return factors, rank


@pytest.mark.sample("frontier/bridge_qwen3_5_moe", "frontier/swift_nemotron_h", "peer_swift_deepseek_v3_mtp_ep2")
@pytest.mark.parametrize("name", PEERS)
def test_factors_on_every_linear_module_follow_their_weights(tmp_path, name):
    folder = golden.unpack(name, tmp_path)
    factors, rank = doubling(load(folder / "torch_dist"), of_swift="swift_" in name)
    adapter = save(tmp_path / "adapter", factors, alpha=rank)
    found = merged(folder / "hf", adapter, loader="transformers")
    base = weights.load(folder / "hf")
    doubled = [key for key in base if not torch.equal(found[key], base[key])]
    assert [key for key in doubled if not torch.equal(found[key], 2 * base[key])] == []
    adapted = linear_weights(load(folder / "torch_dist")).values()
    values = sum(value.numel() for sections in adapted for value in sections.values())
    assert sum(base[key].numel() for key in doubled) == values - FILLERS.get(name, 0)


@pytest.mark.parametrize("stacked", [True, False])
def test_qwen3_vls_tower_and_its_deepstack_mergers(tmp_path, stacked):
    base = tiny_vision.save(tmp_path / "base", "qwen3_vl")
    tower = weights.config(base)["vision_config"]
    wanted = weights.load(base)
    qkv = "model.visual.blocks.1.attn.qkv.weight"
    by_head = wanted[qkv].unflatten(0, (3, tower["num_heads"], -1)).transpose(0, 1).flatten(0, 2)
    state = {"vision_model.decoder.layers.1.self_attention.linear_qkv.weight": by_head}
    mergers = sorted(key for key in wanted if "deepstack" in key and key.endswith("linear_fc2.weight"))
    module = "vision_model.decoder.deepstack_merger_list"
    state |= {f"{module}.{number}.linear_fc2.weight": wanted[key] for number, key in enumerate(mergers)}
    factors, rank = doubling(state, of_swift=False)
    for end in ("in", "out") if stacked else ():
        name = f"linear_fc2.adapter.linear_{end}.weight"
        factors[f"{module}.{name}"] = torch.stack([factors.pop(f"{module}.{n}.{name}") for n in range(len(mergers))])
    found = merged(base, save(tmp_path / "adapter", factors, alpha=rank))
    weights.assert_same(found, wanted | {key: 2 * wanted[key] for key in (qkv, *mergers)})


def test_a_mixers_and_a_towers_factors_reach_peft(tmp_path):
    case = golden.unpack("field/bridge_lora_deltanet", tmp_path)
    reshard.convert(case / "base", tmp_path / "peft", "peft", adapter=case / "adapter", loader="transformers")
    base = transformers.AutoModelForImageTextToText.from_pretrained(case / "base", dtype=torch.float32)
    found = peft.PeftModel.from_pretrained(base, tmp_path / "peft").merge_and_unload().state_dict()
    torch.testing.assert_close(found, merged(case / "base", case / "adapter", dtype="fp32"))


def test_factors_that_peft_would_not_load_are_not_written_for_it(tmp_path):
    case = golden.unpack("field/bridge_lora_mamba", tmp_path)
    with pytest.raises(ValueError, match="incompatible with Mamba"):
        base = transformers.AutoModelForCausalLM.from_pretrained(case / "base")
        peft.get_peft_model(base, peft.LoraConfig(target_modules=["out_proj"]))
    with pytest.raises(reshard.InputError, match=r"out_proj\.weight, which is a Mamba layer's\. Merge it"):
        reshard.convert(case / "base", tmp_path / "peft", "peft", adapter=case / "adapter", loader="transformers")


def test_the_routers_bias_reaches_peft_too(tmp_path):
    case = golden.unpack("field/bridge_lora_router_bias", tmp_path)
    reshard.convert(case / "base", tmp_path / "peft", "peft", adapter=case / "adapter", loader="transformers")
    base = transformers.AutoModelForCausalLM.from_pretrained(case / "base", dtype=torch.float32)
    found = peft.PeftModel.from_pretrained(base, tmp_path / "peft").merge_and_unload().state_dict()
    assert torch.equal(found[BIAS], load_file(case / "changed.safetensors")[BIAS])


def test_a_tp_that_the_chunks_contradict_is_refused(tmp_path):
    case = golden.unpack("field/bridge_lora_deltanet", tmp_path)
    (settings,) = case.rglob("run_config.yaml")
    settings.write_text(settings.read_text().replace("tensor_model_parallel_size: 2", "tensor_model_parallel_size: 1"))
    with pytest.raises(reshard.InputError, match=r"in_proj.*order of its rows is unknown.*run_config\.yaml"):
        reshard.inspect(case / "base", adapter=case / "adapter")


@pytest.mark.parametrize("model", [{}, {"tensor_model_parallel_size": 2}])
def test_a_canonical_gate_that_two_ranks_have_cut_in_halves(tmp_path, model):
    base = tiny.save(tmp_path / "base", "llama")
    key = "model.layers.0.mlp.gate_proj.weight"
    weight = weights.load(base)[key]
    first_halves, second_halves = zip(*(share.chunk(2) for share in weight.chunk(2)), strict=True)
    state = {
        f"{FC1}.adapter.adapter_gate.linear_in.weight": torch.eye(24),
        f"{FC1}.adapter.adapter_gate.linear_out.weight": torch.cat(first_halves + second_halves),
    }
    found = merged(base, save(tmp_path / "adapter", state, alpha=24, chunks=4, **model))
    weights.assert_same(found, weights.load(base) | {key: 2 * weight})


def test_a_factor_that_all_experts_share(tmp_path):
    base = tiny.save(tmp_path / "base", "qwen3_moe")
    wanted = {key: value.float() for key, value in weights.load(base).items()}
    a, b = torch.randn(2, 4, 2, 40), torch.randn(2, 24, 2)
    for layer in range(2):
        for expert in range(4):
            wanted[f"model.layers.{layer}.mlp.experts.{expert}.down_proj.weight"] += 3 * b[layer] @ a[layer, expert]
    module = "decoder.layers.mlp.experts.experts.linear_fc2.adapter"
    adapter = save(tmp_path / "adapter", {f"{module}.linear_in.weight": a, f"{module}.linear_out.weight": b}, alpha=6)
    torch.testing.assert_close(merged(base, adapter, dtype="fp32"), wanted)


def on(module, rows, columns=24):
    return {
        f"{module}.adapter.linear_in.weight": torch.ones(2, columns),
        f"{module}.adapter.linear_out.weight": torch.ones(rows, 2),
    }


@pytest.mark.parametrize(("number", "model", "layer"), [(1, {}, 0), (0, {}, 0), (1, {"num_layers": 3}, 1)])
def test_the_keys_or_the_settings_say_how_the_layers_are_numbered(tmp_path, number, model, layer):
    base = golden.unpack("field/bridge_lora_deltanet", tmp_path) / "base"
    adapter = save(
        tmp_path / "adapter", on(f"language_model.decoder.layers.{number}.mlp.linear_fc2", 24, 56), 2, **model
    )
    before = weights.load(base)
    changed = [key for key, value in merged(base, adapter).items() if not torch.equal(value, before[key])]
    assert changed == [f"model.language_model.layers.{layer}.mlp.down_proj.weight"]


def test_factors_of_mtp_layers_are_dropped_only_on_request(tmp_path):
    base = tiny.save(tmp_path / "base", "llama")
    adapter = save(tmp_path / "adapter", on(FC1, 176) | on("mtp.layers.0.eh_proj", 24, 48), alpha=2)
    with pytest.raises(reshard.InputError, match=r"eh_proj.*has no MTP layers.*--mtp drop"):
        merged(base, adapter)
    assert merged(base, adapter, mtp="drop").keys() == weights.load(base).keys()


def test_a_table_that_is_trained_in_place_stays_tied(tmp_path):
    base = tiny.save(tmp_path / "base", "qwen2")
    key = "model.embed_tokens.weight"
    table = {"embedding.word_embeddings.weight": weights.load(base)[key].flip(0)}
    found = merged(base, save(tmp_path / "adapter", on(FC1, 176) | table, alpha=2))
    assert torch.equal(found[key], weights.load(base)[key].flip(0))
    assert "lm_head.weight" not in found
    with pytest.raises(reshard.InputError, match="factors on tied tables"):
        merged(base, save(tmp_path / "both", on("output_layer", len(found[key])) | table, alpha=2))


def test_a_whole_checkpoint_is_no_adapter(tmp_path):
    folder = golden.unpack("peer_bridge_glm4_moe", tmp_path)
    with pytest.raises(reshard.InputError, match="is not a LoRA adapter"):
        reshard.inspect(folder / "hf", adapter=folder / "torch_dist")


def test_an_adapter_with_a_bias_is_sent_to_the_flag(tmp_path):
    case = golden.unpack("field/bridge_lora_router_bias", tmp_path)
    with pytest.raises(reshard.InputError, match="this folder as --adapter"):
        reshard.inspect(case / "adapter", like=case / "base")


def test_verls_shards_take_their_alpha_and_template_from_its_export(tmp_path):
    case = golden.unpack("field/verl_megatron_lora", tmp_path)
    export = case / "actor/model/huggingface/adapter"
    (export.parent / "chat_template.jinja").write_text("{{ messages }}")
    options = {"adapter": case / "actor", "executor": "local"}
    reshard.convert(case / "base", tmp_path / "out", "hf", **options)
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ messages }}"
    weights.edit_config(export, "adapter_config.json", lora_alpha=16)
    with pytest.raises(reshard.InputError, match="--adapter, or one of its files, has changed"):
        reshard.convert(case / "base", tmp_path / "out", "hf", **options)
    weights.edit_config(export, "adapter_config.json", use_dora=True)
    with pytest.raises(reshard.InputError, match="DoRA"):
        reshard.inspect(case / "base", adapter=case / "actor")
    shutil.rmtree(export)
    with pytest.raises(reshard.InputError, match=r"run_config\.yaml is missing.*huggingface/adapter"):
        reshard.inspect(case / "base", adapter=case / "actor")
