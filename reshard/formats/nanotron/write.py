"""Lay out a nanotron checkpoint."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from reshard.checkpoint.gaps import ignored_keys, lost_keys, lost_settings
from reshard.checkpoint.optimizer import adam_bytes
from reshard.checkpoint.target import Contents, FileSection, OutArray, OutFile, Target, WriteOptions
from reshard.containers import safetensors
from reshard.containers.documents import json_bytes
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.formats.nanotron import legal, model_config, params, slices
from reshard.formats.nanotron.folder import ARRAY, MODEL_CONFIG, SIDE_FILES, ShareRank, path_of
from reshard.formats.nanotron.params import ParamSlot
from reshard.layout import Layout
from reshard.model import Arch
from reshard.text import ranges_text

OLD_VERSION = "1.2"  # of the checkpoints of nanotron 0.4
VERSION = "1.5"  # of later ones


def write(contents: Contents, writing: WriteOptions) -> Target:
    model = contents.model
    arch = model.arch
    layout = writing.layout
    legal.check_model(arch)
    legal.check_layout(arch, layout)
    if contents.rope_override is not None:
        raise InputError(
            "--rope-interleaved differs from the source's own order, and between two nanotron checkpoints it could "
            f"mean either side. If the source's {MODEL_CONFIG} is wrong, correct it. To reorder the rows, convert "
            "with --to hf first, and give the flag on the way back."
        )
    padding = -arch.vocab % layout.tp
    rows = arch.vocab + padding
    config = model_config.write_config(dataclasses.replace(arch, vocab=rows), writing.rope_interleaved, model.config)
    # nanotron 0.4 will not reshard a later version. Only what it computes correctly gets the version that it will.
    old = model_config.PLAIN in config and writing.rope_interleaved and arch.rope_theta == model_config.OLD_THETA
    blocks = list(params.blocks(arch, rows, writing.rope_interleaved))
    stages = legal.block_stages(arch, rows, layout.pp)
    version = OLD_VERSION if old else VERSION
    files: list[OutFile] = []
    for block, stage in zip(blocks, stages, strict=True):
        for slot in block:
            files += _files(contents, writing, slot, stage, version)
    side_files = {SIDE_FILES + name: data for name, data in model.side_files.with_config(model.config).items()}
    target = Target(files, side_files, {MODEL_CONFIG: json_bytes(config)})
    target.ranks = _rank_table(arch, layout, blocks, stages, contents.main_dtype)
    target.gaps += [
        *model.origin.gaps,
        *lost_settings("nanotron", model.origin.unmapped),
        *lost_keys("nanotron", model),
    ]
    target.warnings += ignored_keys("nanotron", model)
    if padding:
        target.warnings.append(
            f"The vocabulary of {arch.vocab} was padded to {rows} with rows of zeros, to suit TP {layout.tp}. "
            "Every token's logit is unchanged. nanotron gives those rows a logit too, as it does its own padding."
        )
    if idle := range(stages[-1] + 1, layout.pp):
        target.warnings.append(f"nanotron's own cut leaves no weights on pipeline stage {ranges_text(idle)}.")
    return target


def _files(contents: Contents, writing: WriteOptions, slot: ParamSlot, stage: int, version: str) -> Iterator[OutFile]:
    """The file of each share of a parameter."""
    layout = writing.layout
    param = slot.param
    ranks = [None] if param.axis is None else [ShareRank(stage, layout.pp, tp, layout.tp) for tp in range(layout.tp)]
    shape = slot.shard_shape(len(ranks))
    shares = [_arrays(contents, slot, tp, len(ranks)) for tp in range(len(ranks))]
    records = [slices.record(param, rank.tp, len(ranks), version) if rank else {} for rank in ranks]
    headers = [safetensors.header_bytes([(ARRAY, shares[0][0].dtype, shape)], record) for record in records]
    # Shares of the columns draw on the same source rows. With headers of one length, they are cut at the same rows.
    is_by_columns = param.parallel == "row"
    length = max(map(len, headers))
    for rank, header, arrays in zip(ranks, headers, shares, strict=True):
        path = path_of(slot.name, rank)
        section = FileSection(slot.name if is_by_columns else path, [_lengthened(header, length), *arrays])
        fits_one_part = length + sum(map(len, arrays)) <= writing.parts.largest
        yield OutFile(path, [section], fits_one_part and not is_by_columns)


def _lengthened(header: bytes, length: int) -> bytes:
    """A safetensors header of this many bytes. Its first 8 give the size of its JSON, which may end in spaces."""
    size = length - 8
    return size.to_bytes(8, "little") + header[8:].ljust(size)


def _arrays(contents: Contents, slot: ParamSlot, rank: int, ranks: int) -> list[OutArray]:
    """The arrays of a share: one for each expert, so that a large file is cut between them."""
    shape = slot.param.shard_shape(ranks)
    first = slot.tensors()[:1]
    return [contents.array(slot.name, shape, slot.pieces(prefix, rank, ranks), first) for prefix in slot.prefixes()]


def _rank_table(
    arch: Arch, layout: Layout, blocks: list[list[ParamSlot]], stages: list[int], dtype: str
) -> list[dict[str, Any]]:
    if arch.tied and stages[-1] > 0:  # that stage holds a copy, which is not saved
        blocks = [*blocks[:-1], blocks[0]]
    table = []
    for pp in range(layout.pp):
        slots = []
        for block, stage in zip(blocks, stages, strict=True):
            if stage == pp:
                slots += block
        layers = [layer for layer in range(arch.layers) if stages[layer + 1] == pp]
        count = sum(math.prod(slot.shard_shape(layout.tp)) for slot in slots)
        table.append(
            {
                "pp": pp,
                "ranks": layout.tp,
                "layers": layers,
                "mtp_layers": 0,
                "embedding": pp == 0,
                "output": pp == stages[-1],
                "experts_per_rank": arch.experts if any(map(arch.is_moe, layers)) else 0,
                "parameters_per_rank": count,
                "weight_bytes_per_rank": count * SIZE[dtype],
                "adam_bytes_per_rank": count * adam_bytes(dtype),
            }
        )
    return table
