"""--to peft: PEFT, vLLM and SGLang each compute the trained model, or reshard says which would not."""

import re
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file

import reshard
from reshard.engines import ENGINES, SGLANG, TRANSFORMERS, VLLM
from reshard.formats.peft import in_memory
from reshard.formats.peft.served import SERVED
from reshard.sources.open import SourceSpec
from tests.engines import reference, twins
from tests.engines.verdict import FAILS, MATCHES, WRONG
from tests.formats.peft.bases import save
from tests.support import golden

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following .*_pattern keys")
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# The families whose forward runs in each engine here.
_IN_BOTH = """
    deepseek_v3 ernie4_5_moe gemma3_text glm4_moe glm4_moe_lite glm4v_moe granitemoe hy_v3 kimi_k25 llama mixtral qwen2
    qwen2_5_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe
"""
_IN_VLLM = """
    exaone_moe gemma4 gpt_oss internvl llama4 minimax_m2 mistral nemotron_h olmoe qwen2_moe qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_next
"""
CHANGES = {
    "mistral": {"sliding_window": None},
    "nemotron_h": {"moe_intermediate_size": 64},  # with square experts, nothing shows which factor is which
    "qwen3_vl_moe": {"moe_intermediate_size": 384, "norm_topk_prob": True},
}
PAIRS = [
    *((VLLM, family) for family in (_IN_BOTH + _IN_VLLM).split()),
    *((SGLANG, family) for family in [*_IN_BOTH.split(), "gpt_oss"]),
]


def train(base, folder, **settings):
    """Save a random adapter, and return the logits that PEFT gives with it."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": [], **settings}
    save_tables = settings.pop("save_embedding_layers", False)
    model = peft.get_peft_model(reference.load(base)[0], peft.LoraConfig(**settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter) / 16)
    model.save_pretrained(folder, save_embedding_layers=save_tables)
    return reference.forward(model)


def by_peft(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return reference.forward(peft.PeftModel.from_pretrained(reference.load(base)[0], adapter))


def serve(engine, base, wanted, adapter, **options):
    return engine.judge(base, wanted, lora=adapter, **({"dtype": "float32"} | options))


def export(base, folder, name="out", **options):
    return reshard.convert(base, folder / name, "peft", adapter=folder / "adapter", **options)


def targets(base, family, modules):
    """PEFT's settings for every module that reshard takes an engine to apply."""
    model = reference.load(base)[0]
    found = {"target_modules": [], "target_parameters": []}
    for entry in in_memory.parameters(SourceSpec(base).open().model):
        kind = re.sub(r"^layers\.\d+\.|(?<=experts\.)\d+\.", "", entry.members[0][0])
        if len(entry.shape) != 2 or not modules.is_applied(kind):
            continue
        if (family, kind) == ("nemotron_h", "mamba.out"):  # PEFT refuses it
            continue
        module = entry.key.rpartition(".")[0]
        if kind != "router" and isinstance(model.get_submodule(module), torch.nn.Linear | torch.nn.Embedding):
            found["target_modules"].append(module)
        elif re.match("router|experts", kind) and family != "llama4":  # PEFT cannot train Llama 4's router
            found["target_parameters"].append(entry.key)
    return found


def base_of(family, wide, folder):
    if family in twins.CONFIGS:
        return twins.save(folder / "hf", family)
    base = wide(family, **CHANGES.get(family, {}))
    if family in ("hy_v3", "qwen3_vl_moe"):  # transformers saves these otherwise than the engines read them
        reshard.convert(base, folder / "megatron", "megatron")
        reshard.convert(folder / "megatron", folder / "hf", "hf", loader=VLLM)
        return folder / "hf"
    return base


def test_every_family_is_described():
    assert SERVED.keys() == in_memory.SHOWN


