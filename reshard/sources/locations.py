"""From a path or a URL, as the user wrote it, to a store."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.checkpoint import SOURCE, TARGET
from reshard.checkpoint.links import SourceFolder
from reshard.checkpoint.side_files import CONFIG, Carried, SideFiles
from reshard.errors import InputError
from reshard.sources.downloads import check_download
from reshard.sources.unpublished import refuse_unpublished
from reshard.storage import FileInfo, Reader, Writer, open_store, open_writer
from reshard.storage.local import LocalStore

Location = str | os.PathLike[str]
StoreOptions = Mapping[str, Any] | None
_ON_THE_HUB = re.compile(
    r"(?:hf://|https://huggingface\.co/)(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[^/]+))?/?(?P<folder>.*)", re.ASCII
)
_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*", re.ASCII)


def store_at(location: Location, options: StoreOptions, side: str) -> Reader:
    """The store of a folder that is only read."""
    text = _location_text(location, side)
    hub_id = _HUB_ID.fullmatch(text)
    if hub_id and not os.path.exists(hub_id["owner"]):
        text = f"hf://{text}"
    store = open_store(text, options)
    store.side = side
    if isinstance(store, LocalStore):
        return SourceFolder(store.url, store.url, side)
    return store


def target_at(location: Location, options: StoreOptions) -> Writer:
    """The store of the folder that a job writes."""
    text = _location_text(location, TARGET)
    hub = _ON_THE_HUB.fullmatch(text)
    if hub:
        upload = ["hf", "upload", hub["repo"], "DIR", hub["folder"] or "."]
        if hub["revision"]:
            upload += ["--revision", hub["revision"]]
        raise InputError(f"reshard does not write to the Hub. Convert to a folder DIR, then run: {shlex.join(upload)}")
    target = open_writer(text, options)
    target.side = TARGET
    return target


def protocol(location: Location) -> str:
    scheme, is_url, _ = os.fspath(location).partition("://")
    return scheme if is_url else "file"


def names_a_config(location: Location) -> bool:
    return os.fspath(location).endswith(".json")


def side_files_at(location: Location, options: StoreOptions, carried: bool = False) -> SideFiles:
    """A model's folder, or one JSON file taken as its config. Files that will be `carried` must be whole."""
    if names_a_config(location):
        config = _config_at(os.fspath(location), options)
        if config is not None:
            return config
    store = store_at(location, options, SOURCE)
    listed = store.files()
    refuse_unpublished(store, listed)
    if carried:
        check_download(store, listed, weights=False)
    files = SideFiles.among(store, listed)
    if CONFIG not in files:
        raise InputError(f"There is no config at {store.url}. Give a Hugging Face model's folder, or its {CONFIG}.")
    return files


def _config_at(path: str, options: StoreOptions) -> SideFiles | None:
    folder, slash, name = path.rpartition("/")
    store = store_at(folder or slash or ".", options, SOURCE)
    if isinstance(store, SourceFolder):
        store.given = store.name(name)  # the user named this very file, wherever it leads
    data = store.get(name)
    if data is None:
        return None
    return SideFiles.of_config(Carried(store, name, FileInfo(len(data), store.version(name) or "")), data)


def _location_text(location: Location, side: str) -> str:
    text = os.fspath(location)
    if not text.strip():
        raise InputError(f"The {side} path is empty. Give a folder or a URL.")
    return text
