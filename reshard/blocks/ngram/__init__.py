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
        """How many heads one layer has."""
        return (self.order - 1) * self.heads_each

    def join(self, number: int, layer: Layer) -> Layer:
        if number not in self.layers:
            return layer
        earlier_heads = self.layers.index(number) * self.count
        few_heads = 0 < self.count <= 1024 and earlier_heads <= 1024  # so that the search for primes is short
        if not (few_heads and 1 < self.least_rows < 2**32 and self.parts <= 2**16):
            raise ValueError("the n-gram table has no heads, or is too large")
        rows = sum(itertools.islice(_primes_from(self.least_rows), earlier_heads, earlier_heads + self.count))
        padding = -rows % self.multiple
        return replace(self, rows=rows + padding), *layer

    def weights(self) -> Iterator[Weight]:
        wide = self.streams * self.hidden
        yield Weight("ngram.key", (wide, self.width))
        yield Weight("ngram.value", (self.hidden, self.width))
        for part in ("key", "query", "conv"):
            yield Weight(f"ngram.{part}_norm", (wide,))
        yield Weight("ngram.conv", (wide, 1, self.taps))
        yield table("ngram.multipliers", self.order)
        yield table("ngram.sizes", self.count)
        yield table("ngram.offsets", self.count)
        yield Weight("ngram.table", (self.rows, self.width // self.count))


def _primes_from(least: int) -> Iterator[int]:
    for number in itertools.count(least):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


BLOCK = Ngram