def test_ms_swifts_adapter_on_experts_needs_no_flag(engine, tmp_path):
    folder = golden.unpack("peer_swift_qwen3_moe_lora_tp2ep2", tmp_path)
    base = folder / "hf"
    reshard.convert(base, folder / "merged", "hf", adapter=folder / "adapter", dtype="fp32")
    wanted = reference.logits(folder / "merged")
    assert not export(base, folder).warnings
    assert reference.error(by_peft(base, folder / "out"), wanted) < 1e-4
    for adapter in ("peft", "out"):  # the first is ms-swift's own
        verdict = serve(engine, base, wanted, folder / adapter)
        assert verdict.outcome == MATCHES, verdict
    export(base, folder, "fused", loader=TRANSFORMERS)
    verdict = serve(engine, base, wanted, folder / "fused")
    assert verdict.outcome == {VLLM: FAILS, SGLANG: WRONG}[engine.name], verdict


@pytest.mark.parametrize(("engine", "family"), PAIRS, indirect=["engine"])
@pytest.mark.sample("sglang-qwen3_moe")
def test_an_engine_applies_every_module_that_is_listed_for_it(engine, family, wide, tmp_path):
    base = base_of(family, wide, tmp_path)
    wanted = train(base, tmp_path / "adapter", **targets(base, family, getattr(SERVED[family], engine.name)))
    export(base, tmp_path, loader=engine.name)
    options = {"enable_lora_embedding_modules": True} if engine.name == VLLM else {}
    if family == "gpt_oss":  # both round some steps to bf16
        options |= {"tolerance": 1e-2} if engine.name == VLLM else {"dtype": "bfloat16", "tolerance": 0.15}
    verdict = serve(engine, base, wanted, tmp_path / "out", **options)
    assert verdict.outcome == MATCHES, verdict
    assert reference.error(reference.logits(base), wanted) > 4 * verdict.tolerance


@pytest.mark.parametrize("strengths", [{}, {"rank_pattern": {r"1\.mlp\.experts\.\w+": 2}}], ids=["equal", "unequal"])
@pytest.mark.parametrize("family", [family for family, served in SERVED.items() if served.peft_joins_experts])
@pytest.mark.sample("mixtral-unequal")
def test_peft_joins_the_factors_by_expert(family, strengths, tmp_path):
    base = save(family, tmp_path)
    linear = ["down_proj"] if family == "mimo_v2_flash" else ["o_proj"]
    wanted = train(base, tmp_path / "adapter", target_modules=linear, target_parameters=EXPERTS, **strengths)
    assert export(base, tmp_path).verify["ok"]
    assert any(".experts.0." in key for key in load_file(tmp_path / "out/adapter_model.safetensors"))
    assert reference.error(by_peft(base, tmp_path / "out"), wanted) < 1e-4
    reshard.convert(base, tmp_path / "merged", "hf", adapter=tmp_path / "out", dtype="fp32")
    assert reference.error(reference.logits(tmp_path / "merged"), wanted) < 1e-4


def test_mixtrals_experts_have_one_spelling_for_all(engine, wide, tmp_path):
    wanted = train(wide("mixtral"), tmp_path / "adapter", target_parameters=EXPERTS)
    assert not export(wide("mixtral"), tmp_path).warnings
    verdict = serve(engine, wide("mixtral"), wanted, tmp_path / "out")
    assert verdict.outcome == MATCHES, verdict


def test_vllm_reads_the_patterns_of_experts(vllm, wide, tmp_path):
    settings = {"rank_pattern": {r"1\.mlp\.experts\.\w+": 2}, "alpha_pattern": {"k_proj": 20}}
    base = wide("qwen3_moe")
    wanted = train(base, tmp_path / "adapter", target_modules=ATTENTION, target_parameters=EXPERTS, **settings)
    (warning,) = export(base, tmp_path).warnings
    assert "SGLang would stop at the other rank" in warning
    verdict = serve(vllm, base, wanted, tmp_path / "out")
    assert verdict.outcome == MATCHES, verdict


