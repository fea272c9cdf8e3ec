"""The files that a trainer's ranks write, one each."""

from reshard.errors import UnfinishedError
from reshard.formats.format import Files
from reshard.storage import Reader


def require_ranks(store: Reader, files: Files, paths: list[str]) -> list[str]:
    """These paths, once each is known to be there."""
    missing = [path for path in paths if path not in files]
    if not missing:
        return paths
    more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
    raise UnfinishedError(f"{store.name(missing[0])} is missing{more}. Copy the files of all {len(paths)} ranks.")
