"""The failures that reshard reports, one class for each exit status."""

import contextlib
import errno
import traceback
from collections.abc import Iterable, Iterator
from typing import Any


class ReshardError(Exception):
    """A failure whose message names the cause and the remedy."""

    exit_status = 2
    result: Any = None  # what the function would have returned, if it got that far


class MismatchError(ReshardError):
    """A check found a difference."""

    exit_status = 1

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class InputError(ReshardError):
    """Bad input, or a conversion that reshard refuses."""

    exit_status = 2


class ConfigValueError(InputError):
    """A value of a model's config cannot be used. It is raised with the problem alone, and adds the remedy."""

    @property
    def problem(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return f"{self.problem} Correct it."


class UnfinishedError(InputError):
    """A checkpoint lacks the files that its trainer writes last."""


class StorageError(ReshardError):
    """The store or the cluster failed, or refused. The message says whether the same command can be run again."""

    exit_status = 3


class OutOfMemoryError(StorageError, MemoryError):
    """This process needs more memory than it may have. The input is not at fault."""


@contextlib.contextmanager
def memory_explained(doing: str) -> Iterator[None]:
    """Turn each way of running out of memory into an OutOfMemoryError that says what was being done."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except (MemoryError, OSError, RuntimeError) as error:
        # There is no room for its stack, or there are too many. Python has no type for this, only these words.
        threads = str(error) == "can't start new thread"
        if not (threads or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold what filled the memory
        lacking = "memory or of threads" if threads else "memory"
        raise OutOfMemoryError(
            f"reshard ran out of {lacking} while {doing}. Raise the limit of this process or "
            "container, or use a machine with more, and run the same command again."
        ) from None


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, quoted, and a count of the rest."""
    listed = list(names)
    text = ", ".join(f"{name!r:.300}" for name in listed[:limit])
    return text if len(listed) <= limit else f"{text} and {len(listed) - limit} more"
