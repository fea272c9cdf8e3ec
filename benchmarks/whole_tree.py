"""Run a command, and wait for all of its descendants too:  python -m benchmarks.whole_tree COMMAND [ARG...]

A command kills its ranks without waiting for them, so their CPU time would otherwise be counted for nobody.
"""

import contextlib
import ctypes
import os
import subprocess
import sys

PR_SET_CHILD_SUBREAPER = 36  # Linux then gives this process the orphans below it


def main() -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    status = subprocess.call(sys.argv[1:])
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return status


if __name__ == "__main__":
    sys.exit(main())
