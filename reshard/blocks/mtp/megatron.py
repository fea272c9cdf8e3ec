"""How Megatron holds the parts around an MTP layer."""

from collections.abc import Iterator

from reshard import gap_names
from reshard.blocks.megatron import BlockGap, MegatronBlock, ModuleNames, When, undivided
from reshard.blocks.mtp import MERGE_PARTS, Mtp
from reshard.blocks.parameters import as_named, column_weight, norm
from reshard.blocks.saved_args import SavedArgs
from reshard.sharding import Param, whole

INNER_LAYERS = "mtp_model_layer."


class MegatronMtp(MegatronBlock[Mtp]):
    MODULES = ModuleNames(
        registered=("hc_head_", "enorm.", "hnorm.", "eh_proj.", "e_proj.", "h_proj.", INNER_LAYERS, "final_layernorm.")
    )

    def params(self) -> list[Param]:
        hidden = self.block.hidden
        return [
            norm("enorm.weight", "mtp.embed_norm", hidden),
            norm("hnorm.weight", "mtp.hidden_norm", hidden),
            *self._projections(),
            norm("final_layernorm.weight", "mtp.norm", hidden),
            *as_named(self.block, {f"mtp.merge.{part}": f"hc_head_{part}" for part in MERGE_PARTS}),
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

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        _, *inner_layer = self.arch.stack[-1]
        last_layer = self.arch.stack[self.arch.layers - 1]
        if not self.build.hybrid and list(map(type, inner_layer)) != list(map(type, last_layer)):
            yield BlockGap(
                gap_names.MTP_LAYER,
                When.ALWAYS,
                "The MTP layer is not of the last layer's kind, which is the only one that Megatron builds there. "
                "--mtp drop leaves it out.",
            )


MEGATRON = MegatronMtp
