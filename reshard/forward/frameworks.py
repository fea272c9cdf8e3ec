"""The packages that a rank needs, and the refusal where a machine lacks them."""

import importlib.util
import socket

from reshard.errors import InputError


def needed_frameworks(megatron: bool) -> dict[str, str]:
    """By module, its package. Only a Megatron checkpoint needs megatron-core."""
    frameworks = {"torch": "torch", "transformers": "transformers"}
    if megatron:
        frameworks["megatron"] = "megatron-core"
    return frameworks


def missing_frameworks(megatron: bool = False) -> list[str]:
    needed = needed_frameworks(megatron)
    return [package for module, package in needed.items() if importlib.util.find_spec(module) is None]


def require_frameworks(megatron: bool = False) -> None:
    if missing := missing_frameworks(megatron):
        raise lacking(missing, socket.gethostname())


def lacking(packages: list[str], machine: str) -> InputError:
    return InputError(f"Running a model needs {', '.join(packages)}. Run `pip install 'reshard[verify]'` on {machine}.")
