"""Read an array's elements in row-major order, however they lie in the file."""

import math

import numpy as np

from reshard.containers import torchzip
from reshard.containers.blob import Blob, opaque_error
from reshard.containers.items import locate_item
from reshard.dtypes import BITS, SIZE, Values
from reshard.storage import Reader

SLAB = 4 << 20


def locate(store: Reader, blob: Blob) -> Blob:
    """The blob, with an item's header read."""
    if not blob.item:
        return blob
    head = store.read(blob.path, blob.offset, min(blob.length, torchzip.ITEM_HEAD), blob.version)
    return locate_item(blob, head, store.name(blob.path))


def read_elements(store: Reader, blob: Blob, start: int = 0, stop: int | None = None) -> Values:
    """Elements start to stop, as raw bits in a flat array."""
    if blob.dtype not in BITS:
        raise opaque_error(f"A tensor in {store.name(blob.path)}", blob.dtype)
    blob = locate(store, blob)
    stop = math.prod(blob.shape) if stop is None else stop
    if blob.strides is None:
        return _span(store, blob, start, stop - start)
    # Whole indices of the outermost axis that is longer than 1, so that the wanted part is itself a strided view.
    long_axes = [axis for axis, size in enumerate(blob.shape) if size > 1]
    shape = [blob.shape[axis] for axis in long_axes]
    strides = [blob.strides[axis] for axis in long_axes]
    inner = math.prod(shape[1:])
    first = start // inner
    shape[0] = -(-stop // inner) - first
    out = np.empty(shape, BITS[blob.dtype])
    _gather(store, blob, first * strides[0], strides, out)
    return out.reshape(-1)[start - first * inner : stop - first * inner]


def _gather(store: Reader, blob: Blob, offset: int, strides: list[int], out: Values) -> None:
    """Fill `out`, halving it until the bytes that it spans are few enough to hold."""
    reaches = [(count - 1) * stride for count, stride in zip(out.shape, strides, strict=True)]
    if sum(reaches) * out.itemsize < SLAB:
        span = _span(store, blob, offset, sum(reaches) + 1)
        out[...] = np.ndarray(out.shape, out.dtype, span, 0, [stride * out.itemsize for stride in strides])
        return
    long_axes = [axis for axis in range(out.ndim) if out.shape[axis] > 1]
    axis = max(long_axes, key=strides.__getitem__)
    head, rest = np.split(out, [out.shape[axis] // 2], axis)
    _gather(store, blob, offset, strides, head)
    _gather(store, blob, offset + head.shape[axis] * strides[axis], strides, rest)


def _span(store: Reader, blob: Blob, start: int, count: int) -> Values:
    size = SIZE[blob.dtype]
    data = store.read(blob.path, blob.offset + start * size, count * size, blob.version)
    return np.frombuffer(data, BITS[blob.dtype])
