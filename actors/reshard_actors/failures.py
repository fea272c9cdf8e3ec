"""What a failed call to an actor means, and how a failure on a node gets to the driver."""

import ctypes
import signal
import socket
import traceback

from ray import exceptions

from reshard.errors import ReshardError, StorageError

_LOSSES = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.LocalRayletDiedError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
)


def die_on_sigterm() -> None:
    """End this actor at once on SIGTERM. Ray's handler waits for the open calls, and ours stay open for ever."""
    # Python sets handlers only on the main thread, where an async actor's code never runs.
    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))


def is_loss(failure: BaseException) -> bool:
    """Whether a process or its node went away, so that another may do the work."""
    return isinstance(failure, _LOSSES) and not getattr(failure, "actor_init_failed", False)


def is_node_leaving(failure: BaseException) -> bool:
    """Whether Ray would not start an actor on its node. A node that is dead or being drained is listed for a while."""
    return isinstance(failure, exceptions.ActorUnschedulableError)


def cause_of(error: BaseException) -> BaseException:
    """One of reshard's own errors without Ray's wrapper. Any other keeps it, since it holds the remote traceback."""
    cause = getattr(error, "cause", None)
    return cause if isinstance(cause, ReshardError) else error


def with_traceback_noted(error: BaseException) -> BaseException:
    """An unforeseen error of this process, ready to be sent. A pickle keeps an error's notes, but not its traceback."""
    if not isinstance(error, ReshardError | exceptions.RayTaskError):
        frames = "".join(traceback.format_exception(error)).rstrip()
        error.add_note(f"Raised by the supervisor on {socket.gethostname()}:\n{frames}")
    return error


def cannot_start(failure: BaseException) -> StorageError:
    error = StorageError(
        "A mover could not start. Install the same reshard on every node, or submit the job with "
        f"--working-dir and a runtime environment. Ray says: {last_line(failure)}"
    )
    error.add_note(str(failure))
    return error


def last_line(failure: BaseException) -> str:
    return str(failure).strip().rpartition("\n")[2]
