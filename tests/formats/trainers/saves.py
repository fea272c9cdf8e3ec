"""The checkpoints that the real trainers wrote."""

import json
from pathlib import Path
from typing import NamedTuple

from tests.support import golden

NAMES = sorted(path.name.removesuffix(".tar.xz") for path in (golden.ARCHIVES / "trainers").glob("*.tar.xz"))


class Save(NamedTuple):
    root: Path
    source: Path
    options: dict  # --like, where the trainer saves no config

    @property
    def twin(self):
        return self.root / "hf"


def unpack(name, folder):
    root = golden.unpack(f"trainers/{name}", folder)
    source = root / json.loads((root / "about.json").read_text())["source"]
    return Save(root, source, {"like": root / "hf"} if name.startswith(("dcp_accelerate", "titan")) else {})


def field(name, folder):
    return golden.unpack(f"field/{name}", folder)
