"""Convert and reshard model checkpoints. docs/python-api.md describes what is exported here; the rest is private."""

import importlib
from typing import TYPE_CHECKING, Any

from reshard.errors import InputError, MismatchError, ReshardError, StorageError
from reshard.version import __version__

if TYPE_CHECKING:
    from reshard.api.args import args
    from reshard.api.average import average
    from reshard.api.clean import clean
    from reshard.api.convert import convert
    from reshard.api.diff import diff
    from reshard.api.evaluate import eval
    from reshard.api.inspect import inspect
    from reshard.api.open import open
    from reshard.api.plan import plan
    from reshard.api.verify import verify

__all__ = [
    "InputError",
    "MismatchError",
    "ReshardError",
    "StorageError",
    "__version__",
    "args",
    "average",
    "clean",
    "convert",
    "diff",
    "eval",
    "inspect",
    "open",
    "plan",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import a function when it is first used, so that a mover and --help load only what they need."""
        if name not in __all__:
            raise AttributeError(f"module 'reshard' has no attribute {name!r}")
        module = "evaluate" if name == "eval" else name
        return getattr(importlib.import_module(f"reshard.api.{module}"), name)