# An engine, a family, what is trained, and whether --loader of that engine then works.
SILENT = {
    "fused": (SGLANG, "granitemoe", {"target_parameters": EXPERTS}, True),
    "alpha": (SGLANG, "qwen3", {"target_modules": ATTENTION, "alpha_pattern": {"o_proj": 24}}, False),
    "saved": (SGLANG, "qwen3", {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]}, False),
    "orphan": (SGLANG, "qwen3", {"target_modules": ["v_proj", "up_proj"]}, False),
    "lone": (SGLANG, "qwen3_moe", {"target_modules": ["o_proj"], "target_parameters": EXPERTS[1:]}, False),
    "router": (VLLM, "qwen3_moe", {"target_modules": ["o_proj"], "target_parameters": ["gate.weight"]}, False),
    "renamed": (VLLM, "mixtral", {"target_modules": ["o_proj"], "target_parameters": ["gate.weight"]}, True),
    "shared": (VLLM, "hy_v3", {"target_modules": ["gate_proj", "up_proj"]}, True),
    "table": (VLLM, "qwen3", {"target_modules": ["embed_tokens"]}, True),
    "whole_table": (VLLM, "qwen3", {"target_modules": ["lm_head"], "save_embedding_layers": True}, False),
    "rotated": (VLLM, "llama4", {"target_modules": r".*language_model.*\.[qkv]_proj"}, False),
    "latent": (VLLM, "deepseek_v3", {"target_modules": ["kv_b_proj"]}, False),
}


@pytest.mark.parametrize(("engine", "case"), [(SILENT[case][0], case) for case in SILENT], indirect=["engine"])
@pytest.mark.sample("sglang-alpha", "vllm-renamed")
def test_what_an_engine_would_skip_needs_a_loader(engine, case, wide, tmp_path):
    _, family, settings, curable = SILENT[case]
    base = base_of(family, wide, tmp_path)
    wanted = train(base, tmp_path / "adapter", **settings)
    if curable:
        with pytest.raises(reshard.InputError, match="Say which program will load the output with --loader"):
            export(base, tmp_path)
    else:  # PEFT's own adapter fails there in the same way
        assert any("merge the adapter" in warning for warning in export(base, tmp_path, "copy").warnings)
    export(base, tmp_path, "for_peft", loader=TRANSFORMERS)
    assert reference.error(by_peft(base, tmp_path / "for_peft"), wanted) < 1e-4
    verdict = serve(engine, base, wanted, tmp_path / "for_peft")
    assert verdict.outcome == WRONG, verdict
    if curable:
        told = export(base, tmp_path, loader=engine.name).warnings
        assert any("--enable-lora-embedding-modules" in warning for warning in told) == (case == "table")
    else:
        with pytest.raises(reshard.InputError, match="merge the adapter, with --to hf"):
            export(base, tmp_path, loader=engine.name)


LOUD = {
    "rank": (SGLANG, "qwen3", {"target_modules": ATTENTION, "rank_pattern": {"o_proj": 2}}, "buffer shape"),
    "queries": (SGLANG, "qwen3", {"target_modules": ["q_proj"]}, "v_proj"),
    "norm": (VLLM, "qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]}, "modules_to_save"),
    "bias": (VLLM, "qwen2", {"target_modules": ["q_proj"], "bias": "all"}, "unsupported LoRA weight"),
}


@pytest.mark.parametrize(("engine", "case"), [(LOUD[case][0], case) for case in LOUD], indirect=["engine"])
@pytest.mark.sample("vllm-norm")
def test_what_an_engine_would_stop_at_is_a_warning(engine, case, wide, tmp_path):
    _, family, settings, words = LOUD[case]
    base = wide(family)
    wanted = train(base, tmp_path / "adapter", **settings)
    assert any(f"{ENGINES[engine.name]} would stop at" in warning for warning in export(base, tmp_path).warnings)
    assert words in serve(engine, base, wanted, tmp_path / "out").failure
    with pytest.raises(reshard.InputError, match="merge the adapter, with --to hf"):
        export(base, tmp_path, "other", loader=engine.name)
