"""Import Megatron once, then run each job from standard input on ranks of its own: python -m ...server core|trainer."""

import gc
import importlib
import json
import os
import sys


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Megatron prints freely
    from tests.oracle.ranks import launch, stand_ins

    stand_ins.install()
    worker = importlib.import_module(f"tests.oracle.ranks.{sys.argv[1]}")
    gc.freeze()  # a collection in a rank would copy the whole heap
    for line in sys.stdin:
        job = json.loads(line)
        print(json.dumps(launch.launch(job["world"], worker.run, job, patience=600)), file=replies, flush=True)


if __name__ == "__main__":
    main()
