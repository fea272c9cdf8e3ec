"""The optional packages that a rank may find installed."""

import functools
import importlib.util
import sys

TRANSFORMER_ENGINE = "transformer_engine"


def has_megatron() -> bool:
    return importlib.util.find_spec("megatron") is not None


def has_transformer_engine() -> bool:
    return importlib.util.find_spec(TRANSFORMER_ENGINE) is not None


@functools.cache
def engine_fault() -> str | None:
    """Why the Transformer Engine that is installed cannot be imported. It is then hidden from Megatron."""
    if has_transformer_engine():
        try:
            importlib.import_module(f"{TRANSFORMER_ENGINE}.pytorch")
        except Exception as error:  # it raises RuntimeError or OSError where its libraries are missing
            hide(TRANSFORMER_ENGINE)
            return f"{type(error).__name__}: {str(error).strip()[:200].rstrip('.')}"
    return None


def hide(package: str) -> None:
    """Importing it, or any part of it, then raises the ImportError that the frameworks expect."""
    loaded = [name for name in sys.modules if name.startswith(f"{package}.")]
    sys.modules.update(dict.fromkeys([package, *loaded]))  # type: ignore[arg-type]
