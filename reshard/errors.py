"""The failures that reshard reports, one class for each exit status."""

from collections.abc import Iterable
from typing import Any


class ReshardError(Exception):
    """A failure whose message names the cause and the remedy."""

    exit_status = 2


class MismatchError(ReshardError):
    """A check found a difference. `result` is what the function would have returned, if it got that far."""

    exit_status = 1

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class InputError(ReshardError):
    """Bad input, or a conversion that reshard refuses."""

    exit_status = 2


class StorageError(ReshardError):
    """The store or the cluster failed. The same command can be run again."""

    exit_status = 3


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, quoted, and a count of the rest."""
    listed = list(names)
    text = ", ".join(map(repr, listed[:limit]))
    return text if len(listed) <= limit else f"{text} and {len(listed) - limit} more"
