"""What every command prints: a result on standard output, and all else on standard error."""

import contextlib
import json
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from reshard.errors import MismatchError, ReshardError, memory_explained
from reshard.text import printable


@contextlib.contextmanager
def failures(as_json: bool) -> Iterator[None]:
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


def show(returned: Any, lines: Iterable[str], as_json: bool, warned: bool = False) -> None:
    """Print the result, and exit with 1 if it says that a check failed. `warned` if the job printed its warnings."""
    result = returned.to_dict()
    if not warned:
        for warning in result.get("warnings", ()):
            print(f"warning: {printable(warning)}", file=sys.stderr)
    print(json.dumps(result) if as_json else "\n".join(map(printable, lines)))
    if result.get("ok") is False:
        raise SystemExit(MismatchError.exit_status)


def row(label: str, text: object) -> str:
    return f"  {label:<10} {text}"
