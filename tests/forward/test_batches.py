"""eval's batches hold every window once, within their budget, and with little padding."""

import random

import pytest

from reshard.forward.driver.batches import BATCH_TOKENS, rounds
from reshard.forward.records import Sample


def windows(lengths):
    return [Sample([number] * length, [0] * length) for number, length in enumerate(sorted(lengths, reverse=True))]


def shapes(made):
    return [[(len(batch), len(batch[0].inputs)) for batch in together] for together in made]


def test_one_long_document_does_not_set_the_rows_of_the_short_ones():
    assert shapes(rounds(windows([1099, *[16] * 128]), 1)) == [[(1, 1099)], [(128, 16)]]


def test_few_windows_are_spread_over_all_replicas():
    assert shapes(rounds(windows([16] * 8), 4)) == [[(2, 16)] * 4]


def test_a_window_beyond_the_budget_runs_alone():
    assert shapes(rounds(windows([3000] * 3), 1)) == [[(1, 3000)] * 2, [(1, 3000)]]


def test_a_batch_size_overrules_the_budget():
    assert shapes(rounds(windows([2000] * 8), 1, 4)) == [[(4, 2000)] * 2]


@pytest.mark.parametrize("ways", [1, 2, 6])
def test_mixed_lengths_need_little_padding_even_where_a_round_has_one_shape(ways):
    generator = random.Random(ways)
    samples = windows(min(2048, int(generator.lognormvariate(5, 1)) + 1) for _ in range(5000))
    made = rounds(samples, ways)
    assert [sample for together in made for batch in together for sample in batch] == samples
    padded = 0
    for together in shapes(made):
        rows, length = together[0]
        assert rows * length <= BATCH_TOKENS
        padded += len(together) * rows * length
    tokens = sum(len(sample.inputs) for sample in samples)
    assert padded < 1.1 * tokens
    assert sum(map(len, made)) < 1.25 * tokens / BATCH_TOKENS
