"""What an adapter does to each weight, and one name for that weight whoever saved it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard.containers.dcp import Chunk
from reshard.errors import InputError
from reshard.forward.request import Sizes

Rows = NDArray[np.int64]
TABLE = "embed_tokens.weight"
HEAD = "lm_head.weight"
SCORE = "score.weight"
_SYNONYMS = {
    "block_sparse_moe": "mlp",
    "shared_experts": "shared_expert",
    "router": "gate",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}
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


class AdapterArray(NamedTuple):
    """Some rows of one matrix or vector in an adapter's files."""

    chunks: list[Chunk]
    full: tuple[int, ...]  # the shape before rows are chosen
    lead: tuple[int, ...] = ()  # its layer and expert, where a key stacks them
    rows: Rows | None = None
    columns: Rows | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.rows is None:
            return self.full
        if self.columns is None:
            return (len(self.rows), *self.full[1:])
        return (len(self.rows), len(self.columns))


@dataclass
class WeightChange:
    """The weight becomes (`whole`, or else itself) + scale * b @ a."""

    whole: AdapterArray | None = None
    a: AdapterArray | None = None
    b: AdapterArray | None = None
    scale: float = 1.0
    transposed: bool = False  # PEFT's factors for an embedding multiply to [hidden, vocabulary]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.a and self.b:
            rows = self.b.shape[0]
            columns = self.a.shape[1]
            return (columns, rows) if self.transposed else (rows, columns)
        return self.whole.shape if self.whole else ()


def plain_name(name: str) -> str:
    """A Hugging Face or PEFT name, without the wrappers and spellings that vary."""
    name = re.sub(r"^((base_model|model|language_model)\.)+", "", name).replace(".router.layer.", ".router.")
    return ".".join(_SYNONYMS.get(word, word) for word in name.split("."))


def held_by(module: str, layer: int | None, expert: int | None, classifier: bool) -> list[str]:
    """The plain names of the modules in one of Megatron's. Empty if it is unknown."""
    if module == "output_layer":
        return ["score" if classifier else "lm_head"]
    prefix = ""
    if layer is not None:
        prefix += f"layers.{layer}."
    if expert is not None:
        prefix += f"mlp.experts.{expert}."
    return [prefix + name for name in _MODULES.get(module, ())]


def has_megatron_place(name: str) -> bool:
    """Whether a Megatron base can take a change to this weight. One to a table may untie it or swap it for a head."""
    return re.sub(r"^layers\.\d+\.(mlp\.experts\.\d+\.)?|\.(weight|bias)$", "", name) in _PLACED


def fused_rows(parts: int, total: int, sizes: Sizes, ways: int = 1) -> list[Rows]:
    """Which of a Megatron weight's rows each part has. `ways` ranks each put their gate rows before their up rows."""
    rows = np.arange(total)
    if parts == 1:
        return [rows]
    if parts == 2:
        blocks = ways
        shares = [1, 1]
    else:  # each group has its queries, its key and its value
        blocks = sizes.kv_heads
        shares = [sizes.heads // sizes.kv_heads, 1, 1]
    if total % (blocks * sum(shares)):
        raise InputError(f"The adapter has a fused matrix of {total} rows, which the base has not. Check --adapter.")
    split = np.split(rows.reshape(blocks, sum(shares), -1), np.cumsum(shares)[:-1], axis=1)
    return [part.ravel() for part in split]


def unchecked(what: str) -> InputError:
    return InputError(f"The forward check cannot apply {what}, so it could not prove this merge. Use --verify bytes.")


def misfit(name: str, change: WeightChange, shape: object) -> InputError:
    return InputError(
        f"The adapter gives {name!r} the shape {list(change.shape)}, which does not fit the base's {shape}. "
        "Give the base that it was trained on."
    )
