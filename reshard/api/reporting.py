"""--report: write a result as one HTML page."""

import os

from reshard.api.options import Location
from reshard.api.results import Result
from reshard.errors import InputError
from reshard.storage import open_store


def check_report(report: Location | None, *sources: Location) -> None:
    """Refuse a bad path before the work, not after it."""
    if report is None:
        return
    path = os.fspath(report)
    if not path.lower().endswith((".html", ".htm")) or os.path.isdir(path):
        raise InputError(f"--report is {path!r}. Give the name of a file that ends in .html.")
    inside = os.path.realpath(os.path.expanduser(path))
    if any(inside.startswith(os.path.realpath(os.path.expanduser(source)) + os.sep) for source in sources):
        raise InputError(f"--report {path} is inside the source, which reshard never writes to. Choose another folder.")


def write_report(report: Location | None, command: str, result: Result) -> None:
    if report is None:
        return
    from reshard.report.page import page

    folder, name = os.path.split(report)
    open_store(folder or ".").put(name, page(command, result.to_dict()).encode("utf-8", "backslashreplace"))
