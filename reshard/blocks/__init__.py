"""The kinds of block that a layer is made of, one a folder.

A folder's `__init__.py` names its class as BLOCK. Beside it is one file for each format that can hold the block.
"""

import functools
import importlib
import importlib.util
import pkgutil
from types import ModuleType
from typing import Any

from reshard.blocks.base import Block


@functools.cache
def kinds() -> dict[str, type[Block]]:
    """Every kind of block, by the name of its folder."""
    folders = (module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)
    return {name: importlib.import_module(f"{__name__}.{name}").BLOCK for name in folders}


def block_default(field: str) -> Any:
    """The default of a block's own field, which is named "folder.field"."""
    folder, _, name = field.partition(".")
    return getattr(kinds()[folder], name)


def in_format(kind: type[Block], format: str) -> ModuleType | None:
    """The file that says how a format holds the kind, if it can."""
    return _module(f"{kind.__module__}.{format}")


@functools.cache
def _module(name: str) -> ModuleType | None:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None
