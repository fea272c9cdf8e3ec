"""One group of ranks serves every test, since starting it costs more than most checks. It takes no GPU."""

import dataclasses

import pytest

from reshard.forward.check import check
from reshard.forward.local import LocalGroup
from reshard.forward.request import Side
from tests.forward.helpers import open_side


@pytest.fixture(scope="session")
def group():
    with LocalGroup("cpu") as ranks:
        yield ranks


@pytest.fixture
def run(group):
    """Check b against a. Each is a path or a Side; `layout` is b's."""

    def run(a, b, dtype="fp32", prompt=None, whole=True, layout=None, on=group):
        a, b = (one if isinstance(one, Side) else open_side(one) for one in (a, b))
        b = dataclasses.replace(b, layout=layout) if layout else b
        return check(on, a, b, dtype, prompt, lambda text: None, whole)

    return run
