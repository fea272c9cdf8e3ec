"""Every format."""

from collections.abc import Collection

from reshard.formats.hf.format import HF
from reshard.formats.megatron.format import LEGACY, TORCH_DIST
from reshard.formats.nanotron.format import NANOTRON
from reshard.storage import Store

# The first that detects a folder reads it.
FORMATS = {format.name: format for format in (TORCH_DIST, LEGACY, NANOTRON, HF)}

WRITABLE = sorted(name for name, format in FORMATS.items() if format.write)


def is_entry_file(path: str) -> bool:
    return any(format.is_entry_file(path) for format in FORMATS.values())


def is_tracker(path: str) -> bool:
    return any(path == format.tracker for format in FORMATS.values())


def signs_of_training(store: Store, foreign: Collection[str], ours: Collection[str]) -> list[str]:
    return sorted({path for format in FORMATS.values() for path in format.trained(store, foreign, ours)})
