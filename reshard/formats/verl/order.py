"""The order of a transformers model's parameters, by which torch numbers an optimizer's state.

No file of another trainer shows it. Each row lists, for a kind of module, its own tensors and then its submodules, as
transformers 5 registers them. A test holds every row against transformers.
"""

from collections.abc import Iterable, Mapping

from reshard.errors import InputError

Order = Mapping[str, str]  # by the last name in a module's path that is no number

# The tensors in a state dict that are no parameters. FSDP does not shard them, and an optimizer does not count them.
BUFFERS = ("e_score_correction_bias", "layer_scalar", "tid2eid")
_PLAIN_MODULE = "weight bias"
_MLP = "gate_proj up_proj down_proj"
_NORMS = "input_layernorm post_attention_layernorm"

_LLAMA = {
    "": "model lm_head score",
    "model": "embed_tokens layers norm",
    "layers": f"self_attn mlp {_NORMS}",
    "self_attn": "q_proj k_proj v_proj o_proj q_norm k_norm",
    "mlp": _MLP,
}
_ROUTER_FIRST = _LLAMA | {
    "mlp": f"{_MLP} gate experts shared_expert shared_expert_gate",
    "experts": "gate_up_proj down_proj",
    "shared_expert": _MLP,
}
_EXPERTS_FIRST = _LLAMA | {
    "mlp": f"{_MLP} experts gate shared_experts",
    "experts": "gate_up_proj down_proj",
    "gate": "weight e_score_correction_bias",
    "shared_experts": _MLP,
}
_LATENT = _EXPERTS_FIRST | {
    "self_attn": "q_proj q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj o_proj indexer",
    "indexer": "wq_b wk k_norm weights_proj",
}
_QWEN3_NEXT = _ROUTER_FIRST | {
    "layers": f"linear_attn self_attn mlp {_NORMS}",
    "linear_attn": "dt_bias A_log conv1d in_proj_qkvz in_proj_ba norm out_proj",
}
_QWEN3_5 = _QWEN3_NEXT | {"linear_attn": "dt_bias A_log conv1d norm out_proj in_proj_qkv in_proj_z in_proj_b in_proj_a"}


def _with_qwen_tower(language: Order) -> Order:
    return {
        **language,
        "model": "visual language_model",
        "language_model": language["model"],
        "visual": "patch_embed pos_embed blocks merger deepstack_merger_list",
        "patch_embed": "proj",
        "blocks": "norm1 norm2 attn mlp",
        "attn": "qkv proj",
        "mlp": f"{language['mlp']} linear_fc1 linear_fc2 {_PLAIN_MODULE}",
        "merger": "ln_q mlp norm linear_fc1 linear_fc2",
        "deepstack_merger_list": "norm linear_fc1 linear_fc2",
    }


ORDERS: dict[str, Order] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
    **dict.fromkeys(("mixtral", "qwen2_moe", "olmoe"), _ROUTER_FIRST),
    **dict.fromkeys(("qwen3_moe", "glm4_moe", "exaone_moe"), _EXPERTS_FIRST),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"), _LATENT),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl"), _with_qwen_tower(_LLAMA)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _with_qwen_tower(_QWEN3_5)),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_next": _QWEN3_NEXT,
    "gemma3_text": _LLAMA | {"layers": f"self_attn mlp {_NORMS} pre_feedforward_layernorm post_feedforward_layernorm"},
    "minimax_m2": _ROUTER_FIRST | {"mlp": "e_score_correction_bias gate experts"},
    "hy_v3": _EXPERTS_FIRST | {"mlp": f"{_MLP} e_score_correction_bias gate experts shared_experts"},
    "gpt_oss": {
        **_LLAMA,
        "self_attn": "sinks q_proj k_proj v_proj o_proj",
        "mlp": "router experts",
        "experts": "gate_up_proj gate_up_proj_bias down_proj down_proj_bias",
    },
}


def is_buffer(key: str) -> bool:
    return key.rpartition(".")[2] in BUFFERS


def in_order(keys: Iterable[str], model_type: str) -> list[str]:
    """The keys as the model's state dict has them. Raises an InputError with the cause alone."""
    if model_type not in ORDERS:
        raise InputError(f"reshard does not know the order of the parameters of {model_type or 'this model'}.")
    names = {module: inside.split() for module, inside in ORDERS[model_type].items()}
    return sorted(keys, key=lambda key: _place(key, names))


def _place(key: str, names: Mapping[str, list[str]]) -> list[int]:
    place = []
    module = ""
    for name in key.split("."):
        if name.isdigit():
            place.append(int(name))
            continue
        inside = names.get(module) or _PLAIN_MODULE.split()
        if name not in inside:
            raise InputError(f"reshard does not know where {key} comes among the model's parameters.")
        place.append(inside.index(name))
        module = name
    return place
