"""--report: write a result as one HTML page, to a disk or a bucket."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from reshard.errors import InputError, StorageError
from reshard.run.commit.journal import new_token
from reshard.sources.locations import Location, StoreOptions, protocol
from reshard.sources.open import SourceSpec
from reshard.storage import Writer, check_location, open_writer


@dataclass(frozen=True)
class Report:
    store: Writer
    name: str

    @classmethod
    def at(
        cls, report: Location | None, *sources: SourceSpec, target: tuple[Location | None, StoreOptions] = (None, None)
    ) -> Self | None:
        """Refuse a bad path before the work, not after it. A bucket takes the options of a store of its kind."""
        if report is None:
            return None
        path = os.fspath(report)
        check_location(path)
        folder, name = os.path.split(path)
        stores = [(target[0] or path, target[1])] * any(target) + [(s.location, s.store_options) for s in sources]
        alike = (options for location, options in stores if protocol(location) == protocol(path))
        store = open_writer(folder or ".", next(alike, None))
        store.side = "report"
        if not name.lower().endswith((".html", ".htm")) or (not store.remote and os.path.isdir(store.name(name))):
            raise InputError(f"--report is {store.name(name)!r}. Give the name of a file that ends in .html.")
        if any(_resolved(store.name(name)).startswith(f"{_resolved(source.location)}/") for source in sources):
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

    def write(self, command: str, result: Mapping[str, Any], headers_read: bool = True) -> None:
        from reshard.report.page import page

        self.store.put(self.name, page(command, result, headers_read).encode("utf-8", "backslashreplace"))


def _resolved(location: Location) -> str:
    text = os.fspath(location).removeprefix("file://")
    return text.rstrip("/") if "://" in text else os.path.realpath(os.path.expanduser(text))
