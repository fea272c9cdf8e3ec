"""reshard.clean"""

import os

from reshard.api.results import Cleaning
from reshard.run.commit import publish
from reshard.sources.open import Location, StoreOptions, target_at
from reshard.storage import check_location


def clean(dst: Location, *, dst_options: StoreOptions = None) -> Cleaning:
    """Remove an unfinished conversion and its open uploads. A job that is still running there stops."""
    check_location(os.fspath(dst))  # before any message repeats it
    target = target_at(dst, dst_options)
    return Cleaning(target.url, *publish.clean(target))
