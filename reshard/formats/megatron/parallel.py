"""Which layouts Megatron can run a model at, and what each rank then holds."""

import math
from typing import Any

from reshard.blocks.megatron import all_held
from reshard.errors import InputError
from reshard.formats.megatron.params import Param, Params
from reshard.formats.megatron.tower import Tower
from reshard.layout import Layout, Stage, nearest
from reshard.model import Arch
from reshard.vision import Vit


def checked_stages(arch: Arch, layout: Layout, te: bool = True) -> list[Stage]:
    """The pipeline's chunks, or a refusal that names the nearest legal sizes."""
    if not te and (block := Params(arch).needs_te):
        raise InputError(f"Megatron builds {block} only with Transformer Engine. Leave out --layer-spec local.")
    if fault := _tp_fault(arch, layout.tp, te):
        legal = [tp for tp in range(1, (arch.heads or 2 * layout.tp) + 1) if not _tp_fault(arch, tp, te)]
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
    return layout.stages(arch.layers, arch.mtp_layers)


def check_rank_files(layout: Layout) -> None:
    """A rank file is named by its TP rank, so that must tell which share of the experts it holds."""
    if layout.tp % layout.etp:
        raise InputError(
            f"Rank files cannot hold ETP {layout.etp} with TP {layout.tp}: two ranks would share one file name, and "
            f"Megatron itself loses weights there. Use --etp {nearest(layout.etp, _divisors(layout.tp))}, "
            "or --to megatron."
        )


def _tp_fault(arch: Arch, tp: int, te: bool) -> str | None:
    faults = [block.tp_fault(tp, te) for block in all_held(arch)]
    if isinstance(arch.vision, Vit):
        sizes = {"tower's MLP columns": arch.vision.ffn, "projector's columns": (arch.vision.projector or (0, 0))[1]}
        faults += [f"the {size} {name}" for name, size in sizes.items() if size % tp]
    return next(filter(None, faults), None)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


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
    return sum(math.prod(param.shard_shape(ranks)) for param in params)
