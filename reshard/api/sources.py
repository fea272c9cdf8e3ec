"""Open what the user named."""

import os
import re
from collections.abc import Mapping
from typing import Any

from reshard.api.options import Location, StoreOptions, choice
from reshard.errors import InputError, memory_explained, some
from reshard.formats import left_behind
from reshard.formats.adapters.attach import attach
from reshard.formats.checkpoint import Checkpoint, ReadOptions
from reshard.formats.downloads import check_download
from reshard.formats.megatron.identify import NoArchitectureError
from reshard.formats.open import open_checkpoint, refuse_unpublished
from reshard.formats.side_files import CONFIG, SideFiles
from reshard.gc import gc_paused
from reshard.storage import FileInfo, Store, open_store

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def store_at(location: Location, options: StoreOptions, side: str) -> Store:
    if not os.fspath(location).strip():
        raise InputError(f"The {side} path is empty. Give a folder or a URL.")
    text = os.fspath(location)
    if side != "target" and _HUB_ID.fullmatch(text) and not os.path.exists(text.split("/")[0]):
        location = f"hf://{text}"
    store = open_store(location, options)
    store.side = side
    return store


def open_source(location: Location, options: Mapping[str, Any], like: SideFiles | None = None) -> Checkpoint:
    """`like` stands in for --like, where that is not given."""
    store = store_at(location, options.get("src_options"), "source")

    def options_for(other: Location) -> StoreOptions:
        return options.get("src_options") if _protocol(other) == _protocol(location) else None

    if options.get("like") is not None:
        like = side_files_at(options["like"], options_for(options["like"]), carried=True)
    interleaved = {"true": True, "false": False}.get(choice("rope_interleaved", options.get("rope_interleaved")))
    reading = ReadOptions(
        like, keeps_mtp(options), options.get("iteration"), interleaved, options.get("drop_dummy_heads", False)
    )
    with gc_paused(), memory_explained(f"reading the headers of {store.url}"):
        checkpoint = open_checkpoint(store, reading)
        if options.get("adapter") is not None:
            checkpoint = attach(checkpoint, store_at(options["adapter"], options_for(options["adapter"]), "adapter"))
    _name_what_stays(checkpoint)
    return checkpoint


def _name_what_stays(checkpoint: Checkpoint) -> None:
    """List the files that are not carried, under their rules."""
    packed = not checkpoint.adapter and checkpoint.quantised
    left = checkpoint.model.side_files.left(checkpoint.model.config if packed else {})
    named = {name for names in left.values() for name in names}
    others = [name for name in checkpoint.dropped.pop(left_behind.TOO_LARGE, ()) if name not in named]
    checkpoint.dropped |= left
    if others:
        checkpoint.dropped[left_behind.TOO_LARGE] = sorted(others + left.get(left_behind.TOO_LARGE, []))
    if checkpoint.adapter:
        left.pop(left_behind.OTHER_ADAPTER, None)
    checkpoint.warnings += filter(None, (left_behind.warning(rule, some(names)) for rule, names in left.items()))


def open_pair(a: Location, b: Location, options: Mapping[str, Any]) -> tuple[Checkpoint, Checkpoint]:
    """Two checkpoints of one model. One that does not record its architecture takes --like's, or the other's."""
    sides = [
        (a, dict(options)),
        (b, {**options, "src_options": options.get("dst_options"), "iteration": None, "adapter": None}),
    ]
    opened: dict[int, Checkpoint] = {}
    for number, (location, own) in enumerate(sides):
        try:
            opened[number] = open_source(location, own | {"like": None})
        except NoArchitectureError:
            if options.get("like") is None and number == 1 and not opened:
                raise
    for number, (location, own) in enumerate(sides):
        if number not in opened:
            lent = opened[1 - number].model.side_files if 1 - number in opened else None
            opened[number] = open_source(location, own, lent)
    return opened[0], opened[1]


def keeps_mtp(options: Mapping[str, Any]) -> bool:
    return choice("mtp", options.get("mtp")) == "keep"


def side_files_at(location: Location, options: StoreOptions, carried: bool = False) -> SideFiles:
    """A model's folder, or one JSON file taken as its config. Files that will be `carried` must be whole."""
    text = os.fspath(location)
    if text.endswith(".json"):
        folder, _, name = text.rpartition("/")
        store = store_at(folder or ("/" if text.startswith("/") else "."), options, "source")
        if (data := store.get(name)) is not None:
            return SideFiles({CONFIG: (store, name, FileInfo(len(data), ""))}, {CONFIG: data})
    store = store_at(location, options, "source")
    listed = store.files()
    refuse_unpublished(store, listed)
    if carried:
        check_download(store, listed, weights=False)
    files = SideFiles.among(store, listed)
    if CONFIG not in files:
        raise InputError(f"There is no config at {store.url}. Give a Hugging Face model's folder, or its {CONFIG}.")
    return files


def _protocol(location: Location) -> str:
    protocol, found, _ = os.fspath(location).partition("://")
    return protocol if found else "file"
