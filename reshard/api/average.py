"""reshard.average"""

from collections.abc import Sequence
from typing import Unpack

from reshard.api.convert import run
from reshard.api.options import parse
from reshard.api.results import Conversion
from reshard.options.keywords import AverageKeywords
from reshard.sources.locations import Location


def average(
    srcs: Location | Sequence[Location], dst: Location, to: str, **options: Unpack[AverageKeywords]
) -> Conversion:
    """Write the weighted mean of these checkpoints, or of a run's iterations, to `dst`.

    The first gives the config and the tokenizer.
    """
    return run(parse("average", srcs, {"to": to, **options}), dst)
