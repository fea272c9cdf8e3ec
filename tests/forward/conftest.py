"""One group of ranks serves every test, since starting it costs more than most checks. It takes no GPU."""

import dataclasses

import pytest

from reshard.forward.driver.check import check
from reshard.forward.driver.local import LocalGroup
from reshard.forward.request import Side
from tests.forward.helpers import open_side
from tests.forward.installs import group_with, overlay


@pytest.fixture(scope="session")
def group():
    with LocalGroup("cpu") as ranks:
        yield ranks


@pytest.fixture(scope="session")
def newest():
    with group_with(overlay("megatron-newest")) as ranks:
        yield ranks


@pytest.fixture
def run(group, request):
    """Check b against a. Each is a path or a Side; `layout` is b's. Only the newest megatron-core has muP."""

    def run(a, b, dtype="fp32", prompt=None, layout=None, on=None):
        a, b = (one if isinstance(one, Side) else open_side(one) for one in (a, b))
        b = dataclasses.replace(b, layout=layout) if layout else b
        if on is None and any(side.megatron_args.get("use_mup") for side in (a, b)):
            on = request.getfixturevalue("newest")
        return check(on or group, a, b, dtype, prompt, lambda text: None)

    return run
