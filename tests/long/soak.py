"""Disturb many conversions, and check what each leaves behind.

    scripts/offline python -m tests.long.soak [--runs 200] [--losses N] [--first-seed 0] [--load N]

Each of the runs converts an 18 MB model on MinIO, through a proxy that injects passing faults. The driver is stopped
once or twice at a random write, by a signal or a lasting fault, and some uploads are expired. Then the same command
runs to its end.

Each of the losses converts two iterations on two Ray nodes. At the boundary of one stage, a mover, a supervisor or a
node is killed, or a node joins. The job must finish all the same. By default each of those meets each boundary.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter

from tests.long.losses import trials_on_ray
from tests.support import plain_model, trials
from tests.support.minio import s3_server
from tests.support.offline import go_offline
from tests.support.proxy import FaultProxy

RAY_EVERY = 50  # starting Ray costs more than the rest of a run
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


@contextlib.contextmanager
def loaded(count):
    """Keep this many processes busy. Races show when threads have to wait for a CPU."""
    with contextlib.ExitStack() as running:
        for _ in range(count):
            process = running.enter_context(subprocess.Popen([sys.executable, "-c", SPIN]))
            running.callback(process.kill)
        yield


def stopped_trials(folder, bucket, seeds):
    """The name and the counts of each run."""
    source = bucket.upload(plain_model.save(f"{folder}/model", ffn=2560), "source")
    references = trials.undisturbed(source, folder, src_options=bucket.options)
    with FaultProxy(bucket.server) as proxy:
        for seed in seeds:
            executors = ("local", "ray") if seed % RAY_EVERY == RAY_EVERY - 1 else ("local",)
            yield f"seed {seed}", trials.trial(seed, source, references, bucket, proxy, executors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--losses", type=int, help="the most runs on Ray nodes")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--load", type=int, default=os.cpu_count(), help="busy processes to run beside it")
    arguments = parser.parse_args()
    go_offline()
    total = Counter()
    failed = {}
    started = time.monotonic()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    with tempfile.TemporaryDirectory() as folder, s3_server(f"{folder}/minio") as server, loaded(arguments.load):
        runs = stopped_trials(f"{folder}/stops", server.new_bucket(), seeds)
        if arguments.losses != 0:
            losses = trials_on_ray(f"{folder}/losses", server.new_bucket(), arguments.first_seed, arguments.losses)
            runs = itertools.chain(runs, losses)
        for name, counts in runs:
            total.update(counts, runs=1)
            if found := trials.faults(counts):
                failed[name] = found
            print(f"{name}: {', '.join(found) or 'ok'}", file=sys.stderr)
    seconds = round(time.monotonic() - started)
    print(json.dumps({"seconds": seconds, "failed": failed, **dict(sorted(total.items()))}, indent=2))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
