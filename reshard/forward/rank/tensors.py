"""Fetch parts of stored arrays into torch tensors, and round them as a coarser checkpoint would."""

import collections
import itertools
import math
import socket
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from reshard.containers import elements
from reshard.containers.blob import Blob, row_major
from reshard.containers.sharded import Sharded
from reshard.dtypes import DTYPES, PLAIN_FLOATS
from reshard.errors import InputError
from reshard.forward.driver.folding import takes_a_factor
from reshard.forward.modules import IN_FP32, KINDS
from reshard.forward.records import Precision
from reshard.storage import FileInfo, Reader

Tensor = Any
SLAB = 8 << 20  # elements fetched at a time
LARGE = 1e4  # trained weights, norms included, stay in the hundreds
ANY_FACTOR = math.sqrt(2)  # a product loses about as much with any factor but a power of two
MANTISSA_BITS = {"fp8": 3, "mxfp4": 1, "nvfp4": 1, "int4": 2}


def torch_dtype(name: str) -> Any:
    return getattr(torch, DTYPES[name].torch)


def list_files(store: Reader) -> dict[str, FileInfo]:
    if not (files := store.files()):
        raise InputError(
            f"{socket.gethostname()} sees no files in {store.url}. Put the checkpoint in a bucket, or on a disk that "
            "every node shares."
        )
    return files


def read_box(store: Reader, blob: Blob, corner: Sequence[int], out: Tensor) -> None:
    """Fill `out` with the box of its shape that starts at this corner of the blob. Only its rows are fetched."""
    if not out.numel():
        return
    shape = blob.shape
    if len(shape) > 2 and shape[1:] == out.shape[1:] and out.is_contiguous() and out[0].numel() <= SLAB:
        # A convolution, in one read and not one for each channel.
        shape = (shape[0], math.prod(shape[1:]))
        corner = (corner[0], 0)
        out = out.flatten(1)
    while len(shape) < 2:
        shape = (1, *shape)
        corner = (0, *corner)
        out = out[None]
    located = elements.locate(store, blob)
    strides = row_major(shape)
    columns = shape[-1]
    for index in itertools.product(*map(range, out.shape[:-2])):
        start = sum((at + i) * step for at, i, step in zip(corner[:-1], (*index, 0), strides[:-1], strict=True))
        for rows in slabs(out[index], columns):
            bits = elements.read_elements(store, located, start, start + len(rows) * columns)
            values = torch.from_numpy(bits.view(np.uint8)).view(torch_dtype(blob.dtype)).view(-1, columns)
            rows.copy_(values[:, corner[-1] : corner[-1] + rows.shape[1]])
            start += len(rows) * columns


def read_shards(store: Reader, array: Sharded, first: int, out: Tensor) -> None:
    """Fill `out` with the array's elements from this one on."""
    flat = torch.full((out.numel(),), torch.nan if out.is_floating_point() else 0, dtype=out.dtype)
    last = first + out.numel()
    for run in array.near(first, last):
        located = elements.locate(store, run.blob)
        for start, length, _, at, _ in array.unrolled(run):
            high = min(start + length, last)
            for low in range(max(start, first), high, SLAB):
                bits = elements.read_elements(store, located, at + low - start, at + min(low + SLAB, high) - start)
                flat[low - first :][: len(bits)] = torch.from_numpy(bits.view(np.uint8)).view(torch_dtype(array.dtype))
    out.copy_(flat.view(out.shape))


def read_whole(store: Reader, blob: Blob, dtype: Any = torch.float32) -> Tensor:
    out = torch.empty(blob.shape, dtype=dtype)
    read_box(store, blob, [0] * out.ndim, out)
    return out


def slabs(tensor: Tensor, row_size: int = 0) -> Iterator[Tensor]:
    """Views of the tensor's rows, few enough that a copy of one costs little."""
    yield from tensor.split(max(1, SLAB // max(row_size or math.prod(tensor.shape[1:]), 1)))


def precision_of(blobs: Iterable[tuple[str, tuple[int, ...]]]) -> Precision:
    counts: collections.Counter[str] = collections.Counter()
    for dtype, shape in blobs:
        if dtype in PLAIN_FLOATS:
            counts[dtype] += math.prod(shape)
    return Precision(counts.most_common(1)[0][0] if counts else "fp32")


def round_like(tensor: Tensor, name: str, precision: Precision, plus_one: bool = False) -> None:
    """Lose, in place, about what a checkpoint of this precision loses of the named weight."""
    if name.endswith(IN_FP32):
        return
    projection = tensor.ndim == 2 and ("_proj" in name or "linear_" in name)
    kind = precision.routed if ".experts." in name else precision.others
    bits = MANTISSA_BITS[kind] if kind and projection else None
    shift = next((shift for kind in KINDS for end, shift in kind.shifts.items() if name.endswith(end)), int(plus_one))
    for part in slabs(tensor):
        if bits:
            mantissa, exponent = torch.frexp(part.float())
            part.copy_(torch.ldexp((mantissa * 2 ** (bits + 1)).round(), exponent - bits - 1))
        elif precision.products and takes_a_factor(name):
            product = (part.float() + shift) * ANY_FACTOR
            part.copy_(product.to(torch_dtype(precision.products)).float() / ANY_FACTOR - shift)
        elif shift:
            part.copy_((part.float() + shift).to(torch_dtype(precision.plain)).float() - shift)
        else:
            part.copy_(part.to(torch_dtype(precision.plain)))


def oddity(tensor: Tensor) -> str | None:
    if not tensor.numel():
        return None
    low, high = (float(value) for value in (tensor.amin(), tensor.amax()))
    if not math.isfinite(low) or not math.isfinite(high):
        return "not finite"
    return "zero" if low == high == 0 else "large" if max(-low, high) > LARGE else None


def to_numpy(tensor: Tensor) -> Any:
    """A copy in fp32, with a row for each token."""
    return tensor.detach().reshape(-1, tensor.shape[-1]).to("cpu", torch.float32, copy=True).numpy()


def from_numpy(values: Any, like: Tensor) -> Tensor:
    return torch.tensor(values).to(like.device, like.dtype)
