"""reshard.clean"""

import os
from typing import Unpack

from reshard.api.options import parse_keywords
from reshard.api.results import Cleaning
from reshard.options.keywords import CleanKeywords
from reshard.run.commit import publish
from reshard.sources.locations import Location, target_at
from reshard.storage import check_location


def clean(dst: Location, **options: Unpack[CleanKeywords]) -> Cleaning:
    """Remove an unfinished conversion and its open uploads. A job that is still running there stops."""
    dst_options = parse_keywords("clean", options).get("dst_options")
    check_location(os.fspath(dst))  # before any message repeats it
    target = target_at(dst, dst_options)
    return Cleaning(target.url, *publish.clean(target))
