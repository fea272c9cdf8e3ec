"""Queries, keys and values in one FP8 array, as the ranks that trained them held it.

The array is some number of chunks, each with its share of the queries, of the keys and of the values. Each chunk was
cut into blocks by itself. It is read as three matrices, and is written again while those are stored as they came.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.containers.blob import Blob
from reshard.containers.sharded import Array, Arrays, Sharded, ShardRun
from reshard.encodings.base import Encoding
from reshard.encodings.by_head import FUSED, LAYOUT, ByHeadFp8
from reshard.encodings.fp8 import BlockFp8
from reshard.errors import InputError
from reshard.families.family import NoFamilyError
from reshard.formats.hf.entry import Entry
from reshard.model import weights
from reshard.pieces import Box, Piece

NAMES = (".attn.q", ".attn.k", ".attn.v")  # the ends of the logical tensors' names
_WHOLE = "qkv_proj."
_PARTS = ("q_proj.", "k_proj.", "v_proj.")
_SCALES = "_scale_inv"


class _QkvRows(NamedTuple):
    """The rows of queries, keys and values in one chunk."""

    q: int
    k: int
    v: int

    def scale_rows(self, block: int) -> "_QkvRows":
        """A block that has rows of both keys and values counts as the keys'."""
        of_keys = math.ceil(self.k / block)
        return _QkvRows(self.q // block, of_keys, math.ceil((self.k + self.v) / block) - of_keys)


def apart(model: Description, arrays: Arrays) -> Arrays:
    """The arrays, with each such one as three."""
    if model.family_name not in ByHeadFp8.families:
        return arrays
    result = dict(arrays)
    for key in arrays:
        if not key.endswith(f".self_attn.{_WHOLE}weight"):
            continue
        codes = result.pop(key)
        scales = result.pop(key + _SCALES, None)
        if scales is None or not ByHeadFp8.declared_by(model.config) or model.config.get(LAYOUT) != FUSED:
            raise NoFamilyError(
                f"{key} is not in the release's block FP8, and loaders disagree on the order of its rows. "
                "Save the model with q_proj, k_proj and v_proj apart."
            )
        form = ByHeadFp8.from_config(model.config)
        chunk = _chunk_of(model, codes, form.chunks)
        scale_rows = chunk.scale_rows(form.block[0])
        if chunk.q % form.block[0] or not scale_rows.v:
            raise NoFamilyError(f"The blocks of {key} straddle its parts in a way that reshard does not know.")
        for name, array, rows in ((key, codes, chunk), (key + _SCALES, scales, scale_rows)):
            if not isinstance(array, Blob) or len(array.shape) != 2 or array.shape[0] != form.chunks * sum(rows):
                raise NoFamilyError(
                    f"{name} has the shape {list(array.shape)}, which is not {form.chunks} chunks of {sum(rows)} rows."
                )
            result.update(zip((name.replace(_WHOLE, part) for part in _PARTS), _dealt(array, rows), strict=True))
    return result


def _chunk_of(model: Description, codes: Array, chunks: int) -> _QkvRows:
    """Layers differ in their KV heads, so the array's height says how many it has."""
    arch = model.arch
    value_dim = arch.get("gqa.value_dim") or arch.head_dim
    queries = arch.heads // chunks * arch.head_dim
    kv_heads = (math.prod(codes.shape[:1]) // chunks - queries) // (arch.head_dim + value_dim)
    return _QkvRows(queries, kv_heads * arch.head_dim, kv_heads * value_dim)


def _dealt(blob: Blob, chunk: _QkvRows) -> Iterator[Sharded]:
    """The three matrices of an array of such chunks."""
    height, width = blob.shape
    chunks = height // sum(chunk)
    first = 0
    for rows in chunk:
        size = rows * width
        runs = [ShardRun(n * size, size, blob, (n * sum(chunk) + first) * width) for n in range(chunks)]
        yield Sharded(blob.dtype, (chunks * rows, width), runs)
        first += rows


def to_write(model: Description, encodings: Mapping[str, Encoding]) -> tuple[int, dict[str, Any]]:
    """How many chunks the target's arrays have, or 0 if the matrices stay apart, and the config that says so."""
    config = dict(model.config)
    if not model.family_name:
        return 0, _with_saved_layout(model)
    if model.family_name not in ByHeadFp8.families or config.get(LAYOUT) != FUSED:
        return 0, config
    chunks = model.arch.kv_heads
    known = weights(model.arch)
    names = [name for name in known if name.endswith(NAMES)]
    if all(_is_in_chunks(encodings.get(name), known[name].shape, chunks) for name in names):
        return chunks, config
    if any(isinstance(encodings.get(name), ByHeadFp8) for name in names):
        raise InputError("Only some layers' attention would keep the release's FP8. Give --dtype bf16 or --dtype fp8.")
    return 0, config | {LAYOUT: "split"}


def _with_saved_layout(model: Description) -> dict[str, Any]:
    """A cast removes the layout with the quantisation's other settings, but a model with no family keeps its keys."""
    config = dict(model.config)
    saved = model.side_files.config() or {}
    if LAYOUT in saved:
        config[LAYOUT] = saved[LAYOUT]
    return config


def joined(parts: Sequence[Entry], chunks: int) -> tuple[Entry, list[Piece]]:
    """The one array for these three, and its pieces."""
    _, width = parts[0].shape
    pieces = []
    top = 0
    for chunk, part in itertools.product(range(chunks), parts):
        rows = part.shape[0] // chunks
        box = Box(chunk * rows, (chunk + 1) * rows, 0, width)
        pieces.append(Piece(part.first_tensor, box, top * width, width, 1))
        top += rows
    return parts[0]._replace(key=parts[0].key.replace(_PARTS[0], _WHOLE), stored=(top, width)), pieces


def _is_in_chunks(encoding: Encoding | None, shape: Sequence[int], chunks: int) -> bool:
    """Whether no block of the matrix lies in two chunks."""
    if isinstance(encoding, ByHeadFp8):
        return True
    return isinstance(encoding, BlockFp8) and shape[0] % (chunks * encoding.block_rows) == 0
