"""The record, kept in the target, of a conversion that has not finished."""

import json
from collections.abc import Mapping
from typing import Any

from reshard.formats.detect import JOURNAL
from reshard.formats.side_files import json_object
from reshard.storage import Store

VERSION = 1
JOB = f"{JOURNAL}job.json"


def read(target: Store) -> dict[str, Any] | None:
    data = target.get(JOB)
    return None if data is None else json_object(data, target.name(JOB))


def write(target: Store, identity: Mapping[str, Any], files: list[str], uploads: Mapping[str, str]) -> None:
    record = {"format_version": VERSION, "identity": identity, "files": files, "uploads": uploads}
    target.put(JOB, json.dumps(record).encode())


def remove(target: Store) -> None:
    target.delete(JOB)
