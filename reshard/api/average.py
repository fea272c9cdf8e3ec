"""reshard.average"""

import os
from collections.abc import Sequence
from typing import Unpack

from reshard.api.convert import run
from reshard.api.options import parse
from reshard.api.results import Conversion
from reshard.errors import InputError
from reshard.options.table import AverageKeywords
from reshard.sources.locations import Location


def average(srcs: Sequence[Location], dst: Location, to: str, **options: Unpack[AverageKeywords]) -> Conversion:
    """Write the weighted mean of these checkpoints to `dst`. The first gives the config and the tokenizer."""
    if isinstance(srcs, str | os.PathLike) or len(srcs) < 2:
        raise InputError("An average needs two sources or more, and then the target.")
    return run(parse("average", srcs, {"to": to, **options}), dst)
