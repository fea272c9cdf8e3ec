"""What every command prints: a result on standard output, and all else on standard error."""

import contextlib
import json
import signal
import sys
from collections.abc import Iterator
from typing import Any

from reshard.errors import MismatchError, ReshardError, memory_explained
from reshard.text import printable


@contextlib.contextmanager
def failures(as_json: bool) -> Iterator[None]:
    """Turn a failure into its message and its exit status."""
    try:
        with memory_explained("running this command"):
            yield
    except ReshardError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        if as_json:
            result = error.result.to_dict() if error.result else {}
            print(json.dumps(result | {"ok": False, "error": str(error)}))
        raise SystemExit(error.exit_status) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None  # click would give 1, which means a difference


def show(result: Any, as_json: bool, warned: bool = False) -> None:
    """Print the result, and exit with 1 if it says that a check failed. `warned` if the job printed its warnings."""
    _print(result, as_json, warned)
    if getattr(result, "ok", None) is False:
        raise SystemExit(MismatchError.exit_status)


@contextlib.contextmanager
def showing_late_failure(as_json: bool, warned: bool) -> Iterator[None]:
    """Show what a job did before it failed. As JSON, that is printed with the error."""
    try:
        yield
    except ReshardError as error:
        if error.result and not as_json:
            _print(error.result, as_json, warned)
        raise


def _print(result: Any, as_json: bool, warned: bool) -> None:
    from reshard.cli.summaries import summary  # it loads the formats, which --help does without

    if not warned:
        for warning in getattr(result, "warnings", ()):
            print(f"warning: {printable(warning)}", file=sys.stderr)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        print("\n".join(map(printable, summary(result))))
