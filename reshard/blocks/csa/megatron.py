"""How Megatron holds DeepSeek-V4's attention."""

from collections.abc import Iterator
from typing import Any

from reshard import gap_names
from reshard.blocks import attention
from reshard.blocks.csa import HEAVY, SPARSE, Csa
from reshard.blocks.dsa.megatron import INDEXER_LOSS, LATENT_EPS
from reshard.blocks.megatron import BlockGap, HybridRole, MegatronBlock, ModuleNames, Support, When
from reshard.blocks.mla.megatron import epsilon_matters
from reshard.blocks.parameters import as_named
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Args, Computed, OnlyValue, Setting, UnlessDefault
from reshard.layout import Layout
from reshard.sharding import Param

_LETTERS = {0: "W", SPARSE: "C", HEAVY: "H"}
_VARIANT = attention.variant("dsv4_hybrid")
_RATIOS = "csa_compress_ratios"
_COMPRESSOR = {"positions": "ape", "kv": "linear_wkv.weight", "gate": "linear_wgate.weight", "norm": "norm.weight"}
_NAMES = {  # in Megatron's order
    "attn.out_down": "linear_o_group_proj",
    "attn.sinks": "core_attention.attn_sink",
    **{f"compressor.{part}": f"core_attention.compressor.{name}" for part, name in _COMPRESSOR.items()},
    "indexer.q": "core_attention.indexer.linear_wq_b.weight",
    "indexer.weighting": "core_attention.indexer.linear_weights_proj.weight",
    **{f"indexer.compressor.{part}": f"core_attention.indexer.compressor.{name}" for part, name in _COMPRESSOR.items()},
    "attn.out": "linear_proj.weight",
    "attn.q_down": "linear_q_down_proj.weight",
    "attn.q_up": "linear_q_up_proj.weight",
    "attn.kv": "linear_kv_proj.weight",
    "attn.kv_norm": "kv_layernorm.weight",
    "attn.q_down_norm": "q_layernorm.weight",
}
_STATEFUL = ("q_down", "q_down_norm", "q_up", "kv", "kv_norm", "out", "gate", "norm", "q", "weighting")


class MegatronCsa(MegatronBlock[Csa]):
    SETTINGS = (
        UnlessDefault("dsa_indexer_n_heads", "csa.index_heads"),
        UnlessDefault("dsa_indexer_head_dim", "csa.index_dim"),
        UnlessDefault("dsa_indexer_topk", "csa.index_top_k"),
        UnlessDefault("csa_window_size", "csa.span"),
        UnlessDefault("csa_compress_rotary_base", "csa.theta"),
        UnlessDefault("output_projection_groups", "csa.out_groups"),
        UnlessDefault("output_projection_lora_rank", "csa.out_rank"),
        OnlyValue("csa_dense_mode", value=False),
        _VARIANT,
        Computed(_RATIOS, "csa.ratios", "layer_types"),
        INDEXER_LOSS,
        Setting(LATENT_EPS, kept=True),
        attention.ROPE_FUSION,
    )
    MODULES = ModuleNames(
        registered=tuple(f"self_attention.{name}" for name in _NAMES.values()), input_norm=attention.SEPARATE_NORM
    )
    HYBRID = HybridRole("".join(_LETTERS.values()))
    SUPPORT = Support(local_spec=False, stacked=False, provider=False)

    @property
    def _ratios(self) -> list[int]:
        """Those of the decoder's layers, and of the MTP layers, which do not compress."""
        return list(self.block.ratios) + [0] * self.arch.mtp_layers

    def params(self) -> list[Param]:
        return as_named(self.block, _NAMES, "self_attention.", stateful=_STATEFUL)

    def query_weights(self) -> None:
        """Its queries are normalised, with no weight."""

    def letter(self) -> str:
        return _LETTERS[self.block.ratio]

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if layout.tp > 1:
            return "Megatron cannot cut compressed attention by TP. Use --tp 1, and --ep."
        return None

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        eps = run.number(LATENT_EPS)
        if eps and epsilon_matters(eps, self.arch.norm_eps):
            sentence = f"The run gave the latent norms an epsilon of {eps}, not {self.arch.norm_eps}."
            yield BlockGap(gap_names.LATENT_NORM_EPSILON, When.SAVED_RUN, sentence)

    def computed_args(self) -> Args:
        return {_RATIOS: self._ratios, "apply_rope_fusion": False}

    def hybrid_args(self) -> Args:
        with_mlps = []
        for ratio in self._ratios:
            with_mlps += [ratio, 0]
        return {_RATIOS: with_mlps}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return _VARIANT.matches(saved) or bool(saved.lettered(cls.HYBRID.letters))

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            return
        yield "csa.ratios", _saved_ratios(saved)
        latent = saved.count("v_head_dim") - saved.count("qk_pos_emb_head_dim")  # Megatron derives both from these
        yield "head_dim", latent
        yield "kv_rank", latent


def _saved_ratios(saved: SavedArgs) -> tuple[int, ...]:
    by_letter = {letter: ratio for ratio, letter in _LETTERS.items()}
    ratios: Any = saved.raw(_RATIOS)
    if saved.letters:
        ratios = [by_letter.get(letters[0]) for letters in saved.letters]
    covers_the_layers = isinstance(ratios, list | tuple) and len(ratios) >= saved.layers
    if not covers_the_layers or any(ratio not in (0, SPARSE, HEAVY) for ratio in ratios):
        raise saved.damaged(_RATIOS, f"0, {SPARSE} or {HEAVY} for each layer")
    return tuple(ratios[: saved.layers])


MEGATRON = MegatronCsa
