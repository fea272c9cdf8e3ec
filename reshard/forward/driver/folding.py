"""Allow for an export that holds a run's muP factors in its weights. Needs no torch."""

import re

from reshard.forward.records import Precision, Run
from reshard.forward.request import MEGATRON, Side

# The weights that may take a factor, in either framework: the tables, the last norm, and what makes the queries.
takes_a_factor = re.compile(
    r"(embed_tokens|embeddings|lm_head|output_layer|(model|decoder)\.(final_\w*|norm\w*)|q_\w*proj|q_\w*norm|linear_qkv)"
    r"\.(weight|bias)"
).search


def is_folded(a: Side, b: Side) -> bool:
    """Whether one side is a run with factors, and the other a model that has no setting for them."""
    run, export = (a, b) if a.format in MEGATRON else (b, a)
    if run.format not in MEGATRON or export.format in MEGATRON:
        return False
    return _has_factors(run) and not _has_factors(export)


def watched(run: Run, side: Side) -> Run:
    """With tied tables the last norm takes the head's factor, so only the two together can be compared."""
    if side.megatron_args["untie_embeddings_and_output_weights"]:
        return run
    return run._replace(unwatched=("final_norm",))


def rounding(usual: Precision, export: Precision) -> Precision:
    """A product is rounded anew, even where both sides are stored alike."""
    return usual._replace(products=export.plain)


def _has_factors(side: Side) -> bool:
    return bool(side.megatron_args.get("use_mup") or side.megatron_args.get("softmax_scale"))
