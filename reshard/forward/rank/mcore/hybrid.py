"""megatron-core's HybridModel, in which attention and the MLP are a layer each unless there is Mamba."""

import itertools
import re
from typing import Any

from reshard.forward.modules import PATTERN, Args
from reshard.layout import Layout


def letters(args: Args) -> str:
    return re.sub(r"\||/.*", "", args.get(PATTERN) or "")


def halves(args: Args) -> int:
    """How many of Megatron's layers make one of transformers'."""
    return 2 if re.fullmatch(r"([^ME-][E-])+", letters(args)) else 1


def counts(args: Args, layout: Layout) -> list[int]:
    """The layers of each stage: as saved, if the layout has those stages."""
    saved = [len(stage) for stage in args[PATTERN].partition("/")[0].split("|")]
    if layout.pipeline_layout is None and len(saved) == layout.pp * layout.vpp:
        return saved
    return [len(stage.layers) for stage in layout.stages(sum(saved), (layout.pipeline_layout or "").count("m"))]


def run_counts(args: Args, layout: Layout) -> list[int]:
    """The check runs both halves of a layer on one rank, so a stage that ends between them takes the second too."""
    ends = [0, *(end + -end % halves(args) for end in itertools.accumulate(counts(args, layout)))]
    return [end - start for start, end in itertools.pairwise(ends)]


def model_options(args: Args, layout: Layout, spec: Any) -> dict[str, Any]:
    rest = iter(letters(args))
    stages = ("".join(itertools.islice(rest, count)) for count in run_counts(args, layout))
    return {"hybrid_stack_spec": spec, PATTERN: "|".join(stages)}


def mtp_options(args: Args, spec: Any, count: int) -> dict[str, Any]:
    return {
        "spec": spec.submodules.mtp_block_spec,
        "mtp_layer_pattern": args[PATTERN].split("/")[-1],
        "mtp_num_depths": count,
        "hybrid_submodules": spec.submodules,
    }
