"""Lay out a Hugging Face checkpoint."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.gaps import lost_settings
from reshard.checkpoint.side_files import CONFIG
from reshard.checkpoint.target import Contents, Extent, FileSection, OutArray, OutFile, Target, WriteOptions
from reshard.checkpoint.tensors import ACTIVATION
from reshard.containers import safetensors
from reshard.containers.documents import json_bytes
from reshard.containers.shard_index import INDEX, NAMED_ENTRY, SINGLE
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.formats.hf import chunked_qkv, quantisation, spelling
from reshard.formats.hf.engine_config import for_engines
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.keys import entries
from reshard.layout import Layout
from reshard.pieces import Piece, Shape


class _ShardArray(NamedTuple):
    """One key of a safetensors file, and what fills it."""

    entry: Entry
    dtype: str
    arrays: list[OutArray]  # one for each expert, so that the file is cut between them

    @property
    def size(self) -> int:
        return math.prod(self.entry.stored_shape) * SIZE[self.dtype]


def write(contents: Contents, writing: WriteOptions) -> Target:
    if writing.layout != Layout():
        raise InputError("A Hugging Face checkpoint has no parallel layout. Leave out --tp, --pp, --ep and the like.")
    _require_rope_described(contents.model)
    described = for_engines(contents.model, writing.loader)
    family = spelling.as_loaded(contents.model, contents.encodings, writing.loader)
    config = {key: value for key, value in described.config.items() if key != NAMED_ENTRY}  # it is of the old files
    model = contents.model._replace(family=family, config=config)
    chunks, config = chunked_qkv.to_write(model, contents.encodings)
    model = model._replace(config=config)
    spelling.require_loaded(model, contents.encodings, writing.loader)
    contents = dataclasses.replace(contents, model=model)
    shards = _shards(contents, writing.max_shard_size, chunks)
    small_files = model.side_files.with_config(model.config)
    entry_files = {CONFIG: bytes(small_files.pop(CONFIG))}
    if len(shards) == 1:
        names = [SINGLE]
    else:
        names = [f"model-{i:05d}-of-{len(shards):05d}.safetensors" for i in range(1, len(shards) + 1)]
        entry_files = {INDEX: json_bytes(_index(names, shards))} | entry_files
    files = [_file(name, shard) for name, shard in zip(names, shards, strict=True)]
    gaps = [*model.origin.gaps, *lost_settings("transformers", model.origin.unmapped)]
    misloads = described.misloads + spelling.misloads(model, contents.encodings)
    return Target(files, small_files, entry_files, warnings=described.warnings, gaps=gaps, misloads=misloads)


def _shards(contents: Contents, max_size: int, chunks: int) -> list[list[_ShardArray]]:
    """Fill one file after another. The arrays of a weight stay together."""
    shards: list[list[_ShardArray]] = [[]]
    size = 0
    by_weight = _in_chunks(contents, chunks) if chunks else _weights(contents)
    for items in by_weight:
        added = sum(item.size for item in items)
        if size and size + added > max_size:
            shards.append([])
            size = 0
        shards[-1] += items
        size += added
    return shards


def _weights(contents: Contents) -> Iterator[list[_ShardArray]]:
    """The arrays of each weight, and then each scale of activations."""
    for weight in entries(contents.model.family, contents.model.arch):
        encoding = contents.encodings.get(weight.members[0][0])
        yield [_shard_array(contents, entry) for entry in quantisation.components(weight, encoding)]
    for name, tensor in contents.tensors.items():
        if name.endswith(ACTIVATION):
            entry = Entry(name.removesuffix(ACTIVATION), [(name,)], tensor.shape)
            yield [_ShardArray(entry, tensor.dtype, [contents.array(entry.key, tensor.shape, entry.pieces(0))])]


def _in_chunks(contents: Contents, chunks: int) -> Iterator[list[_ShardArray]]:
    """The same, with the queries, keys and values of each layer joined in this many chunks."""
    waiting = []
    for items in _weights(contents):
        if not items[0].entry.first_tensor.endswith(chunked_qkv.NAMES):
            yield items
            continue
        waiting.append(items)
        if len(waiting) == len(chunked_qkv.NAMES):
            yield [_joined(contents, parts, chunks) for parts in zip(*waiting, strict=True)]
            waiting = []


def _joined(contents: Contents, parts: tuple[_ShardArray, ...], chunks: int) -> _ShardArray:
    entry, pieces = chunked_qkv.joined([part.entry for part in parts], chunks)
    array = contents.array(entry.key, entry.stored_shape, pieces)
    return _ShardArray(entry, array.dtype, [array])


def _shard_array(contents: Contents, entry: Entry) -> _ShardArray:
    shape = (entry.member_size,)
    names = entry.members[0]
    if padding := entry.padding:
        arrays = [contents.array(entry.key, entry.stored_shape, entry.pieces(0) + padding)]
    elif entry.fused or names[0].endswith("."):
        arrays = [contents.array(entry.key, shape, entry.pieces(i), names) for i in range(len(entry.members))]
    else:  # equal weights share their pieces, which are named from the module on
        module, dot, leaf = names[0].rpartition(".")
        arrays = [contents.array(entry.key, shape, _geometry(leaf, entry.shape, entry.top), (), module + dot)]
    return _ShardArray(entry, arrays[0].dtype, arrays)


@functools.lru_cache(1024)
def _geometry(name: str, shape: Shape, top: int) -> list[Piece]:
    return Entry("", [(name,)], shape, top=top).pieces(0)


def _file(path: str, items: list[_ShardArray]) -> OutFile:
    items = sorted(items, key=_alignment_order)
    listed = ((item.entry.key, item.dtype, item.entry.stored_shape) for item in items)
    blocks: list[Extent] = [safetensors.header_bytes(listed, {"format": "pt"})]
    for item in items:
        blocks += item.arrays
    return OutFile(path, [FileSection(path, blocks)])


def _alignment_order(item: _ShardArray) -> int:
    """Keep every element aligned: 8-byte types go first, and arrays of odd sizes last, the widest type leading."""
    width = SIZE[item.dtype]
    if item.size % 4:
        return 9 - width
    return -1 if width == 8 else 0


def _index(names: list[str], shards: list[list[_ShardArray]]) -> dict[str, Any]:
    weight_map = {}
    total = 0
    for name, shard in zip(names, shards, strict=True):
        for item in shard:
            weight_map[item.entry.key] = name
            total += item.size
    return {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}


def _require_rope_described(model: Description) -> None:
    family = model.family
    arch = model.arch
    if arch.layers and family.read(model.config).rope_fraction != arch.rope_fraction:
        raise InputError(
            f"The checkpoint was saved with rotary_percent {arch.rope_fraction}, but transformers' {family.model_type} "
            "rotates the whole head, whatever partial_rotary_factor says. Use --to megatron or --to megatron-legacy."
        )
