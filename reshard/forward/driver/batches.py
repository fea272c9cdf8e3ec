"""Group eval's windows so that each pass over the weights scores many tokens, and little padding.

A round is the batches that the ranks are given at once. Megatron pads all of those to one shape, so a round holds
only windows of like length.
"""

import math

from reshard.forward.records import Sample

Round = list[list[Sample]]

BATCH_TOKENS = 2048
BATCHES_EACH = 2  # in a round, for each replica and stage, so that a pipeline is seldom idle
FREE_PADDING = 128  # tokens, which cost about as much as another pass over the weights
PADDING_SHARE = 1 / 8  # of a round's real tokens, beyond those


def rounds(samples: list[Sample], ways: int, most_rows: int | None = None) -> list[Round]:
    """Share out windows that are sorted longest first. `ways` is how many batches the ranks run at the same time."""
    made = []
    start = 0
    while start < len(samples):
        rows = most_rows or max(1, BATCH_TOKENS // len(samples[start].inputs))
        windows = _of_like_length(samples[start : start + rows * ways * BATCHES_EACH])
        made.append(_split_evenly(windows, rows, ways))
        start += len(windows)
    return made


def _of_like_length(samples: list[Sample]) -> list[Sample]:
    """The first windows, up to the one that would bring too much padding."""
    longest = len(samples[0].inputs)
    tokens = 0
    padding = 0
    for count, sample in enumerate(samples):
        tokens += len(sample.inputs)
        padding += longest - len(sample.inputs)
        if padding > FREE_PADDING + PADDING_SHARE * tokens:
            return samples[:count]
    return samples


def _split_evenly(samples: list[Sample], most_rows: int, ways: int) -> Round:
    """The fewest batches that keep every rank at work, since one that has none runs on padding."""
    count = math.ceil(len(samples) / (most_rows * ways)) * ways
    rows = math.ceil(len(samples) / count)
    return [samples[start : start + rows] for start in range(0, len(samples), rows)]
