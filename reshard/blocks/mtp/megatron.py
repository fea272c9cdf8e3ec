"""How Megatron holds the parts around an MTP layer."""

from collections.abc import Iterable, Iterator

from reshard.blocks.megatron import MegatronBlock, as_named, column_parallel, norm
from reshard.blocks.mtp import Mtp
from reshard.gaps import Gap
from reshard.sharding import Param, whole

INNER_LAYERS = "mtp_model_layer."


class Megatron(MegatronBlock[Mtp]):
    REGISTERED = ("hc_head_", "enorm.", "hnorm.", "eh_proj.", "e_proj.", "h_proj.", INNER_LAYERS, "final_layernorm.")

    def params(self) -> list[Param]:
        hidden = self.block.hidden
        return [
            norm("enorm.weight", "mtp.embed_norm", hidden),
            norm("hnorm.weight", "mtp.hidden_norm", hidden),
            *self._projections(),
            norm("final_layernorm.weight", "mtp.norm", hidden),
            *as_named(self.block, {f"mtp.merge.{x}": f"hc_head_{x}" for x in ("fn", "base", "scale")}),
        ]

    def _projections(self) -> Iterable[Param]:
        block = self.block
        hidden = self.block.hidden
        if not block.streams:
            return column_parallel("eh_proj", [whole("mtp.proj", hidden)], 2 * hidden)
        (first,) = column_parallel("e_proj", [whole("mtp.proj", hidden)], hidden)
        if block.apart:
            return first, *column_parallel("h_proj", [whole("mtp.hidden_proj", hidden)], hidden)
        return first, first.renamed("h_proj.weight", first_column=hidden)

    def tp_sizes(self, te: bool) -> dict[str, int]:
        return {"rows of the MTP projection": self.block.hidden}

    def gaps(self) -> Iterator[Gap]:
        inside = [type(block) for block in self.arch.stack[-1][1:]]
        last = [type(block) for block in self.arch.stack[self.arch.layers - 1]]
        if not self.build.hybrid and inside != last:
            yield Gap(
                "mtp_layer",
                "The MTP layer is not of the last layer's kind, which is the only one that Megatron builds there. "
                "--mtp drop leaves it out.",
            )
