"""reshard.average"""

import os
from collections.abc import Sequence
from typing import Unpack

from reshard.api.convert import Job, run
from reshard.api.options import ConvertOptions, Weights, parse
from reshard.api.results import Conversion
from reshard.errors import InputError
from reshard.sources.open import Location


def average(
    srcs: Sequence[Location],
    dst: Location,
    to: str,
    *,
    weights: Weights = None,
    verify: str = "bytes",
    overwrite: bool = False,
    report: Location | None = None,
    **options: Unpack[ConvertOptions],
) -> Conversion:
    """Write the weighted mean of these checkpoints to `dst`. The first gives the config and the tokenizer."""
    if isinstance(srcs, str | os.PathLike) or len(srcs) < 2:
        raise InputError("An average needs two sources or more, and then the target.")
    return run(Job(dst, to, verify, "fp32", None, overwrite, report), parse(srcs, options, ConvertOptions, weights))
