"""What a multi-token prediction layer has around its transformer layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, linear, norm

MERGE_PARTS = ("fn", "base", "scale")  # the last names of the weights of `stream_merge`


@dataclass(frozen=True)
class Mtp(Block):
    title = "MTP layers"

    mlp: str = ""  # "dense" or "sparse", where it need not be the last layer's
    apart: bool = False  # the embedding and the hidden state have a projection each
    streams: int = 0  # of hyper-connections
    learned_merge: bool = False  # of those streams

    def weights(self) -> Iterator[Weight]:
        yield norm("mtp.embed_norm", self.hidden)
        yield norm("mtp.hidden_norm", self.hidden)
        yield norm("mtp.norm", self.hidden)
        if self.apart:
            yield from linear("mtp.proj", self.hidden, self.hidden)
            yield from linear("mtp.hidden_proj", self.hidden, self.hidden)
        else:
            yield Weight("mtp.proj", (self.hidden, 2 * self.hidden))
        if self.learned_merge:
            yield from stream_merge("mtp.merge", self.streams, self.hidden)


def stream_merge(name: str, streams: int, hidden: int) -> Iterator[Weight]:
    """The weights that merge the streams of hyper-connections into one."""
    yield Weight(f"{name}.fn", (streams, streams * hidden), keeps_precision=True)
    yield Weight(f"{name}.base", (streams,), keeps_precision=True)
    yield Weight(f"{name}.scale", (1,), keeps_precision=True)


BLOCK = Mtp
