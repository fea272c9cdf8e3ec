"""How Megatron holds DeepSeek-V4's attention."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from reshard.blocks.csa import HEAVY, SPARSE, Csa
from reshard.blocks.dsa.megatron import LATENT_EPS, LOSS, SIZES
from reshard.blocks.megatron import (
    Args,
    MegatronBlock,
    as_named,
)
from reshard.blocks.mla.megatron import epsilon_matters
from reshard.blocks.saved_args import MAX_LAYERS, Fields, SavedArgs
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.sharding import Param

_LETTERS = {0: "W", SPARSE: "C", HEAVY: "H"}
_VARIANT = "dsv4_hybrid"
_RATIOS = "csa_compress_ratios"
_COMPRESSOR = {"positions": "ape", "kv": "linear_wkv.weight", "gate": "linear_wgate.weight", "norm": "norm.weight"}
_NAMES = {  # in Megatron's order
    "attn.out_down": "linear_o_group_proj",
    "attn.sinks": "core_attention.attn_sink",
    **{f"compressor.{ours}": f"core_attention.compressor.{theirs}" for ours, theirs in _COMPRESSOR.items()},
    "indexer.q": "core_attention.indexer.linear_wq_b.weight",
    "indexer.weighting": "core_attention.indexer.linear_weights_proj.weight",
    **{f"indexer.compressor.{x}": f"core_attention.indexer.compressor.{name}" for x, name in _COMPRESSOR.items()},
    "attn.out": "linear_proj.weight",
    "attn.q_down": "linear_q_down_proj.weight",
    "attn.q_up": "linear_q_up_proj.weight",
    "attn.kv": "linear_kv_proj.weight",
    "attn.kv_norm": "kv_layernorm.weight",
    "attn.q_down_norm": "q_layernorm.weight",
}


class Megatron(MegatronBlock[Csa]):
    REGISTERED = tuple(f"self_attention.{name}" for name in _NAMES.values())
    INPUT_NORM = ("input_layernorm.weight", "input_layernorm.weight")
    LETTER = "".join(_LETTERS.values())
    KEPT = (LOSS, LATENT_EPS)
    LOCAL_SPEC = STACKS = PROVIDED = False
    VARIANTS: ClassVar = {"experimental_attention_variant": (_VARIANT,)}
    SETTINGS: ClassVar = SIZES | {
        "span": "csa_window_size",
        "theta": "csa_compress_rotary_base",
        "out_groups": "output_projection_groups",
        "out_rank": "output_projection_lora_rank",
    }
    REQUIRED: ClassVar = {"csa_dense_mode": False}
    NAMES: ClassVar = {"csa.ratios": ("layer_types", _RATIOS)}

    def letter(self) -> str:
        return _LETTERS[self.block.ratio]

    def params(self) -> list[Param]:
        names = {ours: f"self_attention.{theirs}" for ours, theirs in _NAMES.items()}
        return as_named(self.block, names, stateful="q_down q_down_norm q_up kv kv_norm out gate norm q weighting")

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        return "Megatron cannot cut compressed attention by TP. Use --tp 1, and --ep." if layout.tp > 1 else None

    def args(self) -> Args:
        return super().args() | {
            "experimental_attention_variant": _VARIANT,
            _RATIOS: [*self.block.ratios, *[0] * self.arch.mtp_layers],
            LOSS: 0.0,
            "apply_rope_fusion": False,
        }

    def tolerated(self, saved: SavedArgs) -> Iterator[Gap]:
        eps = saved.number(LATENT_EPS)
        if eps and epsilon_matters(eps, self.arch.norm_eps):
            yield Gap(LATENT_EPS, f"The run gave the latent norms an epsilon of {eps}, not {self.arch.norm_eps}.")

    def query_weights(self) -> None:
        """Its queries are normalised, with no weight."""

    def hybrid_args(self, args: Mapping[str, Any]) -> Args:
        return {_RATIOS: [mark for ratio in self.args()[_RATIOS] for mark in (ratio, 0)]}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.raw("experimental_attention_variant") == _VARIANT or bool(saved.lettered(cls.LETTER))

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            return
        yield from super().from_args(saved)
        by_letter = {letter: ratio for ratio, letter in _LETTERS.items()}
        layers = saved.count("num_layers", MAX_LAYERS)
        ratios = [by_letter.get(letters[0]) for letters in saved.letters] or saved.raw(_RATIOS)
        if not isinstance(ratios, list | tuple) or len(ratios) < layers or any(r not in [*_LETTERS] for r in ratios):
            raise saved.damaged(_RATIOS, f"0, {SPARSE} or {HEAVY} for each layer")
        yield "csa.ratios", tuple(ratios[:layers])
        latent = saved.count("v_head_dim") - saved.count("qk_pos_emb_head_dim")  # Megatron derives both
        yield from (("head_dim", latent), ("kv_rank", latent))
