"""Tell, without reading them, that nobody has touched some files.

A stamp that differs proves nothing, since a copy or a chmod changes it too. The bytes then decide.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping

from reshard.storage import FileInfo


def stamp(files: Mapping[str, FileInfo], paths: Iterable[str]) -> str:
    """One stamp for those of these paths that are among the files."""
    stamps = {path: files[path].stamp for path in paths if path in files}
    return hashlib.sha256(json.dumps(stamps, sort_keys=True).encode()).hexdigest()[:32]
