"""How Megatron holds the parts around an MTP layer."""

from collections.abc import Iterator

from reshard.blocks.megatron import MegatronBlock, column_parallel, norm
from reshard.blocks.mtp import Mtp
from reshard.sharding import Param, whole


class Megatron(MegatronBlock[Mtp]):
    def params(self) -> list[Param]:
        """Megatron registers the inner layer before the last of these."""
        hidden = self.block.hidden
        return [
            norm("enorm.weight", "mtp.embed_norm", hidden),
            norm("hnorm.weight", "mtp.hidden_norm", hidden),
            *column_parallel("eh_proj", [whole("mtp.proj", hidden)], 2 * hidden),
            norm("final_layernorm.weight", "mtp.norm", hidden),
        ]

    def tp_sizes(self, te: bool) -> dict[str, int]:
        return {"rows of the MTP projection": self.block.hidden}

    def gaps(self) -> Iterator[str]:
        if self.arch.stack[-1][1:] != self.arch.stack[self.arch.layers - 1]:
            yield "The MTP layer is not of the last layer's kind, which is the only one that Megatron builds there."
