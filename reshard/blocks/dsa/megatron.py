"""How Megatron holds DeepSeek sparse attention. The latent attention beneath it has that block's arguments and gaps."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard import gap_names
from reshard.blocks import attention
from reshard.blocks.dsa import Dsa
from reshard.blocks.flag_forms import on_by_default
from reshard.blocks.megatron import BlockGap, HybridRole, MegatronBlock, ModuleNames, Support, When
from reshard.blocks.mla.megatron import NORM_EPS, MegatronMla, epsilon_gaps, epsilon_matters
from reshard.blocks.parameters import as_named
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Always, Args, Computed, OnlyValue, UnlessDefault
from reshard.layout import Layout, nearest
from reshard.sharding import Param

INDEXER_LOSS = Always("dsa_indexer_loss_coeff", value=0.0, kept=True)
LATENT_EPS = "attention_latent_norm_epsilon"
_VARIANT = attention.variant("dsa")
_PERIOD = "dsa_indexer_topk_freq"
_OFFSET = "dsa_indexer_skip_topk_offset"
_INDEXER_EPS = "dsa_indexer_k_norm_epsilon"
_INDEXER = "self_attention.core_attention.indexer."
_INDEXER_NAMES = {
    "indexer.q": "linear_wq_b.weight",
    "indexer.k": "linear_wk.weight",
    "indexer.k_norm": "k_norm.weight",
    "indexer.k_norm.bias": "k_norm.bias",
    "indexer.weighting": "linear_weights_proj.weight",
    "indexer.pool_positions": "index_kpool_compress_ape",
    "indexer.pool_gate": "index_kpool_compress_gate",
}


class IndexerSchedule(NamedTuple):
    """Megatron's way to say which layers have an indexer: the first `offset`, and then one in each period."""

    period: int
    offset: int

    def shared_layers(self, layers: int) -> tuple[int, ...]:
        """The layers that reuse an earlier one's choice of tokens."""
        first = max(self.offset, 1)
        return tuple(layer for layer in range(first, layers) if (layer + 1 - first) % self.period)

    def counting_mlps(self) -> Args:
        """Its arguments where each MLP counts as a layer too."""
        if self.period <= 1:
            return {}
        return {_PERIOD: 2 * self.period, _OFFSET: 2 * max(self.offset, 1) - 1}


