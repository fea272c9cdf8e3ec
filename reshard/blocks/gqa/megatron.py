"""How Megatron holds grouped-query attention."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks import attention, yarn
from reshard.blocks.flag_forms import on_by_default, whole_number
from reshard.blocks.gqa import Gqa
from reshard.blocks.megatron import BlockGap, HybridRole, InputNorm, MegatronBlock, ModuleNames, When, undivided
from reshard.blocks.parameters import as_named, column_parallel, column_weight, row_parallel
from reshard.blocks.saved_args import Fields, SavedArgs, marked_layers, marks_of
from reshard.blocks.settings import Always, Args, Computed, Copied, Dimension, UnlessDefault
from reshard.errors import InputError
from reshard.layout import Layout
from reshard.loaders import SWIFT
from reshard.sharding import Param, Rows, joined, whole

CUT_NORMS = "cut norms"  # a Build.style
YARN_PREFIXED = ("rotary_scaling_factor", "mscale", "mscale_all_dim")  # in a provider, and not in the arguments
LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, yarn.ORIGINAL: 8192}
# These two give the argument for each key of a config's rope_scaling.
_EARLY_BRIDGE = {
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    yarn.ORIGINAL: "old_context_len",
}
_YARN = {
    yarn.ORIGINAL: "yarn_original_max_position_embeddings",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_correction_range_round_to_int",
}
_INTERPOLATION = "rotary_seq_len_interpolation_factor"
_INPUT_NORM = InputNorm(te="self_attention.linear_qkv.layer_norm_weight", local="input_layernorm.weight")


class MegatronGqa(MegatronBlock[Gqa]):
    SETTINGS = (
        *attention.HEAD_SETTINGS,
        Dimension("kv_channels", "head_dim", "head_dim", provided=True, needed=True),
        Copied("qk_layernorm", "qk_norm", "use_qk_norm", provided=True),
        *attention.SOFTMAX_SETTINGS,
        Always("multi_latent_attention", value=False, provided=True),
        *attention.ROPE_SETTINGS,
        Copied("rotary_interleaved", "gqa.interleaved"),
        Computed("use_rope_scaling"),
        UnlessDefault("attention_output_gate", "gqa.output_gate", provided=True),
        UnlessDefault("head_wise_attn_gate", "gqa.head_gate"),
        UnlessDefault("qk_l2_norm", "gqa.l2_norm"),
        Computed("no_rope_freq", "gqa.no_rope", "the list of layers without RoPE"),
        Computed("rotary_scaling_factor"),
        Computed("mscale"),
        Computed("mscale_all_dim"),
        Computed(_YARN[yarn.ORIGINAL], provided=True),
        Computed(_YARN["beta_fast"], provided=True),
        Computed(_YARN["beta_slow"], provided=True),
        Computed(_YARN["truncate"], flag=on_by_default, provided=True),
        Computed("rope_scaling_factor", provided=True),
        Computed(_INTERPOLATION, flag=whole_number),
    )
    MODULES = ModuleNames(
        registered=tuple(
            f"self_attention.{module}."
            for module in ("core_attention", "linear_proj", "linear_qkv", "q_layernorm", "k_layernorm")
        ),
        input_norm=_INPUT_NORM,
        local_keys={_INPUT_NORM.local: _INPUT_NORM.te, "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight"},
        stateful=(attention.CORE_ATTENTION,),
    )
    HYBRID = HybridRole("*")

    def params(self) -> list[Param]:
        block = self.block
        out_shape = (block.hidden, block.heads * block.v_dim)
        return [
            *self._projections(),
            *row_parallel("self_attention.linear_proj", "attn.out", out_shape, block.out_bias),
            *self._norms(),
            *self._per_head_vectors(),
        ]

    def _projections(self) -> list[Param]:
        """A gate for each head lies after a rank's fused rows, and has a key of its own in torch_dist."""
        block = self.block
        module = "self_attention.linear_qkv"
        if not block.head_gate:
            return list(column_parallel(module, [joined(self._qkv())], block.hidden, block.qkv_bias))
        sections = [joined(self._qkv(), "._qkv"), whole("attn.gate", block.heads, "._gate")]
        return [dataclasses.replace(column_weight(module, sections, block.hidden), keys_apart=True)]

    def _qkv(self) -> Iterator[Rows]:
        """The rows of the fused matrix, group by group."""
        block = self.block
        for group in range(block.kv_heads):
            yield from self._queries(group)
            yield Rows("attn.k", group * block.head_dim, block.head_dim)
            yield Rows("attn.v", group * block.v_dim, block.v_dim)

    def _queries(self, group: int) -> Iterator[Rows]:
        """One group's queries and gates. megatron-core puts the gates after all queries, and ms-swift after each."""
        block = self.block
        size = block.head_dim
        rows = block.query_rows // block.kv_heads
        first = group * rows
        if block.gates_among_queries and self.loader != SWIFT:
            heads = range(first, first + rows, 2 * size)
            yield from (Rows("attn.q", head, size) for head in heads)
            yield from (Rows("attn.q", head + size, size) for head in heads)
            return
        yield Rows("attn.q", first, rows)
        if block.gate_apart:
            yield Rows("attn.gate", first, rows)

    def _norms(self) -> list[Param]:
        word = "norm" if self.block.wide_norm and self.loader == SWIFT else "layernorm"
        names = {"attn.q_norm": f"q_{word}.weight", "attn.k_norm": f"k_{word}.weight"}
        if self.build.style == CUT_NORMS:
            return as_named(self.block, names, "self_attention.", cut=("q_norm", "k_norm"))
        return as_named(self.block, names, "self_attention.", stateful=("q_norm", "k_norm"))

    def _per_head_vectors(self) -> list[Param]:
        names = {"attn.sinks": "core_attention.softmax_offset", "attn.gate_bias": "output_gate_bias.bias"}
        params = as_named(self.block, names, "self_attention.", cut=("sinks", "gate_bias"))
        if self.block.sinks and not self.arch.sinks:  # only the sliding layers have sinks
            return [dataclasses.replace(param, neighbours=(attention.CORE_ATTENTION,)) for param in params]
        return params

    def query_weights(self) -> list[str] | None:
        block = self.block
        if block.l2_norm:
            return None
        if block.qk_norm:
            return None if self.arch.get("norm.zero_centered") else ["attn.q_norm"]
        return None if block.gates_among_queries else ["attn.q"]

    def tp_fault(self, tp: int, te: bool) -> str | None:
        block = self.block
        sizes = {"attention heads": block.heads, "rows of the fused QKV": joined(self._qkv()).rows}
        ranks_share_a_group = tp % block.kv_heads == 0 and not (block.wide_norm or block.value_dim or block.head_gate)
        if not ranks_share_a_group:
            sizes["KV heads"] = block.kv_heads
        return undivided(tp, sizes)

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        cuts_wide_norms = self.loader == SWIFT or self.build.style == CUT_NORMS
        if self.block.wide_norm and layout.tp > 1 and not cuts_wide_norms:
            return (
                "Megatron Bridge cannot run this model's norms over all heads with TP. Use --tp 1, or --loader swift."
            )
        return None

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        if self.block.l2_norm and self.block.no_rope:
            yield BlockGap(
                gap_names.USE_QK_NORM,
                When.ALWAYS,
                "use_qk_norm is on, which Megatron applies in the layers without RoPE too, and transformers does not.",
            )
        yield from attention.rope_gaps(self.arch, scalings=("yarn", "llama3", "linear"))
        scaling = self.arch.rope_scaling
        if scaling.get("rope_type") == "llama3":
            for key, constant in LLAMA3_CONSTANTS.items():
                if scaling.get(key, constant) != constant:
                    sentence = f"rope_scaling's {key} is {scaling[key]}, but Megatron always uses {constant}."
                    yield BlockGap(gap_names.ROPE_SCALING, When.MEGATRON_ROPE, sentence)
        if scaling.get("rope_type") == "linear":
            factor = yarn.factor_of(self.arch)
            if factor % 1:
                sentence = f"rope_scaling's factor is {factor}, but Megatron-LM's flag for it takes whole numbers only."
                yield BlockGap(gap_names.ROTARY_INTERPOLATION, When.COMMAND_LINE, sentence)

    def computed_args(self) -> Args:
        arch = self.arch
        rope_type = arch.rope_scaling.get("rope_type")
        args = attention.computed_args(arch)
        args["use_rope_scaling"] = rope_type == "llama3"
        if self.block.no_rope:
            args["no_rope_freq"] = marks_of(self.block.no_rope, arch.layers)
        if rope_type == "yarn":
            args["position_embedding_type"] = "yarn"
            args |= yarn.args(arch, _YARN)
        elif rope_type == "llama3":
            args["rope_scaling_factor"] = yarn.factor_of(arch)
        elif rope_type == "linear":
            args[_INTERPOLATION] = yarn.as_written(yarn.factor_of(arch))
        return args

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return not saved.flag("multi_latent_attention")

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            return
        if saved.flag("head_wise_attn_gate") and saved.flag("attention_output_gate"):
            raise InputError(
                "The checkpoint was saved by a megatron-core that lacks head_wise_attn_gate, so each head's gate "
                "became a gate for each channel. No Hugging Face model has those. Export it with Megatron Bridge."
            )
        yield from attention.computed_fields(saved, has_rope=saved.text("position_embedding_type") != "none")
        if heads := saved.count("num_attention_heads"):
            yield "kv_heads", _query_groups(saved) or heads
            if usual_size := saved.count("hidden_size") // heads:  # for a run that gave no kv_channels
                yield "head_dim", usual_size
        if "no_rope_freq" in saved and saved.layers:
            yield "gqa.no_rope", _layers_without_rope(saved)
        if saved.given("position_embedding_type") or saved.flag("use_rotary_position_embeddings"):
            yield "rope_scaling", _rope_scaling(saved)

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        fields = super().provider(args)
        if args.get("position_embedding_type") == "yarn" and not args.get("multi_latent_attention"):
            for key in ("beta_fast", "beta_slow", "truncate"):
                fields.setdefault(_YARN[key], yarn.DEFAULTS[key])
            for name in YARN_PREFIXED:
                fields[f"yarn_{name}"] = args[name]
        return fields


