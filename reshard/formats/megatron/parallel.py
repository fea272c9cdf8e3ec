"""Which layouts Megatron can run a model at, and what each rank then holds."""

import math
from typing import Any

from reshard.errors import InputError
from reshard.formats.megatron.params import Param, Params
from reshard.formats.megatron.towers.tower import Tower
from reshard.layout import Layout, Stage, nearest


def checked_stages(params: Params, layout: Layout, te: bool = True) -> list[Stage]:
    """The pipeline's chunks, or a refusal that names the nearest legal sizes."""
    arch = params.arch
    if not te and params.needs_te:
        raise InputError(
            f"Megatron builds {params.needs_te} only with Transformer Engine. Leave out --layer-spec local."
        )
    _refuse_faults(params, layout, [])
    tower = Tower(params).tp_sizes
    if fault := _tp_fault(params, tower, layout.tp, te):
        legal = [tp for tp in range(1, (arch.heads or 2 * layout.tp) + 1) if not _tp_fault(params, tower, tp, te)]
        raise InputError(f"TP {layout.tp} does not fit {fault}. The nearest legal is --tp {nearest(layout.tp, legal)}.")
    if not arch.layers and layout != Layout(layout.tp):
        raise InputError("A vision tower alone is cut by TP only. Leave out the other layout options.")
    if not arch.moe_layers:
        if layout.ep > 1 or layout.tp % layout.etp:
            raise InputError("The model has no experts. Leave out --ep and --etp: the only legal value is --ep 1.")
    elif arch.experts % layout.ep:
        legal = _divisors(arch.experts)
        raise InputError(
            f"EP {layout.ep} does not divide the {arch.experts} experts. "
            f"The nearest legal is --ep {nearest(layout.ep, legal)}."
        )
    elif arch.mlp_bias and layout.etp > 1:
        raise InputError(f"Megatron cannot split experts that have biases, as ETP {layout.etp} would. Add --etp 1.")
    elif arch.expert_ffn % layout.etp:
        sizes = _divisors(arch.expert_ffn)
        near, in_files = (nearest(layout.etp, legal) for legal in (sizes, [n for n in sizes if layout.tp % n == 0]))
        raise InputError(
            f"ETP {layout.etp} (which follows TP unless given) does not divide the experts' width of "
            f"{arch.expert_ffn}. The nearest legal is --etp {near}"
            + ("." if near == in_files else f", or for rank files --etp {in_files}.")
        )
    stages = params.stages(layout)
    if params.build.hybrid and params.mtp and not stages[-1].mtp:
        raise InputError("A hybrid model has its MTP layers in the last stage. Put m there in --pipeline-layout.")
    sites = params.decoder
    starts = [stage.layers[0] for stage in stages[1:] if stage.layers]
    _refuse_faults(
        params, layout, [sites[n].layer + (n > 0 and sites[n - 1].layer == sites[n].layer) / 2 for n in starts]
    )
    return stages


def _refuse_faults(params: Params, layout: Layout, starts: list[float]) -> None:
    if fault := next(filter(None, (one.layout_fault(layout, starts) for one in params.blocks)), None):
        raise InputError(fault)


def check_rank_files(layout: Layout) -> None:
    """A rank file is named by its TP rank, so that must tell which share of the experts it holds."""
    if layout.tp % layout.etp:
        raise InputError(
            f"Rank files cannot hold ETP {layout.etp} with TP {layout.tp}: two ranks would share one file name, and "
            f"Megatron itself loses weights there. Use --etp {nearest(layout.etp, _divisors(layout.tp))}, "
            "or --to megatron."
        )


def _tp_fault(params: Params, tower: dict[str, int], tp: int, te: bool) -> str | None:
    faults = [block.tp_fault(tp, te) for block in params.blocks]
    faults += [f"the {size} {name}" for name, size in tower.items() if size % tp]
    return next(filter(None, faults), None)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def rank_table(params: Params, layout: Layout, stages: list[Stage], vocab_rows: int) -> list[dict[str, Any]]:
    """One row for each pipeline rank. The ranks of one stage differ only in which share they hold."""
    arch = params.arch
    table = vocab_rows // layout.tp * arch.hidden
    local_experts = arch.experts // layout.ep
    tower = Tower(params, layout.tp)
    rows = []
    for pp in range(layout.pp):
        own = [stage for stage in stages if stage.pp == pp]
        mtp = arch.mtp_layers * any(stage.mtp for stage in own)
        layers = [layer for stage in own for layer in stage.layers]
        held = [params.decoder[layer].held for layer in layers] + [site.held for _, site in params.mtp_sites() if mtp]
        count = sum(_share(one.params, layout.tp) + local_experts * _share(one.expert, layout.etp) for one in held)
        for stage in own:
            head = arch.labels * arch.hidden or table * (not (arch.tied and stage.embedding))
            count += table * (stage.embedding or stage.mtp) + stage.output * (_share(params.final, layout.tp) + head)
            count += _share([param for _, param, _ in tower.on_stage(stage)], layout.tp)
            if stage.embedding:
                count += _share(params.first, layout.tp)
        rows.append(
            {
                "pp": pp,
                "ranks": layout.stage_ranks,
                "layers": layers,
                "mtp_layers": mtp,
                "tower": bool(arch.vision) and pp == 0,
                "embedding": bool(table) and any(stage.embedding for stage in own),
                "output": bool(table) and any(stage.output for stage in own),
                "experts_per_rank": local_experts * any(one.expert for one in held),
                "parameters_per_rank": count,
            }
        )
    return rows


def _share(params: list[Param], ranks: int) -> int:
    return sum(math.prod(param.shard_shape(ranks)) for param in params)
