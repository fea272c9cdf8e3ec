"""Run a peer converter's own code on the CPU, in one rank. Run benchmarks/peers/install first.

    python -m benchmarks.peers.peer PEER import HF OUT         Hugging Face to torch_dist
    python -m benchmarks.peers.peer PEER export HF CKPT OUT    torch_dist to Hugging Face; HF gives config and tokenizer

    python -m benchmarks.peers.peer bridge resume HF CKPT OUT  the same, through the loader that Bridge trains from

PEER is swift, mbridge or bridge. Repeat the paths to convert several models after one import. Standard output has a
line of JSON for each: the error if any, and the seconds spent on imports and on converting.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OVERLAYS = {
    "swift": ["swift", "peers-shared", "transformer-engine"],
    "mbridge": ["swift", "peers-shared", "transformer-engine"],
    "bridge": ["bridge", "megatron-newest", "peers-shared", "transformer-engine"],
}
SETTINGS = {
    "USE_HF": "1",  # or ms-swift turns to ModelScope
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def main() -> None:
    started = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=OVERLAYS)
    parser.add_argument("direction", choices=["import", "export", "resume"])
    parser.add_argument("paths", nargs="+", type=os.path.abspath)
    options = parser.parse_args()
    each = 2 if options.direction == "import" else 3
    if len(options.paths) % each:
        parser.error("import takes HF OUT, and the others take HF CKPT OUT")
    if options.direction == "resume" and options.peer != "bridge":
        parser.error("only bridge can resume")
    folders = [ROOT / ".tools" / name for name in OVERLAYS[options.peer]]
    if not all((folder / ".installed").exists() for folder in folders):
        parser.error("the peers are not installed: run benchmarks/peers/install")
    sys.path[:0] = map(str, folders)
    os.environ.update(SETTINGS)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers print freely

    from benchmarks.peers import drivers
    from tests.oracle.ranks import launch, stand_ins

    stand_ins.install()
    drivers.unshare_on_save()
    convert = getattr(drivers, options.peer)()
    imports = time.perf_counter() - started
    failed = False
    for first in range(0, len(options.paths), each):
        started = time.perf_counter()
        error = launch.launch(1, convert, options.direction, *options.paths[first : first + each])
        result = {"error": error, "import_seconds": imports, "convert_seconds": time.perf_counter() - started}
        print(json.dumps(result), file=results, flush=True)
        failed |= error is not None
    sys.exit(failed)


if __name__ == "__main__":  # a save spawns a process, which imports this file again
    main()
