"""--report: write a result as one HTML page, to a disk or a bucket."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from reshard.api.options import Location, StoreOptions
from reshard.api.results import Result
from reshard.errors import InputError, StorageError
from reshard.run.commit.journal import new_token
from reshard.storage import Store, check_location, open_store

Side = tuple[Location, StoreOptions]


@dataclass(frozen=True)
class Report:
    store: Store
    name: str

    @classmethod
    def at(
        cls,
        report: Location | None,
        sources: Sequence[Side],
        dst_options: StoreOptions = None,
        dst: Location | None = None,
    ) -> Self | None:
        """Refuse a bad path before the work, not after it. A bucket takes the options of a side of its kind."""
        if report is None:
            return None
        path = os.fspath(report)
        check_location(path)
        folder, name = os.path.split(path)
        sides = [*([(dst or path, dst_options)] if dst or dst_options else []), *sources]
        alike = (options for location, options in sides if _scheme(location) == _scheme(path))
        store = open_store(folder or ".", next(alike, None))
        store.side = "report"
        if not name.lower().endswith((".html", ".htm")) or (not store.remote and os.path.isdir(store.name(name))):
            raise InputError(f"--report is {store.name(name)!r}. Give the name of a file that ends in .html.")
        if any(_resolved(store.name(name)).startswith(f"{_resolved(source)}/") for source, _ in sources):
            raise InputError(
                f"--report {store.name(name)} is inside the source, which reshard never writes to. "
                "Choose another folder."
            )
        probe = f".reshard-probe-{new_token()}"
        try:
            store.put(probe, b"")
        except StorageError as error:
            raise StorageError(f"--report {store.name(name)} cannot be written. {error}") from error
        with contextlib.suppress(StorageError):  # leave to write is enough
            store.delete(probe)
        return cls(store, name)

    def write(self, command: str, result: Result, headers_read: bool = True) -> None:
        from reshard.report.page import page

        self.store.put(self.name, page(command, result.to_dict(), headers_read).encode("utf-8", "backslashreplace"))


def _scheme(location: Location) -> str:
    scheme, found, _ = os.fspath(location).partition("://")
    return scheme if found else "file"


def _resolved(location: Location) -> str:
    text = os.fspath(location).removeprefix("file://")
    return text.rstrip("/") if "://" in text else os.path.realpath(os.path.expanduser(text))