def _query_groups(saved: SavedArgs) -> int:
    """num_query_groups defaults to 1, and means nothing while group_query_attention is off."""
    if saved.given("group_query_attention") and not saved.flag("group_query_attention"):
        return 0
    return saved.count("num_query_groups")


def _layers_without_rope(saved: SavedArgs) -> tuple[int, ...]:
    if not saved.raw("no_rope_freq"):
        return ()
    marks = saved.pattern("no_rope_freq", saved.layers)
    if isinstance(marks, int):  # the last layer of each period
        return tuple(range(marks - 1, saved.layers, marks))
    return marked_layers(marks or ())


def _rope_scaling(saved: SavedArgs) -> dict[str, Any]:
    """Hugging Face's `rope_scaling`, with only the keys that the saved arguments give."""
    if saved.text("position_embedding_type") == "yarn":
        return yarn.from_args(saved, _YARN)
    linear_factor = saved.number(_INTERPOLATION) or 1
    if not saved.flag("use_rope_scaling"):
        return {"rope_type": "linear", "factor": linear_factor} if linear_factor != 1 else {}
    if linear_factor != 1:
        raise saved.unsupported(_INTERPOLATION, "two RoPE scalings at once")
    scaling = {"rope_type": "llama3", "factor": saved.number("rope_scaling_factor") or 8.0, **LLAMA3_CONSTANTS}
    for key, argument in _EARLY_BRIDGE.items():
        if saved.given(argument):
            scaling[key] = yarn.as_written(saved.number(argument))
    return scaling


MEGATRON = MegatronGqa
