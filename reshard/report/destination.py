"""--report: write a result as one HTML page, to a disk or a bucket."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from reshard.errors import InputError, StorageError
from reshard.report.job import Job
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
        """The page to write at this path, if one is asked for. A bad path is refused before the work, not after."""
        if report is None:
            return None
        path = os.fspath(report)
        check_location(path)
        folder, name = os.path.split(path)
        store = open_writer(folder or ".", _store_options(path, sources, target))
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

    def write(self, command: str, result: Mapping[str, Any], job: Job) -> None:
        from reshard.report.page import page

        self.store.put(self.name, page(command, result, job).encode("utf-8", "backslashreplace"))


def _store_options(
    path: str, sources: Iterable[SourceSpec], target: tuple[Location | None, StoreOptions]
) -> StoreOptions:
    """The options of the job's first store of the page's kind. A plan has no target, but may have options for one."""
    stores = [(source.location, source.store_options) for source in sources]
    target_location, target_options = target
    if target_location or target_options:
        stores.insert(0, (target_location or path, target_options))
    for location, options in stores:
        if protocol(location) == protocol(path):
            return options
    return None


def _resolved(location: Location) -> str:
    text = os.fspath(location).removeprefix("file://")
    return text.rstrip("/") if "://" in text else os.path.realpath(os.path.expanduser(text))
