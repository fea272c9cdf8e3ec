"""A LoRA factor as a parameter, from the weight that it adapts."""

from collections.abc import Mapping
from typing import Any

from reshard.containers import dcp
from reshard.errors import InputError
from reshard.formats.megatron.params import Param
from reshard.pieces import Strip
from reshard.sharding import Section


def factor_a(tensor: dcp.Chunked, part: str | None, suffix: str, weight: Param) -> Param | None:
    """The factor A. One serves everything that is fused in the weight, unless `part` names one of those."""
    rank = tensor.shape[-2]
    names = dict.fromkeys(strip.tensor for strip in _adapted(weight, part) if strip.tensor)
    if not names:
        return None
    strips = tuple(Strip(name + suffix, 0, rank, 0) for name in names)
    return Param("", (Section(rank, strips),), weight.columns)


def factor_b(
    tensor: dcp.Chunked, part: str | None, suffix: str, key: str, swift_args: Mapping[str, Any] | None, weight: Param
) -> Param | None:
    """The factor B, whose rows are those of the weight, or of its `part`."""
    strips = _adapted(weight, part)
    if not strips:
        return None
    rows = weight.shape[0]
    if part:
        if strips != sorted(strips):  # a part whose rows are reordered has no known order
            return None
        rows = sum(strip.rows for strip in strips)
        strips = [Strip(strips[0].tensor, 0, rows, 0)]
    elif len(weight.sections) == 2 and swift_args is not None:
        strips = _rank_by_rank(key, tensor, strips, swift_args)
    of_the_factor = tuple(_suffixed(strip, suffix) for strip in strips)
    return Param(weight.name, (Section(rows, of_the_factor),), tensor.shape[-1:])


def _suffixed(strip: Strip, suffix: str) -> Strip:
    if not strip.tensor:  # padding
        return strip
    return strip._replace(tensor=strip.tensor + suffix)


def _adapted(weight: Param, part: str | None) -> list[Strip]:
    """The strips of the weight that a factor changes. Only a matrix has any."""
    if len(weight.shape) != 2:
        return []
    return [strip for strip in weight.strips if not part or strip.tensor.rpartition(".")[2] == part]


def _rank_by_rank(key: str, tensor: dcp.Chunked, halves: list[Strip], args: Mapping[str, Any]) -> list[Strip]:
    """The rows of B as ms-swift stacks each rank's share: gate 0, up 0, gate 1, up 1, and so on."""
    ranks = args.get("tensor_model_parallel_size")
    if ".experts.experts." in key:
        ranks = args.get("expert_tensor_parallel_size") or ranks
    chunks = len({chunk.offsets[-2] for chunk in tensor.chunks})
    if type(ranks) is int and chunks == 2 * ranks:  # gate and up were saved apart, so they are in order
        return halves
    if chunks != ranks or halves[0].rows % chunks:
        raise InputError(
            f"{key!r} is in {chunks} chunks, but the adapter's settings give TP {ranks!r}, so the order of its "
            "rows is unknown. Restore the args.json that was saved with it."
        )
    share = halves[0].rows // chunks
    strips = []
    for rank in range(chunks):
        for number, half in enumerate(halves):
            strips.append(Strip(half.tensor, rank * share, share, (2 * rank + number) * share))
    return strips
