"""With this folder on the path, the process that starts a local group's ranks has PRETEND_GPUS pretend GPUs."""

import os
import sys

if "reshard.forward.rank.server" in sys.orig_argv:
    import warnings

    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    warnings.simplefilter("ignore")
    from tests.forward.pretend import engine, gpu, mistakes

    gpu.install(int(os.environ["PRETEND_GPUS"]))
    if os.environ.get("PRETEND_ENGINE"):
        engine.install()
    if not os.environ.get("PRETEND_COLD"):  # no CUDA starts here, so ranks can share the imports, as on a CPU
        from reshard.forward.rank.device import rank_class

        rank_class(0).plant = mistakes.plant
