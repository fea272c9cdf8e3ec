"""The files that other tools need beside the weights."""

from collections.abc import Mapping
from typing import Any


def companion_files(args: Mapping[str, Any], iteration: int, folder: str) -> dict[str, bytes]:
    """Paths relative to the run folder, and their contents."""
    return {}
