"""What vLLM 0.36 and SGLang 1.0 do with each family's adapters. tests/engines/test_adapters.py holds it against them.

A module is named as a layer's logical tensor is, such as `attn.q` or `experts.down`, and these are patterns for that.
One that no pattern has is taken to be skipped without an error, as most are.
"""

import re
from typing import NamedTuple

from reshard.families.renames import NO_RENAMES, Renames

_EVERYTHING = ".*"
TABLES = "embed|head"
_USUAL = r"attn\.(q|k|v|out|q_down|q_up|kv_down)|(mlp|shared|experts)\.(gate|up|down)"
_SHARED_GATE = r"shared\.weighting"
_ROTATED = r"attn\.[qk]"  # Llama 4's rows are put in another order as the base loads, and an adapter's are not


class Modules(NamedTuple):
    applies: str
    skips: str = ""  # of those
    stops_at: str = ""  # with an error

    def is_applied(self, module: str) -> bool:
        if self.is_error(module) or re.fullmatch(self.skips, module):
            return False
        return re.fullmatch(self.applies, module) is not None

    def is_error(self, module: str) -> bool:
        return re.fullmatch(self.stops_at, module) is not None


def _vllm(also: str = "", skips: str = "", stops_at: str = "") -> Modules:
    return Modules(rf"{_USUAL}|{_SHARED_GATE}|deltanet\..*|{TABLES}|{also}", skips, stops_at)


def _sglang(also: str = "", skips: str = "", stops_at: str = "") -> Modules:
    return Modules(rf"{_USUAL}|attn\.kv_up|{TABLES}|{also}", skips, f"{_SHARED_GATE}|{stops_at}")


class AdapterSupport(NamedTuple):
    vllm: Modules = _vllm()
    sglang: Modules = _sglang()
    vllm_fuses_experts: bool = False  # SGLang never does
    peft_joins_experts: bool = False  # whether it can read factors by expert
    peft_doubles_rank: bool = False  # whether it then finds the joined rank by itself
    vllm_renames: Renames = NO_RENAMES  # from transformers' names
    expert_renames: Renames = NO_RENAMES  # and further, of factors by expert
    interleaves_experts: bool = False  # SGLang then needs one A for the gate and the up projection


_UNSHOWN = Modules("")
_NO_TABLES = _vllm(stops_at=TABLES)
_ROUTER = _vllm(also="router", stops_at=TABLES)
_GATED_ATTENTION = _sglang(stops_at=r"attn\.[qkv]|deltanet\.(qkvz|ba|out)")  # it takes q_proj to be half as tall
_MOE = AdapterSupport(peft_joins_experts=True, peft_doubles_rank=True)
_DEEPSEEK = _MOE._replace(vllm=_NO_TABLES)
_MIXTRAL = AdapterSupport(
    _vllm(also="router"),
    peft_joins_experts=True,
    vllm_renames={r"\.mlp\.": ".block_sparse_moe."},
    expert_renames={"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
)
_QWEN3_5 = AdapterSupport(sglang=_sglang(also=r"deltanet\.out"))
SERVED = {
    "beam": _MOE._replace(vllm=_vllm(also=r"attn\.gate", stops_at=TABLES), sglang=_sglang(also=r"attn\.gate")),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "deepseek_v4": AdapterSupport(_UNSHOWN, _UNSHOWN),
    "ernie4_5_moe": _MOE._replace(vllm=_ROUTER),
    "exaone_moe": _MOE,
    "gemma3_text": AdapterSupport(_NO_TABLES, _sglang(skips=TABLES)),
    "gemma4": AdapterSupport(_ROUTER, _sglang(skips=TABLES, stops_at=_USUAL), vllm_fuses_experts=True),
    "glm4_moe": _MOE._replace(vllm=_ROUTER),
    "glm4_moe_lite": _MOE._replace(vllm=_ROUTER),
    "glm4v_moe": _MOE._replace(vllm=_ROUTER),
    "glm5_next": AdapterSupport(_UNSHOWN, _UNSHOWN),
    "glm_moe_dsa": _DEEPSEEK,
    "gpt_oss": AdapterSupport(_ROUTER, vllm_fuses_experts=True, interleaves_experts=True),
    "granitemoe": AdapterSupport(_vllm(stops_at="router")),
    "hy_v3": AdapterSupport(_ROUTER, peft_joins_experts=True, vllm_renames={r"\.shared_experts\.": ".shared_mlp."}),
    "inkling2": AdapterSupport(_UNSHOWN, _UNSHOWN),
    "internvl": AdapterSupport(sglang=Modules("head")),
    "kimi_k25": AdapterSupport(_NO_TABLES, vllm_renames={r"^model\.language_model\.": "language_model.model."}),
    "llama": AdapterSupport(),
    "llama4": AdapterSupport(_vllm(also="router", skips=_ROTATED), _UNSHOWN),
    "mimo_v2_flash": AdapterSupport(
        _vllm(stops_at=_EVERYTHING), _sglang(stops_at=r"attn\..*"), peft_joins_experts=True
    ),
    "minimax_m2": _MIXTRAL._replace(vllm=_ROUTER),
    "minimax_m3_vl": AdapterSupport(_vllm(stops_at=_EVERYTHING), _UNSHOWN),
    "mistral": AdapterSupport(_NO_TABLES),
    "mixtral": _MIXTRAL,
    "muse_spark": AdapterSupport(_UNSHOWN, _UNSHOWN),
    "nemotron_h": AdapterSupport(_vllm(also=r"mamba\.(in|out)"), Modules(r"attn\.(q|k|v|out)|latent\..*|head")),
    "olmoe": _MOE,
    "qwen2": AdapterSupport(),
    "qwen2_5_vl": AdapterSupport(),
    "qwen2_moe": _MOE._replace(vllm=_vllm(stops_at=_SHARED_GATE)),
    "qwen3": AdapterSupport(),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5._replace(vllm_fuses_experts=True),
    "qwen3_5_moe_text": AdapterSupport(sglang=_GATED_ATTENTION, peft_joins_experts=True),
    "qwen3_5_text": AdapterSupport(sglang=_GATED_ATTENTION),
    "qwen3_moe": _MOE,
    "qwen3_next": _MOE._replace(vllm=_NO_TABLES, sglang=_GATED_ATTENTION),
    "qwen3_vl": AdapterSupport(),
    "qwen3_vl_moe": AdapterSupport(sglang=_sglang(skips=r"mlp\..*"), vllm_fuses_experts=True),
    "qwen4_exp": AdapterSupport(_UNSHOWN, _UNSHOWN),
    "qwen4_moe": AdapterSupport(_UNSHOWN, _UNSHOWN),
    "step3p7": AdapterSupport(_UNSHOWN, _UNSHOWN),
}
