"""How Megatron holds the parts around an MTP layer."""

from collections.abc import Iterator

from reshard.blocks.megatron import MegatronBlock, column_parallel, norm
from reshard.blocks.mtp import Mtp
from reshard.sharding import Param, whole

INNER_LAYERS = "mtp_model_layer."


class Megatron(MegatronBlock[Mtp]):
    REGISTERED = ("enorm.", "hnorm.", "eh_proj.", INNER_LAYERS, "final_layernorm.")

    def params(self) -> list[Param]:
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
        if not self.build.hybrid and self.arch.stack[-1][1:] != self.arch.stack[self.arch.layers - 1]:
            yield "The MTP layer is not of the last layer's kind, which is the only one that Megatron builds there."
