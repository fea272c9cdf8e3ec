"""The arithmetic of a merge."""

import torch

from reshard.errors import InputError
from reshard.forward.adapters.changes import AdapterArray, WeightChange
from reshard.forward.rank.tensors import LAST_BIT, Tensor, random_signs, read_box, read_whole, torch_dtype
from reshard.forward.records import RunSpec
from reshard.storage import Reader

# Two correct merges sum in different orders, and so round a few values to different neighbours. The run that measures
# noise moves every value by this much before it rounds: far more than the sums differ, far less than a bf16 step.
NUDGE = 2.0**-15


def merged(
    store: Reader, change: WeightChange, base: Tensor, run: RunSpec, rows: Tensor = None, first_column: int = 0
) -> Tensor:
    """A part of a weight with the change applied, rounded as the target is stored.

    `base` holds these rows of the weight from this column on, in fp32.
    """
    rows = slice(None) if rows is None else rows
    columns = slice(first_column, first_column + base.shape[-1]) if base.ndim > 1 else slice(None)
    if change.whole:
        base = _read_rows(store, change.whole, rows)[..., columns]
    dtype = torch_dtype(run.merged)
    if not torch.equal(base, base.to(dtype).float()):  # finer than most weights: the target may keep it so, or cast it
        dtype = torch.float32
    if change.a and change.b:
        a = _read(store, change.a)
        b = _read(store, change.b)
        product = a.T[rows] @ b.T[:, columns] if change.transposed else b[rows] @ a[:, columns]
        base = base + change.scale * product
    if run.rounding:
        nudge = LAST_BIT if dtype == torch.float32 else NUDGE
        base = base * (1 + random_signs(base.shape) * nudge)
    return base.to(dtype)


def _read_rows(store: Reader, stored: AdapterArray, rows: Tensor) -> Tensor:
    """Some rows of an array. A slab of a table that is stored in one piece is read by itself."""
    is_one_piece = len(stored.chunks) == 1 and not stored.lead and stored.rows is None and stored.columns is None
    if not is_one_piece or not isinstance(rows, slice) or rows.stop is None:
        return _read(store, stored)[rows]
    ((_, blob),) = stored.chunks
    out = torch.empty(rows.stop - rows.start, *blob.shape[1:])
    read_box(store, blob, [rows.start, 0][: out.ndim], out)
    _require_finite(store, out)
    return out


def _require_finite(store: Reader, values: Tensor) -> None:
    if not values.isfinite().all():
        raise InputError(f"The adapter in {store.url} has a gap, NaN or infinity in a tensor. Copy it again.")


def _read(store: Reader, stored: AdapterArray) -> Tensor:
    out = torch.full(stored.full, torch.nan)
    axes = len(stored.lead)
    for offsets, blob in stored.chunks:
        within = tuple(index - start for index, start in zip(stored.lead, offsets, strict=False))
        box = tuple(slice(start, start + size) for start, size in zip(offsets[axes:], blob.shape[axes:], strict=True))
        out[box] = read_whole(store, blob)[within]
    _require_finite(store, out)
    if stored.columns is not None:
        out = out[:, torch.from_numpy(stored.columns)]
    if stored.rows is not None:
        out = out[torch.from_numpy(stored.rows)]
    return out
