"""What each rank of a layout holds: its layers, and the bytes of its weights and of Adam's state."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import adam_bytes
from reshard.dtypes import SIZE
from reshard.formats.megatron.optimizer.roles import is_buffer, trained_by
from reshard.formats.megatron.params import EMBEDDING, OUTPUT, Param, Params, TransformerLayer
from reshard.formats.megatron.towers.tower import Tower
from reshard.layout import Layout, Stage

_BUFFER_SIZE = 4  # a router's bias and its table keep 32 bits, whatever the model's type


class _RankShare(NamedTuple):
    """What one rank holds of a parameter."""

    name: str
    values: int
    of_experts: bool = False


def rank_table(
    params: Params, layout: Layout, stages: list[Stage], vocab_rows: int, dtype: str, args: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """One row for each pipeline rank. The ranks of one stage differ only in which share they hold.

    `dtype` is the model's type, and `args` are the run's, which say what it trains.
    """
    arch = params.arch
    table_size = vocab_rows // layout.tp * arch.hidden  # a rank's share of the embedding
    local_experts = arch.experts // layout.ep
    tower = Tower(params, layout.tp)
    trained = trained_by(params, args)
    rows = []
    for pp in range(layout.pp):
        chunks = [stage for stage in stages if stage.pp == pp]
        numbers = [number for stage in chunks for number in stage.layers]
        mtp_layers = arch.mtp_layers if any(stage.mtp for stage in chunks) else 0
        layers = [params.decoder[number].module for number in numbers]
        if mtp_layers:
            layers += [site.module for _, site in params.mtp_sites()]
        shares: list[_RankShare] = []
        for layer in layers:
            shares += _of_layer(layer, layout, local_experts)
        for stage in chunks:
            shares += _outside_layers(params, tower, stage, layout.tp, table_size)
        rows.append(
            {
                "pp": pp,
                "ranks": layout.stage_ranks,
                "layers": numbers,
                "mtp_layers": mtp_layers,
                "tower": bool(arch.vision) and pp == 0,
                "embedding": bool(table_size) and any(stage.embedding for stage in chunks),
                "output": bool(table_size) and any(stage.output for stage in chunks),
                "experts_per_rank": local_experts if any(layer.expert for layer in layers) else 0,
                "parameters_per_rank": sum(share.values for share in shares),
                "weight_bytes_per_rank": _weight_bytes(shares, dtype),
                "adam_bytes_per_rank": _state_values(shares, layout, trained) * adam_bytes(dtype),
            }
        )
    return rows


def _weight_bytes(shares: list[_RankShare], dtype: str) -> int:
    return sum(share.values * (_BUFFER_SIZE if is_buffer(share.name) else SIZE[dtype]) for share in shares)


def _state_values(shares: list[_RankShare], layout: Layout, trained: Callable[[str], bool]) -> int:
    """For how many values a rank holds state. The distributed optimizer divides it among ranks with equal shares."""
    dense = sum(share.values for share in shares if not share.of_experts and trained(share.name))
    of_experts = sum(share.values for share in shares if share.of_experts and trained(share.name))
    dense_copies = layout.stage_ranks // layout.tp
    expert_copies = layout.stage_ranks // (layout.ep * layout.etp)
    return math.ceil(dense / dense_copies) + math.ceil(of_experts / expert_copies)


def _of_layer(layer: TransformerLayer, layout: Layout, local_experts: int) -> Iterator[_RankShare]:
    yield from _shares(layer.params, layout.tp)
    for share in _shares(layer.expert, layout.etp):
        yield _RankShare(share.name, local_experts * share.values, of_experts=True)


def _outside_layers(params: Params, tower: Tower, stage: Stage, tp: int, table_size: int) -> Iterator[_RankShare]:
    """What a rank holds of a stage's tower, embedding and output."""
    arch = params.arch
    yield from _shares([param for _, param, _ in tower.on_stage(stage)], tp)
    if stage.embedding or stage.mtp:
        yield _RankShare(EMBEDDING, table_size)
    if stage.embedding:
        yield from _shares(params.first, tp)
    if stage.output:
        yield from _shares(params.final, tp)
        if arch.labels:
            yield _RankShare(OUTPUT, arch.labels * arch.hidden)
        elif not (arch.tied and stage.embedding):
            yield _RankShare(OUTPUT, table_size)


def _shares(params: list[Param], ranks: int) -> list[_RankShare]:
    return [_RankShare(param.name, math.prod(param.shard_shape(ranks))) for param in params]
