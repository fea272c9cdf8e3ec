"""Open what the user named."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from typing import Any

from reshard.errors import InputError, memory_explained, some
from reshard.formats.adapters.attach import ADAPTER, attach
from reshard.formats.checkpoint import SOURCE, TARGET, Checkpoint, ReadOptions
from reshard.formats.describe import describe
from reshard.formats.detect import ConfigOnlyError, open_checkpoint, refuse_unpublished
from reshard.formats.downloads import check_download
from reshard.formats.hf.entries import as_spelt
from reshard.formats.hf.files import listed_keys
from reshard.formats.hf.from_config import from_config
from reshard.formats.outline import NoArchitectureError
from reshard.formats.side_files import CONFIG, MAX_SIZE, OTHER_ADAPTER, TOO_LARGE, SideFiles
from reshard.gc import gc_paused
from reshard.storage import FileInfo, Store, open_store

Location = str | os.PathLike[str]
StoreOptions = Mapping[str, Any] | None
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class SourceSpec:
    """A checkpoint as the user named it."""

    location: Location
    store_options: StoreOptions = None
    like: Location | None = None
    adapter: Location | None = None
    reading: ReadOptions = dataclasses.field(default_factory=ReadOptions)

    @functools.cached_property
    def store(self) -> Store:
        return store_at(self.location, self.store_options, SOURCE)

    def open(self, like: SideFiles | None = None) -> Checkpoint:
        """`like` stands in for --like, where that is not given."""
        store = self.store
        if self.like is not None:
            like = _side_files_at(self.like, self.options_for(self.like), carried=True)
        with gc_paused(), memory_explained(f"reading the headers of {store.url}"):
            checkpoint = open_checkpoint(store, self.reading._replace(like=like))
            if self.adapter is not None:
                checkpoint = attach(checkpoint, store_at(self.adapter, self.options_for(self.adapter), ADAPTER))
        _name_what_stays(checkpoint)
        if self.like is not None and not os.fspath(self.like).endswith(".json"):
            model, folder = checkpoint.model, store_at(self.like, self.options_for(self.like), SOURCE)
            checkpoint.model = model._replace(family=as_spelt(model.family, model.arch, lambda: listed_keys(folder)))
            checkpoint.like = self._open_like
        return checkpoint

    def _open_like(self) -> Checkpoint | None:
        assert self.like is not None
        with contextlib.suppress(ConfigOnlyError):
            reading = ReadOptions(keep_mtp=self.reading.keep_mtp)
            return SourceSpec(self.like, self.options_for(self.like), reading=reading).open()
        return None

    def open_for_plan(self) -> Checkpoint:
        """A config alone is enough."""
        if not os.fspath(self.location).endswith(".json"):
            with contextlib.suppress(ConfigOnlyError):
                return self.open()
        model = describe(_side_files_at(self.location, self.store_options), None)
        assert model
        return from_config(model, self.reading.keep_mtp, self.store)

    def other(self, location: Location, store_options: StoreOptions) -> "SourceSpec":
        """The checkpoint that this one is compared with."""
        return SourceSpec(location, store_options, self.like, None, self.reading._replace(iteration=None))

    def options_for(self, other: Location) -> StoreOptions:
        return self.store_options if protocol(other) == protocol(self.location) else None


def store_at(location: Location, options: StoreOptions, side: str) -> Store:
    if not os.fspath(location).strip():
        raise InputError(f"The {side} path is empty. Give a folder or a URL.")
    text = os.fspath(location)
    if side != TARGET and _HUB_ID.fullmatch(text) and not os.path.exists(text.split("/")[0]):
        location = f"hf://{text}"
    store = open_store(location, options)
    store.side = side
    return store


def _name_what_stays(checkpoint: Checkpoint) -> None:
    """List the files that are not carried, under their rules."""
    packed = not checkpoint.overlays and checkpoint.quantised
    left = checkpoint.model.side_files.left(checkpoint.model.config if packed else {})
    named = {name for names in left.values() for name in names}
    others = [name for name in checkpoint.dropped.pop(TOO_LARGE, ()) if name not in named]
    checkpoint.dropped |= left
    if others:
        checkpoint.dropped[TOO_LARGE] = sorted(others + left.get(TOO_LARGE, []))
    warnings = {
        TOO_LARGE: f"{{}} stayed behind: a side file may have {MAX_SIZE >> 20} MiB. Copy what you need yourself.",
        OTHER_ADAPTER: "The folder also holds an adapter ({}). To merge it, give that folder as --adapter.",
    }
    if checkpoint.overlays:
        del warnings[OTHER_ADAPTER]
    checkpoint.warnings += [warnings[rule].format(some(names)) for rule, names in left.items() if rule in warnings]


def open_pair(a: SourceSpec, b: SourceSpec) -> tuple[Checkpoint, Checkpoint]:
    """Two checkpoints of one model. One that does not record its architecture takes --like's, or the other's."""
    opened: dict[int, Checkpoint] = {}
    for number, spec in enumerate((a, b)):
        try:
            opened[number] = dataclasses.replace(spec, like=None).open()
        except NoArchitectureError:
            if spec.like is None and number == 1 and not opened:
                raise
    for number, spec in enumerate((a, b)):
        if number not in opened:
            opened[number] = spec.open(opened[1 - number].model.side_files if 1 - number in opened else None)
    by_key = [one.model for one in opened.values() if one.model.arch.keyed and not one.model.arch.layers]
    if len(by_key) == 1 and by_key[0].formats:  # its tensors have no names in common with a family's
        raise InputError(by_key[0].formats.reason)
    return opened[0], dataclasses.replace(opened[1], name=TARGET)


def _side_files_at(location: Location, options: StoreOptions, carried: bool = False) -> SideFiles:
    """A model's folder, or one JSON file taken as its config. Files that will be `carried` must be whole."""
    text = os.fspath(location)
    if text.endswith(".json"):
        folder, _, name = text.rpartition("/")
        store = store_at(folder or ("/" if text.startswith("/") else "."), options, SOURCE)
        if (data := store.get(name)) is not None:
            return SideFiles({CONFIG: (store, name, FileInfo(len(data), ""))}, {CONFIG: data})
    store = store_at(location, options, SOURCE)
    listed = store.files()
    refuse_unpublished(store, listed)
    if carried:
        check_download(store, listed, weights=False)
    files = SideFiles.among(store, listed)
    if CONFIG not in files:
        raise InputError(f"There is no config at {store.url}. Give a Hugging Face model's folder, or its {CONFIG}.")
    return files


def protocol(location: Location) -> str:
    scheme, is_url, _ = os.fspath(location).partition("://")
    return scheme if is_url else "file"
