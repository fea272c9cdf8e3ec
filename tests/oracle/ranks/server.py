"""Import Megatron once, then run each job from standard input on ranks of its own: python -m ...server WORKER."""

import gc
import importlib
import importlib.util
import json
import os
import sys

MEGATRON_LM = ("starting", "training")  # the other workers use megatron-core alone
WITHOUT_MEGATRON = ("verl_engine", "zero")


def import_worker(name):
    from tests.oracle.ranks import stand_ins

    module = f"tests.oracle.ranks.{name}"
    if name in WITHOUT_MEGATRON:
        return importlib.import_module(module)
    if name not in MEGATRON_LM:
        stand_ins.install()
        return importlib.import_module(module)
    if importlib.util.find_spec("transformer_engine"):
        stand_ins.install()
    else:  # Megatron is imported on the way, and torch must not see the mock
        importlib.import_module("torch._dynamo")
        with stand_ins.mocked("triton"):
            stand_ins.install()
    with stand_ins.mocked("triton", "fla"):  # the newest Megatron cannot import without one, or build a DeltaNet
        worker = importlib.import_module(module)
    importlib.import_module("megatron.core.tokenizers.text")  # or each rank would, for half of its time
    return worker


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Megatron prints freely
    from tests.oracle.ranks.launch import launch

    worker = import_worker(sys.argv[1])
    gc.freeze()  # a collection in a rank would copy the whole heap
    for line in sys.stdin:
        job = json.loads(line)
        error = launch(job["world"], worker.run, job, patience=job["patience"])
        print(json.dumps(error), file=replies, flush=True)


if __name__ == "__main__":
    main()
