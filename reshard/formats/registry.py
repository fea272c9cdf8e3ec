"""Every format, and what follows from the list."""

from collections.abc import Callable, Collection, Iterator

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.containers.tracker import TRACKER, tracked_folder
from reshard.errors import InputError
from reshard.formats.deepspeed.format import DEEPSPEED
from reshard.formats.format import Files, Format
from reshard.formats.hf.format import HF
from reshard.formats.megatron.format import LEGACY, TORCH_DIST
from reshard.formats.nanotron.format import NANOTRON
from reshard.formats.peft.format import PEFT
from reshard.formats.trainers import dcp
from reshard.formats.trainers.folder import step_number
from reshard.formats.trainers.formats import DCP, TRAINERS
from reshard.formats.verl.format import VERL
from reshard.layout import Layout
from reshard.storage import Reader

# The first that detects a folder reads it.
FORMATS = {format.name: format for format in (TORCH_DIST, LEGACY, NANOTRON, HF, VERL, DEEPSPEED, *TRAINERS, PEFT)}
FORMATS |= dict.fromkeys(dcp.VARIANTS, DCP)  # the further names that its reader gives a checkpoint

WRITABLE = sorted(name for name, format in FORMATS.items() if format.write)


def formats_of(files: Files) -> Iterator[Format]:
    """The formats that detect a folder of weights, the one that reads it first."""
    for format in FORMATS.values():
        if format.detect is not None and format.detect(files):
            yield format


def formats_with(able: Callable[[Format], object]) -> tuple[str, str]:
    """For a message: the titles of the targets that can do something, and the flags that choose them."""
    formats = [FORMATS[name] for name in WRITABLE if able(FORMATS[name])]
    titles = " or ".join(dict.fromkeys(format.title for format in formats))
    flags = " or ".join(f"--to {format.name}" for format in formats)
    return titles, flags


def running_layout(checkpoint: Checkpoint, asked: Layout | None) -> Layout:
    """The layout asked for, or else the one that it was saved at."""
    saved = checkpoint.layout or Layout()
    if not FORMATS[checkpoint.format].has_fixed_layout:
        return asked or saved
    if asked and _sizes(asked) != _sizes(saved):
        raise InputError(
            f"The rank files in {checkpoint.store.url} load only at {saved}, not at {asked}. "
            "Leave the layout out, or convert them to the one you want."
        )
    return saved


def _sizes(layout: Layout) -> tuple[int, ...]:
    return layout.tp, layout.pp, layout.vpp, layout.ep, layout.etp


def is_entry_file(path: str) -> bool:
    return any(format.signs.is_entry_file(path) for format in FORMATS.values())


def is_tracker(path: str) -> bool:
    return any(format.signs.is_tracker(path) for format in FORMATS.values())


def signs_of_training(store: Reader, foreign: Collection[str], written: Collection[str]) -> list[str]:
    """The files that show that a trainer has saved in a target. `written` are reshard's, and `foreign` the others."""
    signs: set[str] = set()
    for format in FORMATS.values():
        signs.update(format.signs.of_training(store, foreign, written))
    if TRACKER in signs and _tracks_a_step_among(store, written):
        signs.remove(TRACKER)
    return sorted(signs)


def _tracks_a_step_among(store: Reader, paths: Collection[str]) -> bool:
    """Megatron and verl have one tracker, and name its step's folder each in their own way."""
    step = step_number(tracked_folder(store) or "")
    return step in {step_number(path.partition("/")[0]) for path in paths}
