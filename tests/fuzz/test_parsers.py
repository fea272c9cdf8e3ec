"""Seeded mutations of each parser's input. run_atheris.py does the same for longer, guided by coverage."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.targets import attempt, seeds

SPLICES = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=4)


@pytest.mark.slow
@pytest.mark.parametrize("target", seeds(), ids=lambda target: target.__name__)
@settings(max_examples=200, deadline=None, derandomize=True)
@given(splices=SPLICES, same_length=st.booleans())
def test_a_parser_accepts_its_seed_and_raises_only_our_error_on_damage(target, splices, same_length):
    data = bytearray(seeds()[target])
    target(bytes(data))
    for at, cut, new in splices:
        at %= len(data) + 1
        data[at : at + (len(new) if same_length else cut)] = new
    attempt(target, bytes(data))
