"""Runs whose fused kernels took an expert's gate and up rows in alternating blocks, on each rank.

Newer savers put the weights' rows apart again. Older ones do not, and none does so for optimizer state or an adapter.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.blocks.saved_args import LETTERS, SavedArgs
from reshard.errors import InputError
from reshard.formats.megatron.args.layout import read_layout
from reshard.layout import Layout


class Interleaving(NamedTuple):
    size: str  # the argument that gives the rows in a block
    kernel: str  # the switch of the kernel that takes them
    cut_by: str  # a parallel size, as a field of Layout


KINDS = (
    Interleaving("moe_mlp_glu_interleave_size", "moe_grouped_gemm", "etp"),
    Interleaving("moe_shared_expert_glu_interleave_size", "use_grouped_gemm_for_shared_expert", "tp"),
)
SIZES = tuple(kind.size for kind in KINDS)
# Megatron-LM saves the rows apart from 0.21 on, which is the first release with all of these.
_SINCE_0_21 = ("mtp_kd_loss_scale", "mamba_kernel_backend", "dsa_indexer_kpool", "moe_router_qb_num_bins")
# Bridge began to do so for routed experts before its models had the second of these fields.
_IN_A_LATER_BRIDGE = ("_target_", "moe_shared_expert_glu_interleave_size")


def saves_weights_apart(saved: SavedArgs) -> bool:
    return all(name in saved for name in _SINCE_0_21) or all(name in saved for name in _IN_A_LATER_BRIDGE)


def in_use(args: Mapping[str, Any]) -> list[Interleaving]:
    """The kinds of expert whose rows alternate in a job with these arguments."""
    if args.get("transformer_impl") == "local":
        return []
    return [kind for kind in KINDS if args.get(kind.size) and (args.get(kind.kernel) or args.get(LETTERS))]


def recut(args: Mapping[str, Any], layout: Layout) -> list[Interleaving]:
    """Those of them that this layout cuts otherwise than the run's did."""
    before = _saved_layout(args, layout)
    return [kind for kind in in_use(args) if getattr(before, kind.cut_by) != getattr(layout, kind.cut_by)]


def state_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments without which a job cannot load the run's optimizer state."""
    needed: dict[str, Any] = {}
    for kind in in_use(args):
        needed |= {kind.size: args[kind.size], kind.kernel: True}
    return needed


def require_same_cuts(args: Mapping[str, Any], layout: Layout, storage: Mapping[str, Any], with_state: bool) -> None:
    """Refuse a target that would give stored rows which alternate another meaning."""
    weights_apart = saves_weights_apart(SavedArgs(args))
    if weights_apart and not with_state:
        return
    switched = set(in_use(args)) ^ set(in_use({**args, **storage}))
    for kind in KINDS:
        if kind in switched or kind in recut(args, layout):
            what = "optimizer state" if weights_apart else "weights"
            otherwise = ", or give --optimizer drop" if weights_apart else ""
            kept = getattr(_saved_layout(args, layout), kind.cut_by)
            raise InputError(
                f"{_saved_with(args, kind)}, so its {what} may hold gate and up rows in alternating blocks on each "
                f"rank. Keep --{kind.cut_by} {kept}, and the run's --layer-spec and --experts{otherwise}."
            )


def require_masters_like_weights(args: Mapping[str, Any]) -> None:
    """Refuse to take master weights for the model's, where only the model's were put apart."""
    kinds = in_use(args)
    if kinds and saves_weights_apart(SavedArgs(args)):
        raise InputError(
            f"{_saved_with(args, kinds[0])}, so its master weights hold gate and up rows in alternating blocks. "
            "Leave out --from-master to use the model's own weights."
        )


def require_plain_factors(args: Mapping[str, Any]) -> None:
    """Refuse an adapter whose factors followed rows that alternate."""
    if kinds := in_use(args):
        raise InputError(
            f"{_saved_with(args, kinds[0])}, so an adapter of its experts holds gate and up rows in alternating "
            "blocks. Merge it in the job that trained it."
        )


def _saved_layout(args: Mapping[str, Any], layout: Layout) -> Layout:
    return read_layout(args) or dataclasses.replace(layout, tp=1, etp=1)


def _saved_with(args: Mapping[str, Any], kind: Interleaving) -> str:
    return f"The checkpoint was saved with {kind.size}={args[kind.size]!r}"
