"""Put stand-ins in place of an engine's kernels, and of packages that a text-only forward on a CPU never calls."""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable
from unittest import mock

import torch
from transformers.utils import import_utils


class _EmptyModule(types.ModuleType):
    __version__ = "0.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        value = mock.MagicMock(name=f"{self.__name__}.{name}")
        setattr(self, name, value)
        return value


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: set[str]) -> None:
        self.names = names

    def find_spec(self, name, path=None, target=None):
        if name in self.names or name.partition(".")[0] in self.names:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _EmptyModule(spec.name)

    def exec_module(self, module):
        pass


def stub_modules(*names: str) -> None:
    # transformers caches these answers, and so goes on without the packages.
    import_utils.is_torchvision_available()
    import_utils.is_torchaudio_available()
    sys.meta_path.insert(0, _Finder(set(names)))


def replaces(owner: object, name: str | None = None) -> Callable:
    """Put the decorated function in place of the owner's attribute of that name, which must exist."""

    def decorate(function):
        attribute = name or function.__name__
        assert hasattr(owner, attribute), f"{owner} has no {attribute}"
        setattr(owner, attribute, function)
        return function

    return decorate


def allow_fp32(quantisation: type) -> None:
    """Let a quantised model run in fp32, so that its logits can be compared closely."""
    quantisation.get_supported_act_dtypes = classmethod(lambda cls: [torch.float32, torch.bfloat16, torch.float16])
    for subclass in quantisation.__subclasses__():
        allow_fp32(subclass)
