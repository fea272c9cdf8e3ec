"""What an adapter does to each weight, and one name for that weight whoever saved it. Needs no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard.containers.dcp import Chunk
from reshard.errors import InputError

Rows = NDArray[np.int64]
TABLE = "embed_tokens.weight"
HEAD = "lm_head.weight"
SCORE = "score.weight"
_SYNONYMS = {"block_sparse_moe": "mlp", "shared_experts": "shared_expert", "router": "gate"}
_SYNONYMS |= {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Megatron's modules, and the Hugging Face modules that each one holds.
_MODULES = {
    "embedding.word_embeddings": ("embed_tokens",),
    "decoder.final_layernorm": ("norm",),
    "input_layernorm": ("input_layernorm",),
    "pre_mlp_layernorm": ("post_attention_layernorm",),
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.linear_proj": ("self_attn.o_proj",),
    "self_attention.linear_q_proj": ("self_attn.q_proj",),
    "self_attention.linear_q_down_proj": ("self_attn.q_a_proj",),
    "self_attention.linear_q_up_proj": ("self_attn.q_b_proj",),
    "self_attention.linear_kv_down_proj": ("self_attn.kv_a_proj_with_mqa",),
    "self_attention.linear_kv_up_proj": ("self_attn.kv_b_proj",),
    "self_attention.q_layernorm": ("self_attn.q_norm",),
    "self_attention.k_layernorm": ("self_attn.k_norm",),
    "mlp.router": ("mlp.gate",),
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2": ("mlp.down_proj",),
    "mlp.shared_experts.linear_fc1": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    "mlp.shared_experts.linear_fc2": ("mlp.shared_expert.down_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),  # of a routed expert
    "linear_fc2": ("down_proj",),
}
_PLACED = {name for names in _MODULES.values() for name in names} - {"embed_tokens"}


class Stored(NamedTuple):
    """Some rows of one matrix or vector in an adapter's files."""

    chunks: list[Chunk]
    full: tuple[int, ...]  # the shape before rows are chosen
    lead: tuple[int, ...] = ()  # its layer and expert, where a key stacks them
    rows: Rows | None = None
    columns: Rows | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        rest = self.full[1:] if self.columns is None else (len(self.columns),)
        return self.full if self.rows is None else (len(self.rows), *rest)


@dataclass
class Change:
    """The weight becomes (`whole`, or else itself) + scale * b @ a."""

    whole: Stored | None = None
    a: Stored | None = None
    b: Stored | None = None
    scale: float = 1.0
    transposed: bool = False  # PEFT's factors for an embedding multiply to [hidden, vocabulary]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.a and self.b:
            return (self.b.shape[0], self.a.shape[1])[:: -1 if self.transposed else 1]
        return self.whole.shape if self.whole else ()


def plain_name(name: str) -> str:
    """A Hugging Face or PEFT name, without the wrappers and spellings that vary."""
    name = re.sub(r"^((base_model|model|language_model)\.)+", "", name).replace(".router.layer.", ".router.")
    return ".".join(_SYNONYMS.get(word, word) for word in name.split("."))


def held_by(module: str, layer: int | None, expert: int | None, classifier: bool) -> list[str]:
    """The plain names of the modules in one of Megatron's. Empty if it is unknown."""
    if module == "output_layer":
        return ["score" if classifier else "lm_head"]
    prefix = ("" if layer is None else f"layers.{layer}.") + ("" if expert is None else f"mlp.experts.{expert}.")
    return [prefix + name for name in _MODULES.get(module, ())]


def has_megatron_place(name: str) -> bool:
    """Whether a Megatron base can take a change to this weight. One to a table may untie it or swap it for a head."""
    return re.sub(r"^layers\.\d+\.(mlp\.experts\.\d+\.)?|\.(weight|bias)$", "", name) in _PLACED


def fused_rows(parts: int, total: int, args: Mapping[str, Any], ways: int = 1) -> list[Rows]:
    """Which of a Megatron weight's rows each part has. `ways` ranks each put their gate rows before their up rows."""
    rows = np.arange(total)
    heads = args["num_attention_heads"]
    groups = args["num_query_groups"] if args.get("group_query_attention") else heads
    blocks, shares = {1: (1, [1]), 2: (ways, [1, 1]), 3: (groups, [heads // groups, 1, 1])}[parts]
    if total % (blocks * sum(shares)):
        raise InputError(f"The adapter has a fused matrix of {total} rows, which the base has not. Check --adapter.")
    split = np.split(rows.reshape(blocks, sum(shares), -1), np.cumsum(shares)[:-1], axis=1)
    return [part.ravel() for part in split]


def unchecked(what: str) -> InputError:
    return InputError(f"The forward check cannot apply {what}, so it could not prove this merge. Use --verify bytes.")


def misfit(name: str, change: Change, shape: object) -> InputError:
    return InputError(
        f"The adapter gives {name!r} the shape {list(change.shape)}, which does not fit the base's {shape}. "
        "Give the base that it was trained on."
    )
