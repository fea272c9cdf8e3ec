"""Hand a tensor's bits to numpy or to torch, with no copy."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from reshard.dtypes import DTYPES, Values, numeric
from reshard.errors import InputError


class TensorLibrary(ABC):
    @abstractmethod
    def tensor(self, bits: Values, dtype: str) -> Any:
        """The library's tensor over these bits, which have no gaps."""

    @abstractmethod
    def selected(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        """What the index selects, with no gaps."""


class _Numpy(TensorLibrary):
    def tensor(self, bits: Values, dtype: str) -> Any:
        return bits.view(numeric(dtype))

    def selected(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        return np.asarray(tensor[index], order="C")


class _Torch(TensorLibrary):
    def __init__(self) -> None:
        try:
            import torch
        except ImportError:
            raise InputError('framework="pt" needs torch. Install it, or give framework="np".') from None
        self._torch = torch

    def tensor(self, bits: Values, dtype: str) -> Any:
        torch_dtype = getattr(self._torch, DTYPES[dtype].torch)
        if not bits.size:  # numpy gives it strides of zero, with which torch refuses to view it as another type
            return self._torch.empty(bits.shape, dtype=torch_dtype, device="cpu")
        signed = bits.view(f"<i{bits.itemsize}")  # older releases of torch have no wide unsigned types
        return self._torch.from_numpy(signed).view(torch_dtype)

    def selected(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        return tensor[index].contiguous()


_BY_NAME: dict[str, type[TensorLibrary]] = {
    "pt": _Torch,
    "torch": _Torch,
    "pytorch": _Torch,
    "np": _Numpy,
    "numpy": _Numpy,
}


def library_named(framework: str) -> TensorLibrary:
    """The names are those that safetensors takes."""
    if framework not in _BY_NAME:
        raise InputError(f'framework is {framework!r}. Give "pt" for torch, or "np" for numpy.')
    return _BY_NAME[framework]()
