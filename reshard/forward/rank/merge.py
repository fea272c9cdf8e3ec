"""The arithmetic of a merge."""

import torch

from reshard.errors import InputError
from reshard.forward.adapters.changes import Change, Stored
from reshard.forward.rank.tensors import Tensor, read_whole, torch_dtype
from reshard.forward.records import Run
from reshard.storage import Reader

# Two correct merges sum in different orders, and so round a few values to different neighbours. The run that measures
# noise moves every value by this much before it rounds: far more than the sums differ, far less than a bf16 step.
NUDGE = 2.0**-15


def merged(store: Reader, change: Change, base: Tensor, run: Run, rows: Tensor = None, first_column: int = 0) -> Tensor:
    """`base` holds these rows of the weight from this column on, in fp32. The result is rounded as the target is."""
    rows = slice(None) if rows is None else rows
    columns = slice(first_column, first_column + base.shape[-1]) if base.ndim > 1 else slice(None)
    if change.whole:
        base = _read(store, change.whole)[rows][..., columns]
    dtype = torch_dtype(run.merged)
    if not torch.equal(base, base.to(dtype).float()):  # finer than most weights: the target may keep it so, or cast it
        dtype = torch.float32
    if change.a and change.b:
        a = _read(store, change.a)
        b = _read(store, change.b)
        left, right = (a.T, b.T) if change.transposed else (b, a)
        base = base + change.scale * (left[rows] @ right[:, columns])
    if run.rounding:
        signs = torch.randint(2, base.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        base = base * (1 + signs * (NUDGE if dtype != torch.float32 else 2.0**-23))
    return base.to(dtype)


def _read(store: Reader, stored: Stored) -> Tensor:
    out = torch.full(stored.full, torch.nan)
    axes = len(stored.lead)
    for offsets, blob in stored.chunks:
        within = tuple(index - start for index, start in zip(stored.lead, offsets, strict=False))
        box = tuple(slice(start, start + size) for start, size in zip(offsets[axes:], blob.shape[axes:], strict=True))
        out[box] = read_whole(store, blob)[within]
    if not out.isfinite().all():
        raise InputError(f"The adapter in {store.url} has a gap, NaN or infinity in a tensor. Copy it again.")
    out = out if stored.columns is None else out[:, torch.from_numpy(stored.columns)]
    return out if stored.rows is None else out[torch.from_numpy(stored.rows)]
