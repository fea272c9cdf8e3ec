"""megatron-core's HybridModel, in which attention and the MLP are a layer each unless there is Mamba."""

import itertools
import math
import re
from typing import Any

from reshard.forward.arguments import PATTERN, Args
from reshard.layout import Layout


def letters(args: Args) -> str:
    """A letter for each of the decoder's layers, without the marks for stages and the MTP layers. Else empty."""
    return re.sub(r"\||/.*", "", args.get(PATTERN) or "")


def halves(args: Args) -> int:
    """How many of Megatron's layers make one of transformers'."""
    return 2 if re.fullmatch(r"([^ME-][E-])+", letters(args)) else 1


def counts(args: Args, layout: Layout) -> list[int]:
    """The layers of each stage: as saved, if the layout has those stages."""
    decoder, _, _ = args[PATTERN].partition("/")
    saved = [len(stage) for stage in decoder.split("|")]
    if layout.pipeline_layout is None and len(saved) == layout.pp * layout.vpp:
        return saved
    mtp_layers = (layout.pipeline_layout or "").count("m")
    return [len(stage.layers) for stage in layout.stages(sum(saved), mtp_layers)]


def run_counts(args: Args, layout: Layout) -> list[int]:
    """The layers of each stage as the check runs them.

    It runs both halves of a layer on one rank, so a stage that ends between them takes the second too.
    """
    together = halves(args)
    ends = [math.ceil(end / together) * together for end in itertools.accumulate(counts(args, layout))]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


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
