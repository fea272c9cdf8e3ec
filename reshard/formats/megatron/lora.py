"""A LoRA factor as a parameter, from the weight that it adapts."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.tensors import LORA_A, LORA_B
from reshard.containers import dcp
from reshard.errors import InputError
from reshard.formats.megatron.params import Param
from reshard.pieces import Box, Strip, place
from reshard.sharding import Section

_SWIFT = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])\.default\.weight")
_BRIDGE = re.compile(
    r"(?P<module>.+)\.adapter\.(?:adapter_(?P<part>q|k|v|gate|up)\.)?linear_(?P<factor>in|out)\.weight"
    r"(?P<section>[._]\w+)?"
)
_MLP_INPUT = ".linear_fc1.weight"


class FactorKey(NamedTuple):
    """What the key of a factor says."""

    key: str
    weight: str  # the key of the weight that it adapts, or of one section of that
    is_a: bool
    of_bridge: bool  # or else of ms-swift
    part: str | None = None  # which of the matrices that the weight fuses, if the factor is of one alone


def factor_key(key: str) -> FactorKey | None:
    """The parts of a key, or None if it is no factor's."""
    if match := _SWIFT.fullmatch(key):
        return FactorKey(key, f"{match['module']}.weight", match["factor"] == "A", of_bridge=False)
    if match := _BRIDGE.fullmatch(key):
        weight = f"{match['module']}.weight{match['section'] or ''}"
        return FactorKey(key, weight, match["factor"] == "in", of_bridge=True, part=match["part"])
    return None


def as_param(factor: FactorKey, tensor: dcp.Chunked, weight: Param, args: Mapping[str, Any]) -> Param | None:
    """The factor's parameter, or None if the weight can have no such factor. `args` are those of the adapter's run."""
    strips = _adapted(weight, factor.part)
    if not strips or len(tensor.shape) < 2:
        return None
    if factor.is_a:
        return _factor_a(strips, tensor.shape[-2], weight)
    rows = weight.shape[0]
    if factor.part:
        if strips != sorted(strips):  # a part whose rows are reordered has no known order
            return None
        rows = sum(strip.rows for strip in strips)
        strips = _rows_of_a_part(factor, tensor, Strip(strips[0].tensor, 0, rows, 0), args)
    elif len(weight.sections) > 1 and weight.parallel == "column":
        strips = _rows_of_sections(factor, tensor, weight, args)
    return Param(weight.name, (Section(rows, tuple(strips)),), tensor.shape[-1:]).suffixed(LORA_B)


def _adapted(weight: Param, part: str | None) -> list[Strip]:
    """The strips of the weight that a factor changes. Only a matrix has any."""
    if len(weight.shape) != 2:
        return []
    return [strip for strip in weight.strips if not part or strip.tensor.rpartition(".")[2] == part]


def _factor_a(adapted: list[Strip], rank: int, weight: Param) -> Param:
    """One A serves all the tensors that these strips are of."""
    names = dict.fromkeys(strip.tensor for strip in adapted if strip.tensor)
    strips = tuple(Strip(name + LORA_A, 0, rank, 0) for name in names)
    return Param("", (Section(rank, strips),), weight.columns)


def _rows_of_sections(factor: FactorKey, tensor: dcp.Chunked, weight: Param, args: Mapping[str, Any]) -> list[Strip]:
    """The rows of a B that has several sections under one key.

    Unless the trainer cuts those apart, it stacks each rank's share: gate 0, up 0, gate 1, up 1, and so on.
    """
    if factor.of_bridge and factor.weight.endswith(_MLP_INPUT):  # it always cuts these apart
        return list(weight.strips)
    tops = _tops(tensor)
    ranks = _stated_ranks(factor, args)
    if ranks is None and factor.of_bridge:  # verl saves no layout, and Bridge gives each rank one chunk
        ranks = len(tops)
    if type(ranks) is not int or not 0 < ranks <= len(tops):
        raise _unknown_order(factor, tensor, ranks)
    windows = [window for rank in range(ranks) for window in weight.windows(rank, ranks)]
    if tops == {window.top for window in windows}:
        return list(weight.strips)
    if len(tops) != ranks or any(section.rows % ranks for section in weight.sections):
        raise _unknown_order(factor, tensor, ranks)
    return _stacked(weight.strips, [range(window.top, window.bottom) for window in windows])


def _rows_of_a_part(factor: FactorKey, tensor: dcp.Chunked, whole: Strip, args: Mapping[str, Any]) -> list[Strip]:
    """The rows of a B that is of one matrix alone.

    Bridge cuts that of a gate, or of an up, as if it held both: every rank's first half, and then every second half.
    """
    chunks = len(_tops(tensor))
    ranks = _stated_ranks(factor, args) or chunks // 2
    if not factor.weight.endswith(_MLP_INPUT) or chunks in (1, ranks):
        return [whole]
    if type(ranks) is not int or chunks != 2 * ranks or whole.rows % chunks:
        raise _unknown_order(factor, tensor, ranks)
    size = whole.rows // chunks
    halves = [range(top, top + size) for top in range(0, whole.rows, size)]
    return _stacked((whole,), halves[0::2] + halves[1::2])


def _stacked(strips: tuple[Strip, ...], runs: list[range]) -> list[Strip]:
    """The strips of a matrix that holds these runs of another one's rows, one after another."""
    stacked = []
    at = 0
    for run in runs:
        for piece in place(strips, Box(run.start, run.stop, 0, 1), at):
            stacked.append(Strip(piece.tensor, piece.box.top, piece.box.shape[0], piece.offset, piece.row_step))
        at += len(run)
    return stacked


def _tops(tensor: dcp.Chunked) -> set[int]:
    """The rows at which its chunks start."""
    return {chunk.offsets[-2] for chunk in tensor.chunks}


def _stated_ranks(factor: FactorKey, args: Mapping[str, Any]) -> object:
    """Among how many ranks the run's settings say that the factor was cut."""
    ranks = args.get("tensor_model_parallel_size")
    if ".experts.experts." in factor.key:
        return args.get("expert_tensor_parallel_size") or ranks
    return ranks


def _unknown_order(factor: FactorKey, tensor: dcp.Chunked, ranks: object) -> InputError:
    settings = "run_config.yaml" if factor.of_bridge else "args.json"
    return InputError(
        f"{factor.key!r} is in {len(_tops(tensor))} chunks, but the adapter's settings give TP {ranks!r:.20}, so the "
        f"order of its rows is unknown. Restore the {settings} that was saved with it."
    )
