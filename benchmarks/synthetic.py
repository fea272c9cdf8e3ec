"""Checkpoints of any size from a config: random bytes, or holes."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.side_files import SideFiles
from reshard.containers.safetensors import header_bytes
from reshard.families.registry import family_of
from reshard.formats.hf.from_config import release_arrays


def save(folder: Path, config: dict[str, Any], sparse: bool, spread: float = 0) -> Path:
    """With the true names, shapes and types. Random values are finite in every type; with a spread, normal in bf16."""
    family = family_of(config)
    arrays = release_arrays(Description(family, family.read(config), config, SideFiles()))
    noise = np.random.default_rng(0).integers(0, 256, 1 << 24, np.uint8) & 0xBB
    if spread:
        noise = (np.random.default_rng(0).normal(0, spread, 1 << 23).astype(np.float32).view(np.uint32) >> 16).astype(
            "<u2"
        )
    folder.mkdir()
    for path, group in itertools.groupby(arrays.items(), lambda item: item[1].path):
        held = list(group)
        with (folder / path).open("wb") as file:
            file.write(header_bytes(((key, blob.dtype, blob.shape) for key, blob in held), {"format": "pt"}))
            end = file.tell() + sum(blob.length for _, blob in held)
            while not sparse and file.tell() < end:
                file.write(noise)
            file.truncate(end)
    weight_map = {key: blob.path for key, blob in arrays.items()}
    index = {"metadata": {}, "weight_map": weight_map}  # transformers needs both
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
