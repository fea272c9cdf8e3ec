"""The names of a model's modules in transformers. PEFT goes by those, and they can differ from the files' names.

tests/formats/peft/test_peft_names.py holds each family here against transformers and PEFT.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping

from reshard.checkpoint.checkpoint import Description
from reshard.families.family import Family, Fused, Names
from reshard.formats.hf.keys import Entry, entries

LAST_OF_EXPERTS = "down_proj"  # of the parameters of fused experts
Renames = Mapping[str, str | None]  # applied to a key in turn. None is for an array that no one parameter matches
NO_RENAMES: Renames = {}

_STREAMS: Renames = {r"\.hc_(attn|ffn)_": r".\1_hc."}
_DEEPSEEK_V4: Renames = {
    **_STREAMS,
    r"^(model\.)?hc_head_": "model.hc_head.hc_",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.ffn\.gate\.bias": ".ffn.gate.e_score_correction_bias",
    r"\.ffn\.": ".mlp.",
    r"\.attn\.": ".self_attn.",
    r"\.indexer\.(compressor\.)?": ".compressor.indexer.",
    r"\.weights_proj\.": ".scorer.weights_proj.",
    r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.(compressor|indexer)\.norm\.": r".\1.kv_norm.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.ape$": ".position_bias",
    r"\.attn_sink$": ".sinks",
}
_KIMI_K25: Renames = {
    r"\.wqkv\.": None,
    r"\.encoder\.blocks\.": ".layers.",
    r"\.encoder\.final_layernorm\.": ".final_layernorm.",
    r"\.wo\.": ".attn.proj.",
    r"\.(fc|norm)1\.": r".\g<1>2.",
    r"\.(fc|norm)0\.": r".\g<1>1.",
    r"\.pos_emb\.weight": ".pos_emb.position_embeddings",
    r"\.proj\.0\.": ".in_proj.",
    r"\.proj\.2\.": ".out_proj.",
}
_MINIMAX_M3: Renames = {
    r"\.index_([qk])_norm\.": r".indexer.\1_norm.",
    r"\.patch_merge_mlp\.": ".multi_modal_projector.merge_",
    r"\.vision_model\.(encoder\.)?": ".",
    r"\.patch_embedding\.": ".proj.",
}
_AS_IN_THEIR_FILES = """
    beam deepseek_v2 deepseek_v3 deepseek_v32 gemma3_text gemma4 glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss granitemoe
    hy_v3 internvl llama llama4 mistral mixtral muse_spark nemotron_h olmoe qwen2 qwen2_5_vl qwen2_moe qwen3 qwen3_5
    qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe
"""  # but for their prefixes and their fused experts
RENAMES: Mapping[str, Renames] = {
    **{model_type: {} for model_type in _AS_IN_THEIR_FILES.split()},
    "deepseek_v4": _DEEPSEEK_V4,
    "ernie4_5_moe": {r"\.moe_statics\.": ".gate.moe_statics."},
    "exaone_moe": {r"\.mlp\.e_score": ".mlp.gate.e_score"},
    "glm5_next": {
        **_STREAMS,
        r"\.[qkv]_conv1d\.": None,
        r"\.self_attn\.(f_[ab]_proj|A_log|dt_bias)": r".self_attn.forget_gate.\1",
    },
    "kimi_k25": _KIMI_K25,
    "mimo_v2_flash": {r"\.attention_sink_bias$": ".sinks"},
    "minimax_m2": {r"\.block_sparse_moe\.": ".mlp."},
    "minimax_m3_vl": _MINIMAX_M3,
    "qwen4_exp": {r"\.ngram_embedding\.shard_": None},
}
# The spelling of the experts, where their family has none that is fused.
_FUSED: Mapping[str, Names] = {
    "deepseek_v4": {
        "experts.gate": Fused("mlp.experts.gate_up_proj", ("gate", "up")),
        "experts.up": Fused("mlp.experts.gate_up_proj", ("gate", "up")),
        "experts.down": Fused("mlp.experts.down_proj", ("down",)),
    }
}


def parameters(model: Description) -> Iterator[Entry]:
    """The model's arrays, under the names of its parameters. One that matches no parameter has an empty key."""
    renames = RENAMES.get(model.family.model_type, {})
    for entry in entries(_as_loaded(model), model.arch):
        if not entry.mtp:
            yield entry._replace(key=renamed(entry.key, renames))


def _as_loaded(model: Description) -> Family:
    """The family with fused experts, and with the prefixes that transformers gives every model."""
    family = model.family
    names = {**family.names, **_FUSED.get(family.model_type, {})}
    for spelling in (family.names, *family.other_names):
        down = spelling.get("experts.down")
        if isinstance(down, Fused) and down.key.endswith(f".{LAST_OF_EXPERTS}"):
            names |= spelling
            break
    body = "model.language_model." if model.arch.vision else "model."
    prefixes = sorted(family.prefixes, key=lambda prefixes: prefixes.body != body)
    return dataclasses.replace(family, names=names, prefixes=prefixes)


def renamed(key: str, renames: Renames) -> str:
    for pattern, replacement in renames.items():
        if replacement is not None:
            key = re.sub(pattern, replacement, key)
        elif re.search(pattern, key):
            return ""
    return key
