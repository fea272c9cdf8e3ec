"""The seeded random image, and its place among the tokens."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from reshard.forward.rank.tensors import Tensor

BEFORE = 1  # the tokens of the prompt that precede the image
# In merged patches. Not square, so that height and width cannot be confused, and wider than Qwen2.5-VL's window.
GRID = (5, 6)


class Image(NamedTuple):
    """An image with no two patches alike, so that their order shows."""

    pixels: Tensor  # as the model's processor would give them
    grid: Tensor | None  # its frames, rows and columns of patches, for a tower that takes any size
    patches: int
    tokens: int  # the language model's share

    @property
    def layout(self) -> dict[str, Tensor]:
        """What transformers' models take beside the pixels."""
        return {} if self.grid is None else {"image_grid_thw": self.grid}

    def to(self, device: Any, dtype: Any) -> "Image":
        grid = None if self.grid is None else self.grid.to(device)
        return self._replace(pixels=self.pixels.to(device, dtype), grid=grid)


def grid_of_patches(merged: Sequence[int], patch: Sequence[int]) -> Image:
    """An image that comes as patches of this shape. `merged` are the rows and columns of them that make a token."""
    rows = GRID[0] * merged[0]
    columns = GRID[1] * merged[1]
    return Image(_noise(rows * columns, *patch), torch.tensor([[1, rows, columns]]), rows * columns, math.prod(GRID))


def one_tile(channels: int, size: Sequence[int], patch: Sequence[int], ratio: float) -> Image:
    """An image of a tower's fixed size. The projector shrinks each of its sides by `ratio`."""
    patches = (size[0] // patch[0]) * (size[1] // patch[1])
    return Image(_noise(1, channels, *size), None, patches, round(patches * ratio**2))


def image_rows(text_tokens: int, image: Image) -> Tensor:
    """For each token of a prompt with the image in it, whether it is one of the image's."""
    rows = torch.arange(text_tokens + image.tokens)
    return (rows >= BEFORE) & (rows < BEFORE + image.tokens)


def _noise(*shape: int) -> Tensor:
    """Exact in bf16, so that a run in either dtype sees the same image."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32)).bfloat16()
