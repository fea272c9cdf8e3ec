"""The conversions whose outputs are recorded, and their sources, which no library's version can change."""

import hashlib
import json
import math
import os
import tarfile
from pathlib import Path

import numpy as np

from tests.support import golden
from tests.support.trials import digests

HERE = Path(__file__).parent
CWD = Path("/proc/self/cwd")  # a record names its source, and this name is the same in every checkout
PERIOD = 4099  # of the values, so that stored outputs compress. It is prime, so no two rows are alike
SMALL = {"memory_per_worker": "16MiB", "workers": 1}
ARCHIVES = {"0.1.0": "stored.tar.xz", "0.2.0": "stored-0.2.0.tar.xz"}
FINISHED = {
    "hf": {"to": "hf", "max_shard_size": "40kB"},
    "megatron": {"to": "megatron", "tp": 2, "pp": 2},
    "megatron-legacy": {"to": "megatron-legacy", "tp": 2, "pp": 2},
    "nanotron": {"to": "nanotron", "tp": 2},
}
INTERRUPTED = {
    "moving": {"to": "megatron-legacy", "tp": 2, **SMALL},
    "moving-unchecked": {"to": "hf", "verify": "none", **SMALL},
    "reading-back": {"to": "megatron", "tp": 2, **SMALL},
    "publishing": {"to": "megatron", "tp": 2, **SMALL},
}


def recorded(name):
    return json.loads((HERE / f"{name}.json").read_text())


def seeded(name, folder):
    """Write a model of models.json. Each tensor's values follow from its key."""
    model, header, data = recorded("models")[name], {}, bytearray()
    for key, (dtype, *shape) in model["tensors"].items():
        bits = np.resize(np.frombuffer(hashlib.shake_256(key.encode()).digest(2 * PERIOD), "<u2"), math.prod(shape))
        bits = bits & 0x81FF | 0x3C00  # in bf16, from 1/128 to 1/8
        start = len(data)
        data += (bits.astype("<u4") << 16 | 0x1234 if dtype == "F32" else bits).tobytes()
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(model["config"]))
    (folder / "generation_config.json").write_text('{"temperature": 0.6}')
    return dated(folder)


def dated(folder):
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))  # a local file's version is its size and time
    return folder


def prepare(source, folder):
    """`source` is a model of models.json, or the name of a golden checkpoint."""
    return seeded(source, folder / source) if source in recorded("models") else golden.unpack(source, folder)


def convert(case, root, target):
    """Run a case of hashes.json, whose paths are relative to the prepared source. Returns the output's hashes."""
    import reshard

    options = {key: root / value if key in ("src", "like", "adapter") else value for key, value in case.items()}
    reshard.convert(**{"src": root} | options, dst=target, executor="local")
    return hashes(target)


def hashes(folder):
    return {path: value for path, value in sorted(digests(folder).items()) if path != "reshard.json"}


def unpack(release, name, folder):
    """What a release left in a target, as `folder`/out, with its source beside it."""
    with tarfile.open(HERE / ARCHIVES[release]) as archive:
        members = [member for member in archive if member.name.startswith(f"{name}/")]
        archive.extractall(folder, members, filter="data")
    (folder / name).rename(folder / "out")
    seeded("llama" if name in FINISHED else "llama_wide", folder / "source")
