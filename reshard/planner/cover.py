"""Prove, before a byte moves, that units write every element once and leave no tensor out."""

from collections import defaultdict

from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.formats.target import Array, OutFile
from reshard.model import matrix
from reshard.pieces import PADDING, Box, fills, tiles
from reshard.planner.recipes import Recipes
from reshard.planner.units import Unit

_OUR_FAULT = "This is a fault in reshard or in the family's definition, and nothing was written. Please report it."


def check_cover(files: list[OutFile], units: list[Unit], recipes: Recipes) -> None:
    seen: set[int] = set()
    for file in files:
        for section in file.sections:
            if id(section.blocks) not in seen:
                seen.add(id(section.blocks))
                for block in section.blocks:
                    if isinstance(block, Array) and not fills(block.pieces, block.size // SIZE[block.dtype]):
                        raise InputError(f"An array of {file.path} would not be written exactly once. {_OUR_FAULT}")
    boxes: defaultdict[str, list[Box]] = defaultdict(list)
    for unit in units:
        for output in unit.outputs:
            for fill in output.fills:
                for piece in fill.pieces if fill.counted else ():
                    boxes[piece.tensor].append(piece.box)
    boxes.pop(PADDING, None)
    for name, recipe in recipes.items():
        if not tiles(boxes[name], Box.whole(*matrix(recipe.shape))):
            raise InputError(f"The target would not hold each element of {name} exactly once. {_OUR_FAULT}")
