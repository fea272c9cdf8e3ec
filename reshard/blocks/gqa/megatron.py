"""How Megatron holds grouped-query attention."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from reshard.blocks import yarn
from reshard.blocks.attention import Attention
from reshard.blocks.gqa import Gqa
from reshard.blocks.megatron import Args, as_named, column_parallel, given, row_parallel
from reshard.blocks.saved_args import MAX_LAYERS, Fields, SavedArgs
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.loaders import SWIFT
from reshard.sharding import Param, joined

LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_EARLY_BRIDGE = dict(zip(LLAMA3_CONSTANTS, ("low_freq_factor", "high_freq_factor", "old_context_len"), strict=True))
_YARN = {name: f"yarn_{name}" for name in yarn.DEFAULTS} | {"truncate": "yarn_correction_range_round_to_int"}
YARN_PREFIXED = ("rotary_scaling_factor", "mscale", "mscale_all_dim")  # in a provider, and not in the arguments


CUT_NORMS = "cut norms"  # a Build.style


class Megatron(Attention[Gqa]):
    REGISTERED = tuple(
        f"self_attention.{module}."
        for module in ("core_attention", "linear_proj", "linear_qkv", "q_layernorm", "k_layernorm")
    )
    INPUT_NORM = ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight")
    LOCAL_KEYS: ClassVar = {
        INPUT_NORM[1]: INPUT_NORM[0],
        "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    }
    LETTER = "*"
    SCALINGS = ("yarn", "llama3", "linear")
    NAMES: ClassVar = {
        **Attention.NAMES,
        "qk_norm": ("use_qk_norm", "qk_layernorm"),
        "gqa.no_rope": ("the list of layers without RoPE", "no_rope_freq"),
    }
    SETTINGS: ClassVar = {
        "output_gate": "attention_output_gate",
        "interleaved": "rotary_interleaved",
        "l2_norm": "qk_l2_norm",
    }

    def params(self) -> list[Param]:
        block = self.block
        out = (self.block.hidden, self.block.heads * self.block.v_dim)
        names = {
            "attn.sinks": "self_attention.core_attention.softmax_offset",
            "attn.gate_bias": "self_attention.output_gate_bias.bias",
        }
        state = ("self_attention.core_attention",) * (block.sinks and not self.arch.sinks)
        return [
            *column_parallel("self_attention.linear_qkv", [joined(self._qkv())], block.hidden, block.qkv_bias),
            *row_parallel("self_attention.linear_proj", "attn.out", out, block.out_bias),
            *self._norms(),
            *(dataclasses.replace(p, neighbours=state) for p in as_named(block, names, cut="sinks gate_bias")),
        ]

    def _norms(self) -> list[Param]:
        word = "norm" if self.block.wide_norm and self.loader == SWIFT else "layernorm"
        names = {f"attn.{x}_norm": f"self_attention.{x}_{word}.weight" for x in "qk"}
        return as_named(self.block, names, **{"cut" if self.build.style == CUT_NORMS else "stateful": "q_norm k_norm"})

    def _qkv(self) -> Iterator[tuple[str, int, int]]:
        """Group by group. megatron-core puts a group's gates after all its queries, and ms-swift after each."""
        block = self.block
        size = block.head_dim
        queries = block.query_rows // block.kv_heads
        for group in range(block.kv_heads):
            first = group * queries
            if block.output_gate and not block.gate_apart and self.loader != SWIFT:
                heads = range(first, first + queries, 2 * size)
                yield from (("attn.q", head + gate, size) for gate in (0, size) for head in heads)
            else:
                yield from ((name, first, queries) for name in ("attn.q", *["attn.gate"] * block.gate_apart))
            yield from (("attn.k", group * size, size), ("attn.v", group * block.v_dim, block.v_dim))

    def tp_sizes(self, te: bool) -> dict[str, int]:
        block = self.block
        sizes = {"attention heads": block.heads, "rows of the fused QKV": joined(self._qkv()).rows}
        return sizes | ({"KV heads": block.kv_heads} if block.wide_norm or block.value_dim else {})

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if self.block.wide_norm and self.loader != SWIFT and self.build.style != CUT_NORMS and layout.tp > 1:
            return (
                "Megatron Bridge cannot run this model's norms over all heads with TP. Use --tp 1, or --loader swift."
            )
        return None

    def tp_fault(self, tp: int, te: bool) -> str | None:
        groups = self.block.kv_heads
        return super().tp_fault(tp, te) or (f"the {groups} KV heads" if groups % tp and tp % groups else None)

    def args(self) -> Args:
        block = self.block
        kind = self.arch.rope_scaling.get("rope_type")
        if block != self.arch.attention:  # the block that changed it speaks for it
            return {}
        args = {
            "num_attention_heads": block.heads,
            "group_query_attention": block.kv_heads != block.heads,
            "num_query_groups": block.kv_heads,
            "kv_channels": block.head_dim,
            "qk_layernorm": block.qk_norm,
            **self.softmax_args(),
            "multi_latent_attention": False,
            **self.rope_args(),
            **super().args(),
        }
        if block.no_rope:
            args["no_rope_freq"] = [int(layer in block.no_rope) for layer in range(self.arch.layers)]
        if kind == "yarn":
            args |= {"position_embedding_type": "yarn", **yarn.args(self.arch, _YARN)}
        elif kind == "llama3":
            args |= {"use_rope_scaling": True, "rope_scaling_factor": yarn.factor_of(self.arch)}
        elif kind == "linear":
            args["rotary_seq_len_interpolation_factor"] = yarn.as_written(yarn.factor_of(self.arch))
        return args

    def query_weights(self) -> list[str] | None:
        block = self.block
        if block.l2_norm:
            return None
        if block.qk_norm:
            return None if self.arch.get("norm.zero_centered") else ["attn.q_norm"]
        gates_among_queries = block.output_gate and not block.gate_apart
        return None if gates_among_queries else ["attn.q"]

    def gaps(self) -> Iterator[Gap]:
        if self.block.l2_norm and self.block.no_rope:
            yield Gap(
                "use_qk_norm",
                "use_qk_norm is on, which Megatron applies in the layers without RoPE too, and transformers does not.",
            )

    def rope_gaps(self) -> Iterator[Gap]:
        yield from super().rope_gaps()
        scaling = self.arch.rope_scaling
        if scaling.get("rope_type") != "llama3":
            return
        for name, fixed in LLAMA3_CONSTANTS.items():
            if scaling.get(name, fixed) != fixed:
                sentence = f"rope_scaling's {name} is {scaling[name]}, but Megatron always uses {fixed}."
                yield Gap("rope_scaling", sentence)

    def without_flags(self) -> Iterator[Gap]:
        yield from super().without_flags()
        if self.arch.rope_scaling.get("rope_type") == "linear" and (factor := yarn.factor_of(self.arch)) % 1:
            yield Gap(
                "rotary_seq_len_interpolation_factor",
                f"rope_scaling's factor is {factor}, but Megatron-LM's flag for it takes whole numbers only.",
            )

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        if saved.flag("multi_latent_attention"):
            return
        yield from super().from_args(saved)
        if heads := saved.count("num_attention_heads"):
            # num_query_groups defaults to 1, and means nothing while group_query_attention is off.
            grouped = saved.flag("group_query_attention") or not saved.given("group_query_attention")
            yield "kv_heads", (grouped and saved.count("num_query_groups")) or heads
        if head_dim := saved.count("kv_channels") or (heads and saved.count("hidden_size") // heads):
            yield "head_dim", head_dim
        yield from saved.flags(qk_norm="qk_layernorm")
        if "no_rope_freq" in saved and (layers := saved.count("num_layers", MAX_LAYERS)):
            every = (saved.raw("no_rope_freq") and saved.pattern("no_rope_freq", layers)) or [0] * layers
            marks = [(layer + 1) % every == 0 for layer in range(layers)] if isinstance(every, int) else every
            yield "gqa.no_rope", tuple(layer for layer, mark in enumerate(marks) if mark)
        if saved.given("position_embedding_type") or saved.flag("use_rotary_position_embeddings"):
            yield "rope_scaling", _read_scaling(saved)

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        fields = given(args, "rope_scaling_factor")
        if args.get("attention_output_gate"):
            fields |= given(args, "attention_output_gate")
        if args.get("position_embedding_type") == "yarn" and not args.get("multi_latent_attention"):
            usual = {_YARN[name]: yarn.DEFAULTS[name] for name in ("beta_fast", "beta_slow", "truncate")}
            fields |= usual | given(args, " ".join(_YARN.values())) | {f"yarn_{n}": args[n] for n in YARN_PREFIXED}
        return fields


def _read_scaling(saved: SavedArgs) -> dict[str, Any]:
    """Hugging Face's `rope_scaling`, with only the keys that the saved arguments give."""
    if saved.text("position_embedding_type") == "yarn":
        return yarn.from_args(saved, _YARN)
    linear = saved.number("rotary_seq_len_interpolation_factor") or 1
    if saved.flag("use_rope_scaling"):
        if linear != 1:
            raise saved.unsupported("rotary_seq_len_interpolation_factor", "two RoPE scalings at once")
        own = {ours: yarn.as_written(value) for ours, value in saved.numbers(**_EARLY_BRIDGE)}
        return {"rope_type": "llama3", "factor": saved.number("rope_scaling_factor") or 8.0, **LLAMA3_CONSTANTS, **own}
    return {"rope_type": "linear", "factor": linear} if linear != 1 else {}
