"""The seeded random image, and its place among the tokens."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from reshard.forward.rank.tensors import Tensor

BEFORE = 1  # the tokens of the prompt that precede the image
# In merged patches. Not square, so that height and width cannot be confused, and wider than Qwen2.5-VL's window.
GRID = (5, 6)


class Image(NamedTuple):
    pixels: Tensor  # as the model's processor would give them
    grid: Tensor | None  # Qwen's frames, rows and columns of patches
    patches: int
    tokens: int  # the language model's share


def make_image(tower: Any, ratio: float, dtype: Any, device: Any) -> Image:
    """An image for a tower's config, with no two patches alike, so that their order shows.

    `ratio` is InternVL's downsampling.
    """
    if hasattr(tower, "spatial_merge_size"):
        rows, columns = (size * tower.spatial_merge_size for size in GRID)
        pixels = _noise(rows * columns, tower.in_channels * tower.temporal_patch_size * tower.patch_size**2)
        grid = torch.tensor([[1, rows, columns]], device=device)
        return Image(pixels.to(device, dtype), grid, rows * columns, math.prod(GRID))
    patches = math.prod(size // patch for size, patch in zip(tower.image_size, tower.patch_size, strict=True))
    pixels = _noise(1, tower.num_channels, *tower.image_size)
    return Image(pixels.to(device, dtype), None, patches, round(patches * ratio**2))


def with_image(ids: Tensor, image: Image, marker: int) -> Tensor:
    """The ids with a marker for each of the image's tokens, and the marker nowhere else."""
    ids = ids.masked_fill(ids == marker, 0)
    return torch.cat([ids[:, :BEFORE], ids.new_full((1, image.tokens), marker), ids[:, BEFORE:]], 1)


def positions(length: int) -> Tensor:
    """[3, length]: each token's time, row and column under M-RoPE. Text resumes after the image's longer side."""
    rows, columns = GRID
    cells = torch.arange(rows * columns)
    image = torch.stack([cells * 0, cells // columns, cells % columns]) + BEFORE
    after = torch.arange(length - BEFORE - len(cells)) + BEFORE + max(GRID)
    return torch.cat([torch.arange(BEFORE).expand(3, -1), image, after.expand(3, -1)], 1)


def _noise(*shape: int) -> Tensor:
    """Exact in bf16, so that a run in either dtype sees the same image."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32)).bfloat16()
