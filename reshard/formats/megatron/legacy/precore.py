"""Rank files from before megatron-core: nested dicts, other names, and three orders of QKV rows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from reshard.errors import InputError
from reshard.formats.megatron.params import EMBEDDING, FINAL_NORM, OUTPUT, Param
from reshard.model import Arch
from reshard.pieces import Strip
from reshard.sharding import Section

_WHOLE_KEYS = {
    "language_model.embedding.word_embeddings.weight": EMBEDDING,
    "language_model.output_layer.weight": OUTPUT,
    "word_embeddings_for_head.weight": OUTPUT,
    "lm_head.weight": OUTPUT,
    "decoder.final_norm.weight": FINAL_NORM,
}
_WORDS = (
    ("language_model.encoder.", "decoder."),
    ("language_model.transformer.", "decoder."),
    (".attention.", ".self_attention."),
    (".query_key_value.", ".linear_qkv."),
    (".self_attention.dense.", ".self_attention.linear_proj."),
    (".dense_h_to_4h.", ".linear_fc1."),
    (".dense_4h_to_h.", ".linear_fc2."),
    (".input_norm.", ".input_layernorm."),
    (".post_attention_norm.", ".pre_mlp_layernorm."),
    (".post_attention_layernorm.", ".pre_mlp_layernorm."),
)


def is_precore(state: dict[str, Any]) -> bool:
    return isinstance(state.get("language_model"), dict)


def flatten(state: dict[str, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if isinstance(value, dict) and depth < 4:
            yield from flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value


def core_name(key: str) -> str:
    for old, new in _WORDS:
        key = key.replace(old, new)
    return _WHOLE_KEYS.get(key, key)


def old_qkv(param: Param, arch: Arch, version: float, tp: int, where: str) -> Param:
    """The fused QKV as checkpoint_version 0 (each rank's q, k, v in turn) or 1 (row by row) ordered it."""
    if arch.kv_heads != arch.heads or version not in (0, 1):
        raise InputError(
            f"{where} has checkpoint_version {version:g}, whose order of QKV rows is not defined for this model. "
            "If its rows are grouped by KV head, save it again with checkpoint_version 3.0."
        )
    rows = arch.heads * arch.head_dim
    names = [strip.tensor for strip in param.strips[:3]]
    if version == 1:
        strips = [Strip(name, 0, rows, part, 3) for part, name in enumerate(names)]
    else:
        share = rows // tp
        strips = []
        for rank in range(tp):
            for part, name in enumerate(names):
                strips.append(Strip(name, rank * share, share, (3 * rank + part) * share))
    return dataclasses.replace(param, sections=(Section(3 * rows, tuple(strips)),))
