"""Groups of ranks that see other packages than this environment's."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from reshard.forward.driver.local import LocalGroup

TOOLS = Path(__file__).parents[2] / ".tools"


def overlay(name):
    """A folder of scripts/install-oracles."""
    if not (TOOLS / name / ".installed").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No {name}: run scripts/install-oracles.")
    return TOOLS / name


def pretend_gpus(count, *folders, **environment):
    return group_with(Path(__file__).parent / "pretend", *folders, device="gpu", PRETEND_GPUS=str(count), **environment)


def group_with(*folders, device="cpu", **environment):
    with mock.patch.object(sys, "path", [*map(str, folders), *sys.path]), mock.patch.dict(os.environ, environment):
        return LocalGroup(device)
