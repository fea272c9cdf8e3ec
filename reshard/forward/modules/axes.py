"""How tensor parallelism cuts Megatron's parameters: the parts that kinds share, and all that is in no layer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from reshard.forward.arguments import Args, is_gated


class Sharding(NamedTuple):
    """How tensor parallelism cuts a parameter."""

    axis: int | None
    sections: Callable[[Args], Sequence[int]] = lambda args: [1]  # their relative sizes; a rank has its part of each
    duplicated_rows: Callable[[Args], int] | None = None  # where Transformer Engine keeps it whole, and local cuts it


COLUMN_PARALLEL = Sharding(0)
ROW_PARALLEL = Sharding(1)
REPLICATED = Sharding(None)


def column_parallel(name: str, sharding: Sharding = COLUMN_PARALLEL) -> dict[str, Sharding]:
    return {f"{name}.weight": sharding, f"{name}.bias": sharding, f"{name}.layer_norm_weight": REPLICATED}


def row_parallel(name: str) -> dict[str, Sharding]:
    return {f"{name}.weight": ROW_PARALLEL, f"{name}.bias": REPLICATED}


def replicated(*names: str, below: str = "") -> dict[str, Sharding]:
    return {below + name: REPLICATED for name in names}


def mlp_axes(prefix: str = "") -> dict[str, Sharding]:
    gate_and_up = Sharding(0, lambda args: [1, 1] if is_gated(args) else [1])
    return column_parallel(f"{prefix}linear_fc1", gate_and_up) | row_parallel(f"{prefix}linear_fc2")


def _query_rank(args: Args) -> int:
    return int(args["q_lora_rank"])


def _key_value_rank(args: Args) -> int:
    """The latent of keys and values, with the part of a key that has a position."""
    return int(args["kv_lora_rank"] + args["qk_pos_emb_head_dim"])


def mamba_sections(args: Args) -> list[int]:
    """z, x, B, C and dt."""
    heads = args.get("mamba_num_heads") or 2 * args["hidden_size"] // args["mamba_head_dim"]
    inner = heads * args["mamba_head_dim"]
    states = args["mamba_num_groups"] * args["mamba_state_dim"]
    return [inner, inner, states, states, heads]


def deltanet_sections(args: Args) -> list[int]:
    """Query, key, value, z, beta and alpha."""
    heads = args["linear_num_value_heads"]
    keys = args["linear_num_key_heads"] * args["linear_key_head_dim"]
    values = heads * args["linear_value_head_dim"]
    return [keys, keys, values, values, heads, heads]


LATENT_ATTENTION = (
    column_parallel("linear_q_proj")
    | column_parallel("linear_q_down_proj", Sharding(0, duplicated_rows=_query_rank))
    | column_parallel("linear_q_up_proj")
    | column_parallel("linear_kv_down_proj", Sharding(0, duplicated_rows=_key_value_rank))
    | column_parallel("linear_kv_up_proj")
    | row_parallel("linear_proj")
    | replicated("q_layernorm.weight", "kv_layernorm.weight")
)
IN_THIRDS = Sharding(0, lambda args: [1, 1, 1])
MAMBA_CONV = Sharding(0, lambda args: mamba_sections(args)[1:4])

# Megatron's parameters outside the decoder's layers. The first pattern that fits counts.
TABLE = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
HEAD = "output_layer.weight"
POSITIONS = "embedding.position_embeddings.weight"
OUTER = {
    TABLE: COLUMN_PARALLEL,
    **replicated(POSITIONS, FINAL_NORM, "decoder.final_norm.weight", "*.hc_head_*"),
    "mtp.layers.*.[eh]*_proj.weight": COLUMN_PARALLEL,
    "mtp.layers.*norm.weight": REPLICATED,
    HEAD: COLUMN_PARALLEL,
}
TOWERS = (
    column_parallel("*.linear_qkv")
    | column_parallel("*.linear_fc1")
    | {"*.[qk]_layernorm.weight": COLUMN_PARALLEL}
    | row_parallel("*.linear_proj")
    | row_parallel("*.linear_fc2")
    | replicated("*_layernorm.*", "*.layer_norm_bias", "*.ls[12]")
    | replicated("*class_token", "*conv1.*", "*position_embeddings.*")
    | replicated("*.patch_embed.*", "*.pos_embed.*", "*.patch_norm.*")
)
