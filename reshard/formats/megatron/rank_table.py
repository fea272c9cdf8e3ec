"""What each rank of a layout holds, for people to read."""

import math
from typing import Any

from reshard.formats.megatron.params import Param, Params
from reshard.formats.megatron.tower import Tower
from reshard.layout import Layout, Stage
from reshard.model import Arch


def rank_table(arch: Arch, layout: Layout, stages: list[Stage], vocab_rows: int) -> list[dict[str, Any]]:
    """One row for each pipeline rank. The ranks of one stage differ only in which share they hold."""
    params, local_experts = Params(arch), arch.experts // layout.ep
    table = vocab_rows // layout.tp * arch.hidden
    tower = _share([param for _, param, _ in Tower(arch, layout.tp).parameters()], layout.tp)
    rows = []
    for pp in range(layout.pp):
        own = [stage for stage in stages if stage.pp == pp]
        mtp = arch.mtp_layers * any(stage.mtp for stage in own)
        layers = [layer for stage in own for layer in stage.layers]
        count = mtp * _share(params.mtp, layout.tp)
        for layer in [*layers, *range(arch.layers, arch.layers + mtp)]:
            count += _share(params.layer(layer), layout.tp)
            count += arch.is_moe(layer) * local_experts * _share(params.expert, layout.etp)
        for stage in own:
            head = arch.labels * arch.hidden or table * (not (arch.tied and stage.embedding))
            count += table * (stage.embedding or stage.mtp) + stage.output * (arch.hidden + head)
            count += stage.embedding * tower
        rows.append(
            {
                "pp": pp,
                "ranks": layout.stage_ranks,
                "layers": layers,
                "mtp_layers": mtp,
                "tower": bool(tower) and pp == 0,
                "embedding": bool(table) and any(stage.embedding for stage in own),
                "output": bool(table) and any(stage.output for stage in own),
                "experts_per_rank": local_experts * any(map(arch.is_moe, layers + [arch.layers] * mtp)),
                "parameters_per_rank": count,
            }
        )
    return rows


def _share(params: list[Param], ranks: int) -> int:
    return sum(math.prod(param.shard_shape(ranks, param.axis)) for param in params)
