"""Import Megatron-LM once, then run each job from standard input on forked ranks."""

import gc
import importlib.util
import json
import os
import sys


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Megatron prints freely
    from tests.oracle.ranks import launch, stand_ins

    if importlib.util.find_spec("transformer_engine"):
        stand_ins.install()
    else:  # Megatron is imported on the way, and torch must not see the mock
        importlib.import_module("torch._dynamo")
        with stand_ins.mocked("triton"):
            stand_ins.install()
    with stand_ins.mocked("triton", "fla"):  # the newest Megatron cannot import without one, or build a DeltaNet
        from tests.formats.megatron.optimizer import ranks
    importlib.import_module("megatron.core.tokenizers.text")  # or each rank would, for half of its time
    gc.freeze()
    for line in sys.stdin:
        job = json.loads(line)
        print(json.dumps(launch.launch(job["world"], ranks.run, job)), file=replies, flush=True)


if __name__ == "__main__":
    main()
