"""The packages that a rank needs, and the refusal where a machine lacks them."""

import importlib.util
import socket

from reshard.errors import InputError

FRAMEWORKS = {"torch": "torch", "transformers": "transformers", "megatron": "megatron-core"}  # by module, its package


def missing_frameworks() -> list[str]:
    return [package for module, package in FRAMEWORKS.items() if importlib.util.find_spec(module) is None]


def require_frameworks() -> None:
    if missing := missing_frameworks():
        raise lacking(missing, socket.gethostname())


def lacking(packages: list[str], machine: str) -> InputError:
    return InputError(f"Running a model needs {', '.join(packages)}. Run `pip install 'reshard[verify]'` on {machine}.")
