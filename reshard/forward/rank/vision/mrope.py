"""M-RoPE for a Megatron side: a token has a time, a row and a column, and each frequency follows one of them."""

from collections.abc import Sequence

import torch

from reshard.forward import configs
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.image import BEFORE, GRID
from reshard.forward.request import Side


def sections(side: Side) -> Sequence[int]:
    """How many frequencies follow each axis: as the side saved them, or as its config says. Empty without M-RoPE."""
    usual = configs.model_type(side.config).mrope_sections
    if not usual:
        return ()
    of_config = hf.read_config(side).text_config.rope_parameters.get("mrope_section")
    return side.megatron_args.get("mrope_section") or of_config or usual


def angles(table: Tensor, sections: Sequence[int], interleaved: bool) -> Tensor:
    """The angles of a prompt with the image in it, from Megatron's table for as many tokens of text."""
    axes = _axes(table.shape[-1] // 2, sections, interleaved)
    rows = _positions(len(table))[axes + axes].T.to(table.device)  # the table has each frequency twice
    return table[:, 0, 0].gather(0, rows)[:, None, None]


def _axes(frequencies: int, sections: Sequence[int], interleaved: bool) -> list[int]:
    """The axis that each frequency follows: 0 for time, 1 for the row and 2 for the column."""
    axes = []
    if interleaved:  # in turn, while each one's share lasts
        for frequency in range(frequencies):
            turn, axis = divmod(frequency, 3)
            axes.append(axis if turn < sections[axis] else 0)
    else:
        for axis, size in enumerate(sections):
            axes += [axis] * size
    return axes


def _positions(length: int) -> Tensor:
    """[3, length]: each token's time, row and column. Text resumes after the image's longer side."""
    rows, columns = GRID
    cells = torch.arange(rows * columns)
    image = torch.stack([torch.zeros_like(cells), cells // columns, cells % columns]) + BEFORE
    after = torch.arange(length - BEFORE - len(cells)) + BEFORE + max(GRID)
    return torch.cat([torch.arange(BEFORE).expand(3, -1), image, after.expand(3, -1)], 1)
