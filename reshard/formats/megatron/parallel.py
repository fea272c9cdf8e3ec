"""Which layouts Megatron can run a model at."""

from reshard.errors import InputError
from reshard.formats.megatron.params import Params
from reshard.formats.megatron.towers.tower import Tower
from reshard.layout import Layout, Stage, nearest
from reshard.model import Arch


def checked_stages(params: Params, layout: Layout, te: bool = True) -> list[Stage]:
    """The pipeline's chunks, or a refusal that names the nearest legal sizes."""
    arch = params.arch
    if not te and params.needs_te:
        raise InputError(
            f"Megatron builds {params.needs_te} only with Transformer Engine. Leave out --layer-spec local."
        )
    _refuse_faults(params, layout, [])
    _require_tp(params, layout.tp, te)
    if not arch.layers and layout != Layout(layout.tp):
        raise InputError("A vision tower alone is cut by TP only. Leave out the other layout options.")
    _require_expert_sizes(arch, layout)
    stages = params.stages(layout)
    if params.build.hybrid and params.mtp and not stages[-1].mtp:
        raise InputError("A hybrid model has its MTP layers in the last stage. Put m there in --pipeline-layout.")
    if any(stage.mtp and stage.vpp < layout.vpp - 1 for stage in stages):
        raise InputError(
            "Megatron has MTP layers only in a rank's last virtual stage. Put m in one of the last "
            f"{layout.pp} stages of --pipeline-layout."
        )
    _refuse_faults(params, layout, [_logical_start(params, stage) for stage in stages[1:] if stage.layers])
    return stages


def _require_tp(params: Params, tp: int, te: bool) -> None:
    tower = Tower(params).tp_sizes
    fault = _tp_fault(params, tower, tp, te)
    if fault is None:
        return
    most = params.arch.heads or 2 * tp
    legal = [size for size in range(1, most + 1) if not _tp_fault(params, tower, size, te)]
    raise InputError(f"TP {tp} does not fit {fault}. The nearest legal is --tp {nearest(tp, legal)}.")


def _require_expert_sizes(arch: Arch, layout: Layout) -> None:
    if not arch.moe_layers:
        if layout.ep > 1 or layout.tp % layout.etp:
            raise InputError("The model has no experts. Leave out --ep and --etp: the only legal value is --ep 1.")
        return
    if arch.experts % layout.ep:
        raise InputError(
            f"EP {layout.ep} does not divide the {arch.experts} experts. "
            f"The nearest legal is --ep {nearest(layout.ep, _divisors(arch.experts))}."
        )
    if arch.mlp_bias and layout.etp > 1:
        raise InputError(f"Megatron cannot split experts that have biases, as ETP {layout.etp} would. Add --etp 1.")
    if arch.expert_ffn % layout.etp:
        legal = _divisors(arch.expert_ffn)
        near = nearest(layout.etp, legal)
        near_in_files = nearest(layout.etp, [size for size in legal if layout.tp % size == 0])
        remedy = f"--etp {near}"
        if near_in_files != near:
            remedy += f", or for rank files --etp {near_in_files}"
        raise InputError(
            f"ETP {layout.etp} (which follows TP unless given) does not divide the experts' width of "
            f"{arch.expert_ffn}. The nearest legal is {remedy}."
        )


def _logical_start(params: Params, stage: Stage) -> float:
    """The logical layer at which a stage starts. A hybrid model's stage may start halfway through one."""
    first = stage.layers[0]
    layer = params.decoder[first].layer
    if first > 0 and params.decoder[first - 1].layer == layer:
        return layer + 0.5
    return float(layer)


def _refuse_faults(params: Params, layout: Layout, starts: list[float]) -> None:
    for block in params.blocks:
        if fault := block.layout_fault(layout, starts):
            raise InputError(fault)


def check_rank_files(layout: Layout) -> None:
    """Refuse a layout in which the TP rank, which names a file, does not tell its share of the experts."""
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
