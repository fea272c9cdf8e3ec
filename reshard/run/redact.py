"""Keep the locations of buckets and folders out of a record that people will upload."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from reshard.storage import Reader

PLACEHOLDER = "<location>"
HASHED = "sha256:"
_REST_OF_A_PATH = r"""(?:[^\s'"]*[^\s'".,:;)])?"""  # up to the punctuation of the sentence around it
_URL_OR_PATH = re.compile(rf"(?:\b[a-z][a-z0-9+.-]*://|(?<![^\s'\"(\[=,])(?:~|\.\.?)?/(?=[^\s/])){_REST_OF_A_PATH}")


def hashed(value: Any) -> Any:
    """The value with a short hash for each string that holds a location, so that two can still be compared."""

    def hash_of(text: str) -> str:
        if not _URL_OR_PATH.search(text):
            return text
        return HASHED + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]

    return _each_string(value, hash_of)


def removed(value: Any, stores: Iterable[Reader]) -> Any:
    """The value with a placeholder for each location in its messages.

    Nothing in a message shows where a path with spaces ends, so the folders of the job's stores are looked for first.
    """
    folders: set[str] = set()
    for store in stores:
        folders.update(_folders(store))
    longest_first = sorted(folders, key=len, reverse=True)
    known = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))}){_REST_OF_A_PATH}")

    def without_locations(text: str) -> str:
        if folders:
            text = known.sub(PLACEHOLDER, text)
        return _URL_OR_PATH.sub(PLACEHOLDER, text)

    return _each_string(value, without_locations)


def _folders(store: Reader) -> Iterator[str]:
    """The store's folder and those above it, by every name that a message may use."""
    urls = [store.url] if store.remote else [store.url, os.path.realpath(store.url)]
    for url in urls:
        while url and not url.endswith((":", "/")):
            yield url
            url = url.rpartition("/")[0]


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_each_string(key, change): _each_string(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_string(item, change) for item in value]
    return value
