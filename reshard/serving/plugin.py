"""The entry point. vLLM calls it in each of its processes, whether or not the user asks for reshard.

So it imports nothing, of vLLM's or of ours. Each of vLLM's two registries is filled once vLLM has imported it.
"""

import contextlib
import importlib.abc
import importlib.util
import logging
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from reshard.serving import NAME


def register() -> None:
    _once_imported("vllm.model_executor.model_loader", _add_load_format)
    _once_imported("vllm.distributed.weight_transfer.factory", _add_backend)


def _add_load_format(loaders: Any) -> None:
    try:
        from reshard.serving.loader import ReshardLoader
    except ImportError as error:  # which must not stop a user who has no use for reshard
        logging.getLogger("vllm.reshard").warning("This vLLM cannot take --load-format %s: %s", NAME, error)
        return
    loaders.register_model_loader(NAME)(ReshardLoader)


def _add_backend(factory: Any) -> None:
    with contextlib.suppress(ValueError):  # it is there already: vLLM may call a plug-in twice
        factory.WeightTransferEngineFactory.register_engine(NAME, "reshard.serving.transfer", "ReshardTransfer")


def _once_imported(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, then))


class _ImportWatch(importlib.abc.MetaPathFinder):
    """Calls a function when one module has been imported."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._then = then
        self._is_finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True  # so that the usual finders are asked
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        loader: Any = spec and spec.loader
        if loader is None:
            return None
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # an archive's modules share one loader
                self._then(module)

        loader.exec_module = exec_module
        return spec
