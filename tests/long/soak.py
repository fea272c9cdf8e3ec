"""Disturb many conversions on MinIO, and check what each leaves behind.

    scripts/offline python -m tests.long.soak [--runs 200] [--first-seed 0]

Each run converts an 18 MB model through a proxy that injects passing faults. The driver is stopped once or twice at a
random write, by a signal or a lasting fault, and some uploads are expired. Then the same command runs to its end.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter

from tests.support import plain_model, trials
from tests.support.minio import s3_server
from tests.support.offline import go_offline
from tests.support.proxy import FaultProxy

RAY_EVERY = 50  # starting Ray costs more than the rest of a run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    go_offline()
    total = Counter()
    failed = {}
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, s3_server(f"{folder}/minio") as server, FaultProxy(server) as proxy:
        bucket = server.new_bucket()
        source = bucket.upload(plain_model.save(f"{folder}/model", ffn=2560), "source")
        references = trials.undisturbed(source, folder, src_options=server.options)
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.runs):
            executors = ("local", "ray") if seed % RAY_EVERY == RAY_EVERY - 1 else ("local",)
            counts = trials.trial(seed, source, references, bucket, proxy, executors)
            total.update(counts)
            if found := trials.faults(counts):
                failed[seed] = found
            print(f"seed {seed}: {', '.join(found) or 'ok'}", file=sys.stderr)
    seconds = round(time.monotonic() - started)
    print(
        json.dumps(
            {"runs": arguments.runs, "seconds": seconds, "failed": failed, **dict(sorted(total.items()))}, indent=2
        )
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
