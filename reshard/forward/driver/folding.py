"""Allow for an export that holds a run's muP factors in its weights."""

from reshard.forward.records import RunSpec
from reshard.forward.request import Side


def folded_export(a: Side, b: Side) -> Side | None:
    """The side that has no setting for the factors which the other, a Megatron run, applies. Usually there is none."""
    for trained, export in ((a, b), (b, a)):
        if _applies_factors(trained) and not export.is_megatron and not export.has_multipliers:
            return export
    return None


def watched(run: RunSpec, side: Side) -> RunSpec:
    """With tied tables the last norm takes the head's factor, so only the two together can be compared."""
    if side.sizes.tied:
        return run._replace(unwatched=("final_norm",))
    return run


def _applies_factors(side: Side) -> bool:
    return bool(side.megatron_args.get("use_mup") or side.megatron_args.get("softmax_scale"))
