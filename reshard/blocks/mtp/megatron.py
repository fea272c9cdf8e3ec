"""How Megatron holds the parts around an MTP layer."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks.gated_residual.megatron import gate_params
from reshard.blocks.megatron import BlockGap, MegatronBlock, ModuleNames, When, undivided
from reshard.blocks.mtp import MERGE_PARTS, Mtp
from reshard.blocks.parameters import as_named, column_weight, norm
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Args, UnlessDefault
from reshard.layout import Layout
from reshard.loaders import LOADERS, SWIFT
from reshard.sharding import Param, whole

INNER_LAYERS = "mtp_model_layer."
_WINDOW = "mtp_sliding_window"  # reshard's own name: Bridge saves a list of kinds, and one of widths
_GATED_MERGE = "hyper_connection_mixer"


class MegatronMtp(MegatronBlock[Mtp]):
    SETTINGS = (UnlessDefault(_WINDOW, "mtp.window", "mtp_sliding_windows"),)
    MODULES = ModuleNames(
        registered=(
            *("hc_head_", "enorm.", "hnorm.", "eh_proj.", "e_proj.", "h_proj."),
            *(INNER_LAYERS, "final_layernorm.", f"{_GATED_MERGE}."),
        )
    )

    def params(self) -> list[Param]:
        if self.block.gate_rank:
            return self._gated_params()
        hidden = self.block.hidden
        return [
            norm("enorm.weight", "mtp.embed_norm", hidden),
            norm("hnorm.weight", "mtp.hidden_norm", hidden),
            *self._projections(),
            norm("final_layernorm.weight", "mtp.norm", hidden),
            *as_named(self.block, {f"mtp.merge.{part}": f"hc_head_{part}" for part in MERGE_PARTS}),
        ]

    def _gated_params(self) -> list[Param]:
        """As ms-swift holds them. The norm over all streams is a module of its own, with no _extra_state."""
        return [
            norm("enorm.weight", "mtp.embed_norm", self.block.hidden),
            *as_named(self.block, {"mtp.hidden_norm": "hnorm.weight"}),
            *self._projections(),
            *gate_params(self.block, "mtp.merge", _GATED_MERGE, self.loader),
        ]

    def _projections(self) -> list[Param]:
        """With hyper-connections, Megatron always projects the embedding and the hidden state apart."""
        hidden = self.block.hidden
        if not self.block.streams:
            return [column_weight("eh_proj", [whole("mtp.proj", hidden)], 2 * hidden)]
        of_embedding = column_weight("e_proj", [whole("mtp.proj", hidden)], hidden)
        if self.block.apart:
            return [of_embedding, column_weight("h_proj", [whole("mtp.hidden_proj", hidden)], hidden)]
        return [of_embedding, of_embedding.renamed("h_proj.weight", first_column=hidden)]

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"rows of the MTP projection": self.block.hidden})

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if not self.build.mtp:
            return (
                f"{LOADERS[self.loader].title} builds this model without its MTP layers. Use --mtp drop, and "
                "--fill-from when you export it."
            )
        if not self.block.gate_rank:
            return None
        if self.loader != SWIFT:
            return "Only ms-swift builds this model's MTP layer. Use --to megatron --loader swift, or --mtp drop."
        if self.arch.layers - 1 in self.arch.get("deltanet.layers"):
            return "ms-swift builds the MTP layer like the last layer, which here has no attention. Use --mtp drop."
        if 0 in self.arch.get("ngram.layers"):
            return "ms-swift would give the MTP layer an untrained n-gram table, since layer 0 has one. Use --mtp drop."
        return None

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        yield from self._attention_gaps(run)
        _, *inner_layer = self.arch.stack[-1]
        last_layer = self.arch.stack[self.arch.layers - 1]
        if not self.build.hybrid and list(map(type, inner_layer)) != list(map(type, last_layer)):
            yield BlockGap(
                gap_names.MTP_LAYER,
                When.ALWAYS,
                "The MTP layer is not of the last layer's kind, which is the only one that Megatron builds there. "
                "--mtp drop leaves it out.",
            )

    def _attention_gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        """Bridge builds a full layer unless the config names a sliding one, and no full layer of its has RoPE."""
        if self.block.attention in ("", "sliding"):
            return
        sentence = (
            "Megatron Bridge gives this MTP layer full attention without RoPE, and vLLM and SGLang draft with RoPE. "
            "The model's own outputs are the same. --mtp drop leaves that layer out."
        )
        yield BlockGap(gap_names.MTP_ATTENTION, When.LOADERS_MODEL, sentence)
        if run.raw(_WINDOW) == 0:
            yield BlockGap(gap_names.MTP_ATTENTION, When.SAVED_RUN, sentence)

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if saved.given(_WINDOW):
            yield "mtp.attention", "sliding" if saved.count(_WINDOW) else "full"

    @classmethod
    def from_provider(cls, args: Mapping[str, Any]) -> Args:
        saved = SavedArgs(args)
        widths = saved.integers("mtp_sliding_windows")
        if not widths or not saved.given("mtp_num_layers"):
            return {}
        return {_WINDOW: widths[0]}


MEGATRON = MegatronMtp
