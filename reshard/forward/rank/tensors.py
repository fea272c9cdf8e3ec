"""Fetch parts of stored arrays into torch tensors, and round them as a coarser checkpoint would."""

import collections
import functools
import itertools
import math
import re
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
from reshard.forward.modules import IN_FP32
from reshard.forward.modules.kinds import KINDS
from reshard.forward.rank.ahead import Extent, extents_of
from reshard.forward.records import Precision
from reshard.storage import FileInfo, Reader

Tensor = Any
SLAB = 8 << 20  # elements fetched at a time
DISK_SLAB = 256 << 10  # from a disk, where a read costs little: these are widened while they are in the CPU's cache
LARGE = 1e4  # trained weights, norms included, stay in the hundreds
ANY_FACTOR = math.sqrt(2)  # a product loses about as much with any factor but a power of two
MANTISSA_BITS = {"fp8": 3, "mxfp4": 1, "nvfp4": 1, "int4": 2}
LAST_BIT = 2.0**-23  # of an fp32 value, as a share of it
# The weights into which an export may fold a muP factor, in either framework: the tables, the last norm, and what
# makes the queries.
_TAKES_A_FACTOR = re.compile(
    r"(embed_tokens|embeddings|lm_head|output_layer|(model|decoder)\.(final_\w*|norm\w*)|q_\w*proj|q_\w*norm|linear_qkv)"
    r"\.(weight|bias)"
)


def torch_dtype(name: str) -> Any:
    return getattr(torch, DTYPES[name].torch)


def list_files(store: Reader) -> dict[str, FileInfo]:
    files = store.files()
    if not files:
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
    takes_whole_kernels = len(shape) > 2 and shape[1:] == out.shape[1:]
    if takes_whole_kernels and out.is_contiguous() and out[0].numel() <= SLAB:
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
        for rows in slabs(out[index], columns, SLAB if store.remote else DISK_SLAB):
            bits = elements.read_elements(store, located, start, start + len(rows) * columns)
            values = _from_bits(bits, blob.dtype).view(-1, columns)
            rows.copy_(values[:, corner[-1] : corner[-1] + rows.shape[1]])
            start += len(rows) * columns


def box_extents(blob: Blob, corner: Sequence[int], shape: Sequence[int]) -> list[Extent]:
    """The bytes from the first row of a box of the blob to its last, which hold all that `read_box` fetches."""
    if 0 in shape:
        return []
    start, stop = box_span(blob.shape, corner, shape)
    return extents_of(blob, start, stop)


