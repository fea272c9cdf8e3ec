"""Kimi delta attention whose output gate is one matrix of full rank."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Weight
from reshard.blocks.kda import Kda


@dataclass(frozen=True)
class FullKda(Kda):
    title = "Kimi delta attention with a full-rank gate"

    def weights(self) -> Iterator[Weight]:
        for weight in super().weights():
            if weight.name == "kda.gate_up":
                yield Weight("kda.gate", (self.count * self.size, self.hidden))
            elif weight.name != "kda.gate_down":
                yield weight


BLOCK = FullKda
