"""The ways that configs spell things. A family lists those that it uses.

Defaults are those of transformers' config classes. Configs are written in version 4's spelling, which 5 reads too.
"""

from reshard.families.fields.layer_kinds import (
    EVERY_LAYER_SPARSE,
    SPARSE_STEP,
    dense_first,
    marked_layers,
    sparse_layers,
    window,
)
from reshard.families.fields.plain import (
    MAX_COUNT,
    REQUIRED,
    assumed,
    cap,
    count,
    derived,
    fixed,
    for_images,
    ignored,
    key,
    keys,
    nullable,
    only,
)
from reshard.families.fields.positions import rope, rope_by_kind
from reshard.families.fields.shapes import (
    CLASSIFIER,
    HEAD_BIAS,
    MTP_KEY,
    TOKEN_CLASSIFIER,
    attention_bias,
    heads,
    shared_experts,
    sizes,
    uniform_experts,
)

__all__ = [
    "CLASSIFIER",
    "EVERY_LAYER_SPARSE",
    "HEAD_BIAS",
    "MAX_COUNT",
    "MTP_KEY",
    "REQUIRED",
    "SPARSE_STEP",
    "TOKEN_CLASSIFIER",
    "assumed",
    "attention_bias",
    "cap",
    "count",
    "dense_first",
    "derived",
    "fixed",
    "for_images",
    "heads",
    "ignored",
    "key",
    "keys",
    "marked_layers",
    "nullable",
    "only",
    "rope",
    "rope_by_kind",
    "shared_experts",
    "sizes",
    "sparse_layers",
    "uniform_experts",
    "window",
]
