"""What a multi-token prediction layer has around its transformer layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, linear, norm

MERGE_PARTS = ("fn", "base", "scale")  # the last names of the weights of `stream_merge`


@dataclass(frozen=True)
class Mtp(Block):
    title = "MTP layers"

    vocab: int
    mlp: str = ""  # "dense" or "sparse", where it need not be the last layer's
    attention: str = ""  # "sliding", "full", or as in the "first" layer, where the config chooses
    window: int = 0  # of "sliding" attention
    apart: bool = False  # the embedding and the hidden state have a projection each
    streams: int = 0  # of hyper-connections
    learned_merge: bool = False  # of those streams
    gate_rank: int = 0  # above 0 if they are gated residual streams, whose merge stands for the last norm
    own_head: bool = False  # its output layer is trained apart from the model's

    def weights(self) -> Iterator[Weight]:
        yield norm("mtp.embed_norm", self.hidden)
        if self.gate_rank:
            yield from self._gated_weights()
            return
        yield norm("mtp.hidden_norm", self.hidden)
        yield norm("mtp.norm", self.hidden)
        if self.apart:
            yield from linear("mtp.proj", self.hidden, self.hidden)
            yield from linear("mtp.hidden_proj", self.hidden, self.hidden)
        else:
            yield Weight("mtp.proj", (self.hidden, 2 * self.hidden))
        if self.own_head:
            yield Weight("mtp.head", (self.vocab, self.hidden), shares="head")
        if self.learned_merge:
            yield from stream_merge("mtp.merge", self.streams, self.hidden)

    def _gated_weights(self) -> Iterator[Weight]:
        """One norm spans all the streams. Each is then projected by the same matrix, and gains the embedding."""
        yield Weight("mtp.hidden_norm", (self.streams * self.hidden,))
        yield Weight("mtp.proj", (self.hidden, self.hidden))
        yield Weight("mtp.hidden_proj", (self.hidden, self.hidden))
        yield from gated_merge("mtp.merge", self.streams, self.gate_rank, self.hidden)


def stream_merge(name: str, streams: int, hidden: int) -> Iterator[Weight]:
    """The weights that merge the streams of hyper-connections into one."""
    yield Weight(f"{name}.fn", (streams, streams * hidden), keeps_precision=True)
    yield Weight(f"{name}.base", (streams,), keeps_precision=True)
    yield Weight(f"{name}.scale", (1,), keeps_precision=True)


def gated_merge(name: str, streams: int, rank: int, hidden: int) -> Iterator[Weight]:
    """The weights that make one vector of gated residual streams."""
    wide = streams * hidden
    yield Weight(f"{name}.norm", (wide,))
    yield Weight(f"{name}.down", (rank, wide))
    yield Weight(f"{name}.up", (wide, rank))


BLOCK = Mtp
