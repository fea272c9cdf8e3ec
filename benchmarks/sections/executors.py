"""Ray against the local executor, start-up left out."""

import functools
import json
import os
import sys
import time
from unittest import mock

from benchmarks.harness import Bench, granite, moving_seconds, warmed


class WhoRuns:
    def run(self, worker: object) -> int:
        import reshard.run.dispatch  # noqa: F401  a mover's first unit would import it

        time.sleep(0.05)
        return os.getpid()


def drive(executor: str, source: str, target: str) -> None:
    """A conversion starts on the first mover that is up. This one waits for them all."""
    import reshard
    from benchmarks.sections import executors  # so that the movers can import WhoRuns by name
    from reshard.api.options import Options

    def start(*arguments, real=Options.start):
        pool = real(*arguments)
        seen = set()
        while executor == "ray" and len(seen) < pool.workers:
            seen.update(pid for _, pid in pool.run([executors.WhoRuns()] * 2 * pool.workers))
        time.sleep(3)  # Ray's own agents are still importing
        return pool

    with mock.patch.object(Options, "start", start):
        result = reshard.convert(source, target, "megatron", verify="none", executor=executor, tp=2, pp=2, ep=2)
    print(json.dumps(result.to_dict()))


def run(bench: Bench) -> None:
    out = bench.scratch / "out"
    commands = {
        name: [sys.executable, "-m", "benchmarks.sections.executors", name, granite(), out] for name in ("local", "ray")
    }
    bench.interleave({name: functools.partial(warmed, command, out) for name, command in commands.items()})
    bench.figure("Ray, times local, while moving", bench.ratio("ray", "local", moving_seconds), at_most=1.1)


if __name__ == "__main__":
    drive(*sys.argv[1:])
