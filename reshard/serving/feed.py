"""Feed an open model to vLLM's weight loaders, and fetch ahead what they are about to ask for.

A rank wants the same parts of each layer as of the last one like it. So its first read in a layer, which shows that the
layer is its own, starts all the others. A wrong forecast costs only time: what was not foreseen is read when asked for.
"""

import functools
import gc
import re
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from reshard.api.open import OpenModel
from reshard.dtypes import DTYPES
from reshard.planner.windows import Window
from reshard.serving.lazy import LazyStorage, LazyTensor

_LAYER = re.compile(r".*?\.\d+\.")
_Read = tuple[str, Window]


class _ExpectedReads:
    """Reads that are under way, in the order in which they are expected."""

    def __init__(self, source: OpenModel, reads: list[_Read]) -> None:
        self._order = deque(dict.fromkeys(reads))
        self._expected = set(reads)
        self._tensors = source.windows(list(self._order))

    def take(self, read: _Read) -> Any:
        """None if it is not among them. Any that were expected sooner are given up."""
        tensor = None
        while read in self._expected:
            self._expected.remove(self._order.popleft())
            tensor = next(self._tensors)
        return tensor

    def close(self) -> None:
        self._tensors.close()


class Feed:
    def __init__(self, source: OpenModel, aliases: Mapping[str, str]) -> None:
        """`aliases` are further keys, each with the key of the tensor that it stands for."""
        self._source = source
        self._aliases = aliases
        self._layers = defaultdict[str, list[str]](list)  # the keys, by their prefix. Those of no layer have none
        for key in source.arrays:
            self._layers[_layer_of(key)].append(key)
        self._reads: dict[str, list[_Read]] = {}  # of each layer so far, with the prefix left out
        self._latest_of_kind: dict[object, str] = {}
        self._ahead = _ExpectedReads(source, [])
        self._last: tuple[_Read, Any] | None = None
        self._alive = weakref.WeakSet[LazyStorage]()

    def tensors(self) -> Iterator[tuple[str, LazyTensor]]:
        """Every key and its tensor, layer by layer."""
        for keys in self._layers.values():
            for key in keys:
                yield key, self._lazy(key)
        for alias, key in self._aliases.items():
            yield alias, self._lazy(key)

    def settle(self) -> None:
        """Read the tensors that vLLM has kept for later, by when the source will be closed."""
        self._ahead.close()
        self._ahead = _ExpectedReads(self._source, [])
        if self._alive:
            gc.collect()
        for storage in list(self._alive):
            storage.pin()
        self._last = None

    def _lazy(self, key: str) -> LazyTensor:
        array = self._source.arrays[key]
        storage = LazyStorage(array.shape, functools.partial(self._read, key))
        self._alive.add(storage)
        dtype = getattr(torch, DTYPES[array.dtype].torch)
        tensor: LazyTensor = LazyTensor(storage, torch.empty(array.shape, dtype=dtype, device="meta"))
        return tensor

    def _read(self, key: str, window: Window) -> Any:
        read = (key, window)
        last = self._last
        if last and last[0] == read:  # a loader may look at values before it copies them
            return last[1]
        if layer := _layer_of(key):
            if layer not in self._reads:
                self._enter(layer)
            self._reads[layer].append((key.removeprefix(layer), window))
        tensor = self._ahead.take(read)
        if tensor is None:
            (tensor,) = self._source.windows([read])
        self._last = (read, tensor)
        return tensor

    def _enter(self, layer: str) -> None:
        arrays = self._source.arrays
        kind = frozenset((key.removeprefix(layer), arrays[key].shape) for key in self._layers[layer])
        earlier = self._reads[self._latest_of_kind[kind]] if kind in self._latest_of_kind else []
        self._ahead.close()
        self._ahead = _ExpectedReads(self._source, [(layer + rest, window) for rest, window in earlier])
        self._latest_of_kind[kind] = layer
        self._reads[layer] = []


def _layer_of(key: str) -> str:
    match = _LAYER.match(key)
    return match[0] if match else ""
