"""Checkpoints that the real frameworks wrote. tests/golden/README.md says how."""

import tarfile
from pathlib import Path

ARCHIVES = Path(__file__).parents[1] / "golden"
_ALL = sorted(path.name.removesuffix(".tar.xz") for path in ARCHIVES.glob("*.tar.xz"))
ADAPTED = [name for name in _ALL if "_lora_" in name or "_seq_cls_" in name]  # their logits are not a plain model's
NAMES = [name for name in _ALL if name not in ADAPTED and not name.startswith(("nanotron_", "internvit_"))]


def unpack(name, folder):
    """A fresh copy of one checkpoint below the folder, which the test may damage."""
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        archive.extractall(folder / name, filter="data")
    return folder / name
