"""What a multi-token prediction layer has around its transformer layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, linear, norm


@dataclass(frozen=True)
class Mtp(Block):
    title = "MTP layers"

    mlp: str = ""  # "dense" or "sparse", where it need not be the last layer's
    apart: bool = False  # the embedding and the hidden state have a projection each
    streams: int = 0  # of hyper-connections
    learned_merge: bool = False  # of those streams

    def weights(self) -> Iterator[Weight]:
        yield from (norm(f"mtp.{name}", self.hidden) for name in ("embed_norm", "hidden_norm", "norm"))
        if self.apart:
            yield from linear("mtp.proj", self.hidden, self.hidden)
            yield from linear("mtp.hidden_proj", self.hidden, self.hidden)
        else:
            yield Weight("mtp.proj", (self.hidden, 2 * self.hidden))
        if self.learned_merge:
            yield from stream_merge("mtp.merge", self.streams, self.hidden)


def stream_merge(name: str, streams: int, hidden: int) -> Iterator[Weight]:
    shapes = {"fn": (streams, streams * hidden), "base": (streams,), "scale": (1,)}
    return (Weight(f"{name}.{part}", shape, keeps_precision=True) for part, shape in shapes.items())


BLOCK = Mtp
