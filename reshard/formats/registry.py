"""Every format, and what follows from the list."""

import dataclasses
from collections.abc import Callable, Collection

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.containers.tracker import TRACKER
from reshard.errors import InputError
from reshard.formats.format import Format
from reshard.formats.hf.format import HF
from reshard.formats.megatron.format import LEGACY, TORCH_DIST
from reshard.formats.nanotron import folder as nanotron
from reshard.formats.nanotron.format import NANOTRON
from reshard.formats.peft.format import PEFT
from reshard.formats.trainers.formats import TRAINERS
from reshard.layout import Layout
from reshard.storage import Reader

# The first that detects a folder reads it.
FORMATS = {format.name: format for format in (TORCH_DIST, LEGACY, NANOTRON, HF, *TRAINERS, PEFT)}

WRITABLE = sorted(name for name, format in FORMATS.items() if format.write)


def formats_with(able: Callable[[Format], object]) -> tuple[str, str]:
    """For a message: the titles of the targets that can do something, and the flags that choose them."""
    formats = [FORMATS[name] for name in WRITABLE if able(FORMATS[name])]
    return " or ".join(dict.fromkeys(f.title for f in formats)), " or ".join(f"--to {f.name}" for f in formats)


def running_layout(checkpoint: Checkpoint, asked: Layout | None) -> Layout:
    """The layout asked for, or else the one that it was saved at."""
    saved = checkpoint.layout or Layout()
    if not FORMATS[checkpoint.format].fixed_layout:
        return asked or saved
    if asked and dataclasses.astuple(asked)[:5] != dataclasses.astuple(saved)[:5]:
        raise InputError(
            f"The rank files in {checkpoint.store.url} load only at {saved}, not at {asked}. "
            "Leave the layout out, or convert them to the one you want."
        )
    return saved


def is_entry_file(path: str) -> bool:
    return any(format.is_entry_file(path) for format in FORMATS.values())


def is_tracker(path: str) -> bool:
    """Whether this is a file without which a format's loaders do not find the step."""
    return path in (TRACKER, nanotron.TRACKER)


def signs_of_training(store: Reader, foreign: Collection[str], ours: Collection[str]) -> list[str]:
    return sorted({path for format in FORMATS.values() for path in format.trained(store, foreign, ours)})