class MegatronDsa(MegatronBlock[Dsa]):
    SETTINGS = (
        _VARIANT,
        UnlessDefault("dsa_indexer_n_heads", "dsa.index_heads", needed=True),
        UnlessDefault("dsa_indexer_head_dim", "dsa.index_dim", needed=True),
        UnlessDefault("dsa_indexer_topk", "dsa.index_top_k", needed=True),
        UnlessDefault("dsa_indexer_rope_interleaved", "dsa.interleaved"),
        UnlessDefault("dsa_indexer_kpool", "dsa.pool"),
        UnlessDefault("dsa_indexer_kpool_always_select_tail", "dsa.keeps_tail", flag=on_by_default),
        OnlyValue("dsa_indexer_scoring_relu", value=True, flag=on_by_default),
        OnlyValue("dsa_indexer_mode", value="standard"),
        Computed(_PERIOD, "dsa.shared", "the list of shared layers in indexer_types"),
        Computed(_OFFSET),
        Always("dsa_indexer_rotate_activation", value=False, flag=on_by_default),  # only FP8 needs the rotation
        Always(_INDEXER_EPS, value=NORM_EPS, kept=True),
        INDEXER_LOSS,
        Computed(LATENT_EPS),
        attention.ROPE_FUSION,
    )
    MODULES = ModuleNames(
        registered=(
            *(_INDEXER + start for start in ("index_kpool", "linear_wq_b", "linear_wk", "k_norm", "linear_weights")),
            *MegatronMla.MODULES.registered,
        ),
        input_norm=attention.SEPARATE_NORM,
    )
    HYBRID = HybridRole("D")
    SUPPORT = Support(local_spec=False, stacked=False, tp_alone=False, provider=False)

    @property
    def _latent_attention(self) -> MegatronMla:
        return MegatronMla(self.block, self.arch, self.build)

    @property
    def _latent_eps(self) -> float:
        return self.arch.norm_eps if self.block.model_eps else NORM_EPS

    @property
    def _schedule(self) -> IndexerSchedule:
        """The one that fits the first run of shared layers."""
        shared = self.block.shared
        if not shared:
            return IndexerSchedule(period=1, offset=0)
        first_run = 1
        while shared[0] + first_run in shared:
            first_run += 1
        return IndexerSchedule(period=first_run + 1, offset=shared[0])

    def params(self) -> list[Param]:
        params = []
        for param in self._latent_attention.params():
            if param.local_name:  # the latent norms are modules of their own, since the indexer needs the normed query
                param = param.renamed(param.local_name, extra_state="te")
            params.append(param)
        return params + as_named(self.block, _INDEXER_NAMES, _INDEXER, stateful=("q", "k", "k_norm", "weighting"))

    def query_weights(self) -> None:
        """Megatron gives this attention a scale of its own."""

    def frozen(self, args: Mapping[str, Any]) -> tuple[str, ...]:
        """Only its own loss trains an indexer."""
        return () if args.get(INDEXER_LOSS.argument) else ("indexer.",)

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return self._latent_attention.tp_fault(tp, te)

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        shared = self.block.shared
        if self._schedule.shared_layers(self.arch.layers) != shared:
            return "Megatron repeats indexers at one interval, and indexer_types has none. Use --to hf."
        for first_layer in map(math.ceil, starts):
            if first_layer in shared:
                indexed = [layer for layer in range(self.arch.layers) if layer not in shared]
                return (
                    f"A pipeline stage would start at layer {first_layer}, which reuses an earlier layer's choice of "
                    f"tokens. Start it at layer {nearest(first_layer, indexed)}, with --pipeline-layout."
                )
        return None

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        yield from epsilon_gaps(self.arch, self._latent_eps)
        latent_eps = run.number(LATENT_EPS) or run.number("norm_epsilon")
        if latent_eps and epsilon_matters(latent_eps, self._latent_eps):
            yield BlockGap(
                gap_names.LATENT_NORM_EPSILON,
                When.SAVED_RUN,
                f"The run gave the latent norms an epsilon of {latent_eps}, and transformers uses {self._latent_eps}.",
            )
        indexer_eps = run.number(_INDEXER_EPS)
        if indexer_eps and epsilon_matters(indexer_eps, NORM_EPS):
            sentence = f"The run gave the indexer's norm an epsilon of {indexer_eps}, not {NORM_EPS}."
            yield BlockGap(gap_names.INDEXER_NORM_EPSILON, When.SAVED_RUN, sentence)

    def computed_args(self) -> Args:
        return {
            _PERIOD: self._schedule.period,
            _OFFSET: self._schedule.offset,
            LATENT_EPS: self._latent_eps,
            "apply_rope_fusion": False,
        }

    def hybrid_args(self) -> Args:
        return self._schedule.counting_mlps()

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return _VARIANT.matches(saved) or bool(saved.lettered(cls.HYBRID.letters))

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            return
        schedule = IndexerSchedule(saved.count(_PERIOD) or 1, saved.count(_OFFSET))
        step = 2 if saved.letters else 1  # a hybrid model counts its MLPs too
        counted = schedule.shared_layers(saved.layers * step)
        yield "dsa.shared", tuple(number // step for number in counted if number % step == 0)

    @classmethod
    def from_provider(cls, args: Mapping[str, Any]) -> Args:
        saved = SavedArgs(args)
        if not saved.text("_target_").endswith("GLM5ModelConfig"):  # which counts as Hugging Face does
            return {}
        return IndexerSchedule(saved.count(_PERIOD), saved.count(_OFFSET)).counting_mlps()


MEGATRON = MegatronDsa
