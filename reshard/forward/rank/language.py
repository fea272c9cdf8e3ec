"""What the runners of a language model share in both frameworks: the order in which its weights are fetched."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Protocol

from reshard.forward.rank.ahead import Extents
from reshard.forward.rank.loads import WeightLoad
from reshard.forward.rank.runner import Runner
from reshard.forward.records import EMBEDDING, layer_of_step


class LanguageSupply(Protocol):
    """Names the loads that lie outside a language model's layers."""

    def extents(self, load: WeightLoad) -> Extents: ...

    def embedding(self, rows: range) -> WeightLoad: ...

    def ends(self) -> WeightLoad:
        """What lies between the last layer and the head."""

    def head(self, rows: range) -> WeightLoad: ...

    def around_mtp(self, index: int) -> WeightLoad:
        """What an MTP layer has around the layer inside it."""


class LanguageRunner(Runner):
    """A runner whose steps are an embedding, layers, a head and any MTP layers."""

    _supply: LanguageSupply
    _depth: int  # the decoder's own layers

    def planned(self, step: int) -> Iterator[Extents]:
        return map(self._supply.extents, self._loads(step))

    @abstractmethod
    def _layer_loads(self, number: int, is_leader: bool) -> Iterator[WeightLoad]:
        """This rank's loads of a layer, in order: its experts, and the dense weights if it leads."""

    def _loads(self, step: int) -> Iterator[WeightLoad]:
        if step == EMBEDDING:
            yield from map(self._supply.embedding, self.slabs(step))
        elif step == self._depth:
            yield self._supply.ends()
            yield from map(self._supply.head, self.slabs(step))
        else:
            number = layer_of_step(step, self._depth)
            is_leader = self.leads(step)
            if is_leader and number >= self._depth:
                yield self._supply.around_mtp(number - self._depth)
            yield from self._layer_loads(number, is_leader)
