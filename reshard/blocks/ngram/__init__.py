"""A table of hashed n-grams, which a layer adds to its residual streams."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight, table


@dataclass(frozen=True)
class Ngram(Block):
    title = "n-gram embedding"

    layers: tuple[int, ...] = ()
    streams: int = 0
    width: int = 0
    taps: int = 0
    order: int = 0  # the longest n
    heads_each: int = 0  # for each n from 2
    least_rows: int = 0  # each head has the next prime from here
    multiple: int = 0  # the table is padded to one
    seed: int = -1
    end_token: int = -1  # no n-gram crosses it
    parts: int = 0  # Hugging Face's files hold the table as this many
    rows: int = 0  # of this layer's table

    @property
    def count(self) -> int:
        return (self.order - 1) * self.heads_each

    def join(self, number: int, layer: Layer) -> Layer:
        if number not in self.layers:
            return layer
        first = self.layers.index(number) * self.count
        if not (0 < self.count <= 1024 >= first and 1 < self.least_rows < 2**32 and self.parts <= 2**16):
            raise ValueError("the n-gram table has no heads, or is too large")
        primes = (n for n in itertools.count(self.least_rows) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        rows = sum(itertools.islice(primes, first, first + self.count))
        return replace(self, rows=rows + -rows % self.multiple), *layer

    def weights(self) -> Iterator[Weight]:
        wide = self.streams * self.hidden
        yield Weight("ngram.key", (wide, self.width))
        yield Weight("ngram.value", (self.hidden, self.width))
        yield from (Weight(f"ngram.{x}_norm", (wide,)) for x in ("key", "query", "conv"))
        yield Weight("ngram.conv", (wide, 1, self.taps))
        yield table("ngram.multipliers", self.order)
        yield from (table(f"ngram.{name}", self.count) for name in ("sizes", "offsets"))
        yield Weight("ngram.table", (self.rows, self.width // self.count))


BLOCK = Ngram
