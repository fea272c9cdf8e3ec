"""How Megatron holds DeepSeek sparse attention."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from reshard.blocks.attention import Attention
from reshard.blocks.dsa import Dsa
from reshard.blocks.megatron import (
    Args,
    MegatronBlock,
    as_named,
)
from reshard.blocks.mla import megatron as mla
from reshard.blocks.saved_args import MAX_LAYERS, Fields, SavedArgs
from reshard.gaps import Gap
from reshard.layout import Layout, nearest
from reshard.sharding import Param

LOSS = "dsa_indexer_loss_coeff"
INDEXER = "self_attention.core_attention.indexer."
SIZES = {"index_heads": "dsa_indexer_n_heads", "index_dim": "dsa_indexer_head_dim", "index_top_k": "dsa_indexer_topk"}
_PERIOD = "dsa_indexer_topk_freq"
_OFFSET = "dsa_indexer_skip_topk_offset"
LATENT_EPS = "attention_latent_norm_epsilon"
_INDEXER_EPS = "dsa_indexer_k_norm_epsilon"
_INDEXER = {
    "indexer.q": "linear_wq_b.weight",
    "indexer.k": "linear_wk.weight",
    "indexer.k_norm": "k_norm.weight",
    "indexer.k_norm.bias": "k_norm.bias",
    "indexer.weighting": "linear_weights_proj.weight",
    "indexer.pool_positions": "index_kpool_compress_ape",
    "indexer.pool_gate": "index_kpool_compress_gate",
}


class Megatron(mla.Megatron):
    block: Dsa

    REGISTERED = (
        *(INDEXER + start for start in ("index_kpool", "linear_wq_b", "linear_wk", "k_norm", "linear_weights")),
        *mla.Megatron.REGISTERED,
    )
    LETTER = "D"
    LOCAL_SPEC = PROVIDED = False
    STATEFUL = ()
    STACKS = False
    SEQUENCE_PARALLEL = True
    KEPT = (LOSS, _INDEXER_EPS)
    VARIANTS: ClassVar = {"experimental_attention_variant": ("dsa",)}
    SETTINGS: ClassVar = SIZES | {
        "interleaved": "dsa_indexer_rope_interleaved",
        "pool": "dsa_indexer_kpool",
        "keeps_tail": "dsa_indexer_kpool_always_select_tail",
    }
    REQUIRED: ClassVar = {"dsa_indexer_scoring_relu": True, "dsa_indexer_mode": "standard"}
    ON_BY_DEFAULT = ("dsa_indexer_scoring_relu", "dsa_indexer_rotate_activation", SETTINGS["keeps_tail"])
    NAMES: ClassVar = {"dsa.shared": ("the list of shared layers in indexer_types", _PERIOD)}

    def params(self) -> list[Param]:
        """The latent norms are modules of their own, since the indexer needs the normed query."""
        latent = [p.renamed(p.local_name, extra_state="te") if p.local_name else p for p in super().params()]
        names = {ours: INDEXER + theirs for ours, theirs in _INDEXER.items()}
        return latent + as_named(self.block, names, stateful="q k k_norm weighting")

    def aliases(self, named: Mapping[str, Param]) -> dict[str, Param]:
        return {}

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        shared = self.block.shared
        if _shared(self.arch.layers, *self._schedule()) != shared:
            return "Megatron repeats indexers at one interval, and indexer_types has none. Use --to hf."
        if cut := next((layer for layer in map(math.ceil, starts) if layer in shared), None):
            near = nearest(cut, [layer for layer in range(self.arch.layers) if layer not in shared])
            return (
                f"A pipeline stage would start at layer {cut}, which reuses an earlier layer's choice of tokens. "
                f"Start it at layer {near}, with --pipeline-layout."
            )
        return None

    def _schedule(self) -> tuple[int, int]:
        """Megatron's period and offset."""
        shared = self.block.shared
        return (next(n for n in itertools.count(1) if shared[0] + n not in shared) + 1, shared[0]) if shared else (1, 0)

    def args(self) -> Args:
        return {
            "experimental_attention_variant": "dsa",
            **MegatronBlock.args(self),
            **dict(zip((_PERIOD, _OFFSET), self._schedule(), strict=True)),
            "dsa_indexer_rotate_activation": False,  # a rotation of both sides, which only FP8 needs
            _INDEXER_EPS: mla.NORM_EPS,
            LOSS: 0.0,
            LATENT_EPS: self._eps,
            "apply_rope_fusion": False,
        }

    @classmethod
    def frozen(cls, args: Mapping[str, Any]) -> tuple[str, ...]:
        """Only its own loss trains an indexer."""
        return () if args.get(LOSS) else ("indexer.",)

    @property
    def _eps(self) -> float:
        return self.arch.norm_eps if self.block.model_eps else mla.NORM_EPS

    def query_weights(self) -> None:
        """Megatron gives this attention a scale of its own."""

    def gaps(self) -> Iterator[Gap]:
        return self.epsilon_gaps(self._eps)

    def tolerated(self, saved: SavedArgs) -> Iterator[Gap]:
        eps = saved.number(LATENT_EPS) or saved.number("norm_epsilon")
        if eps and mla.epsilon_matters(eps, self._eps):
            yield Gap(
                LATENT_EPS, f"The run gave the latent norms an epsilon of {eps}, and transformers uses {self._eps}."
            )
        eps = saved.number(_INDEXER_EPS)
        if eps and mla.epsilon_matters(eps, mla.NORM_EPS):
            yield Gap(_INDEXER_EPS, f"The run gave the indexer's norm an epsilon of {eps}, not {mla.NORM_EPS}.")

    def hybrid_args(self, args: Mapping[str, Any]) -> Args:
        return _with_mlps(*self._schedule())

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.raw("experimental_attention_variant") == "dsa" or bool(saved.lettered(cls.LETTER))

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            return
        yield from super(Attention, cls).from_args(saved)
        layers = saved.count("num_layers", MAX_LAYERS)
        period = saved.count(_PERIOD) or 1
        offset = saved.count(_OFFSET)
        step = 2 if saved.letters else 1
        yield "dsa.shared", tuple(n // step for n in _shared(layers * step, period, offset) if n % step == 0)

    @classmethod
    def from_provider(cls, args: Mapping[str, Any]) -> Args:
        saved = SavedArgs(args)
        own = saved.text("_target_").endswith("GLM5ModelConfig")  # which counts as Hugging Face does
        return _with_mlps(saved.count(_PERIOD), saved.count(_OFFSET)) if own else {}

    @classmethod
    def needed(cls, saved: SavedArgs) -> list[str]:
        return [f"dsa.{field}" for field in SIZES] * cls.chosen_by(saved)

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        return {}


def _with_mlps(period: int, offset: int) -> Args:
    return {_PERIOD: 2 * period, _OFFSET: 2 * max(offset, 1) - 1} if period > 1 else {}


def _shared(layers: int, period: int, offset: int) -> tuple[int, ...]:
    return tuple(layer for layer in range(layers) if max(layer + 1 - max(offset, 1), 0) % period)