def box_span(whole: Sequence[int], corner: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """Where the first row of a box starts in an array of the shape `whole`, and where its last ends, in elements."""
    start = 0
    stop = math.prod(whole[-1:])
    for at, size, stride in zip(corner[:-1], shape[:-1], row_major(tuple(whole))[:-1], strict=True):
        start += at * stride
        stop += (at + size - 1) * stride
    return start, stop


def shard_extents(array: Sharded, first: int, last: int) -> list[Extent]:
    """The bytes that `read_shards` fetches for these elements."""
    extents = []
    for blob, start, stop, to_blob in _stored_spans(array, first, last):
        extents += extents_of(blob, start + to_blob, stop + to_blob)
    return extents


def _stored_spans(array: Sharded, first: int, last: int) -> Iterator[tuple[Blob, int, int, int]]:
    """Each stretch of these elements that one shard holds: its blob, start and stop, and how far on it is there."""
    for run in array.near(first, last):
        for start, length, _, in_blob, _ in array.unrolled(run):
            if max(start, first) < min(start + length, last):
                yield run.blob, max(start, first), min(start + length, last), in_blob - start


def read_shards(store: Reader, array: Sharded, first: int, out: Tensor) -> None:
    """Fill `out` with the array's elements from this one on."""
    flat = torch.full((out.numel(),), torch.nan if out.is_floating_point() else 0, dtype=out.dtype)
    locate = functools.cache(functools.partial(elements.locate, store))
    for blob, start, stop, to_blob in _stored_spans(array, first, first + out.numel()):
        for low in range(start, stop, SLAB):
            high = min(low + SLAB, stop)
            bits = elements.read_elements(store, locate(blob), low + to_blob, high + to_blob)
            flat[low - first : high - first] = _from_bits(bits, array.dtype)
    out.copy_(flat.view(out.shape))


def _from_bits(bits: Any, dtype: str) -> Tensor:
    return torch.from_numpy(bits.view(np.uint8)).view(torch_dtype(dtype))


def read_whole(store: Reader, blob: Blob, dtype: Any = torch.float32) -> Tensor:
    out = torch.empty(blob.shape, dtype=dtype)
    read_box(store, blob, [0] * out.ndim, out)
    return out


def slabs(tensor: Tensor, row_size: int = 0, size: int = SLAB) -> Iterator[Tensor]:
    """Views of the tensor's rows, few enough that a copy of one costs little."""
    row_size = row_size or math.prod(tensor.shape[1:]) or 1
    yield from tensor.split(max(1, size // row_size))


def precision_of(blobs: Iterable[tuple[str, tuple[int, ...]]]) -> Precision:
    """The plain type that most values have, among arrays of these types and shapes."""
    counts: collections.Counter[str] = collections.Counter()
    for dtype, shape in blobs:
        if dtype in PLAIN_FLOATS:
            counts[dtype] += math.prod(shape)
    return Precision(max(counts, key=counts.__getitem__, default="fp32"))


def round_like(tensor: Tensor, name: str, precision: Precision, plus_one: bool = False) -> None:
    """Lose, in place, about what a checkpoint of this precision loses of the named weight."""
    if name.endswith(IN_FP32):
        return
    projection = tensor.ndim == 2 and ("_proj" in name or "linear_" in name)
    kind = precision.routed if ".experts." in name else precision.others
    bits = MANTISSA_BITS[kind] if kind and projection else None
    shift = _shift(name, plus_one)
    for part in slabs(tensor):
        if bits:
            mantissa, exponent = torch.frexp(part.float())
            part.copy_(torch.ldexp((mantissa * 2 ** (bits + 1)).round(), exponent - bits - 1))
        elif precision.products and _TAKES_A_FACTOR.search(name):
            product = (part.float() + shift) * ANY_FACTOR
            part.copy_(product.to(torch_dtype(precision.products)).float() / ANY_FACTOR - shift)
        elif shift:
            part.copy_((part.float() + shift).to(torch_dtype(precision.plain)).float() - shift)
        else:
            part.copy_(part.to(torch_dtype(precision.plain)))


def _shift(name: str, plus_one: bool) -> int:
    """What the other framework adds to a weight before it stores it."""
    for kind in KINDS:
        for ending, shift in kind.shifts.items():
            if name.endswith(ending):
                return shift
    return 1 if plus_one else 0


def oddity(tensor: Tensor) -> str | None:
    """In what way a weight's values are odd, if they are: a `kind` of OddTensor."""
    if not tensor.numel():
        return None
    low = float(tensor.amin())
    high = float(tensor.amax())
    if not math.isfinite(low) or not math.isfinite(high):
        return "not finite"
    if low == high == 0:
        return "zero"
    if max(-low, high) > LARGE:
        return "large"
    return None


def are_equal(one: Tensor, other: Tensor) -> bool:
    """Whether two copies of a weight have the same values, NaN included."""
    return bool(torch.allclose(one, other, rtol=0, atol=0, equal_nan=True))


def seeded() -> Any:
    """A generator that gives the same numbers on every rank and for both sides."""
    return torch.Generator().manual_seed(0)


def random_signs(shape: Sequence[int]) -> Tensor:
    return torch.randint(2, shape, generator=seeded()) * 2 - 1


def first_output(output: Any) -> Tensor:
    """A module's main output, whether or not it returns others with it."""
    return output[0] if isinstance(output, tuple) else output


def to_numpy(tensor: Tensor) -> Any:
    """A copy in fp32, with a row for each token."""
    return tensor.detach().reshape(-1, tensor.shape[-1]).to("cpu", torch.float32, copy=True).numpy()


def from_numpy(values: Any, like: Tensor) -> Tensor:
    return torch.tensor(values).to(like.device, like.dtype)
