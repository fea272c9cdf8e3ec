"""Tensors that no block knows. torch_dist holds each whole under its key, so they need no layout."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping

from reshard.checkpoint.checkpoint import Description, Limit
from reshard.checkpoint.inventory import Inventory
from reshard.containers import dcp
from reshard.containers.blob import row_major
from reshard.errors import some
from reshard.model import Keyed, Shape
from reshard.pieces import Box, Piece


def carry(
    model: Description, tensors: Mapping[str, dcp.Chunked], objects: Collection[str], inventory: Inventory, format: str
) -> tuple[Description, str]:
    """The model with these tensors, and the warning that lists them."""
    states: dict[str, list[str]] = {}
    for key in sorted(objects):
        states.setdefault(key.partition("._extra_state/")[0], []).append(key)
    keyed = []
    for key, tensor in tensors.items():
        module = key.rpartition(".")[0]
        keyed.append(Keyed(key, tensor.shape, states=tuple(states.get(module, ()))))
        add(inventory, key, tensor)
    unknown = inventory.describe_unknown(list(tensors), model.family_name or "Megatron")
    reason = f"{unknown} No block knows it, so nothing shows how TP cuts it. Only --to {format} carries it."
    model = model._replace(arch=model.arch.replace({"keyed": tuple(keyed)}), formats=Limit([format], reason))
    return model, f"No block knows {some(tensors, 100)}. A torch_dist target has such a tensor as it is."


def add(inventory: Inventory, name: str, tensor: dcp.Chunked) -> None:
    for offsets, blob in tensor.chunks:
        inventory.add(name, blob, pieces(name, tensor.shape, offsets, blob.shape))


def pieces(name: str, whole: Shape, offsets: Shape, shape: Shape) -> list[Piece]:
    """Those of one chunk, where the logical tensor's rows are all the axes but the last."""
    if len(whole) < 2:
        top = offsets[0] if whole else 0
        return [Piece(name, Box(top, top + math.prod(shape), 0, 1), 0, 1, 1)]
    cut = max((axis for axis in range(len(whole) - 1) if shape[axis] < whole[axis]), default=0)
    steps = row_major(whole[:-1])
    rows = math.prod(shape[cut:-1])
    columns = shape[-1]
    corners = itertools.product(*(range(offsets[axis], offsets[axis] + shape[axis]) for axis in range(cut)))
    left = offsets[-1]
    in_chunk = []
    for number, corner in enumerate(corners):
        top = sum(at * step for at, step in zip((*corner, offsets[cut]), steps, strict=False))
        in_chunk.append(Piece(name, Box(top, top + rows, left, left + columns), number * rows * columns, columns, 1))
    return in_chunk


def chunks(whole: Shape, most: int) -> Iterator[tuple[Shape, Shape]]:
    """Offsets and shapes of at most this many elements each."""
    if not whole:
        yield (), ()
        return
    axis = next(axis for axis in range(len(whole)) if math.prod(whole[axis + 1 :]) <= most)
    rest = whole[axis + 1 :]
    step = most // max(math.prod(rest), 1)
    for *corner, top in itertools.product(*map(range, whole[:axis]), range(0, whole[axis], step)):
        offsets = (*corner, top) + (0,) * len(rest)
        shape = (1,) * axis + (min(step, whole[axis] - top), *rest)
        yield offsets, shape
