"""Record what the reshard on the import path does:  python -m tests.released.record hashes|stored"""

import contextlib
import itertools
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import reshard
from reshard.storage.local import LocalStore
from tests.released import cases


def hashes(folder):
    found = cases.recorded("hashes")
    for source, group in found.items():
        root = cases.prepare(source, folder)
        for number, case in enumerate(group):
            case["files"] = cases.convert(case["options"], root, folder / f"{source}-{number}")
    return found


def stored(folder):
    stops = {
        "moving": ("write_part", lambda count, path: count >= 4),
        "moving-unchecked": ("write_part", lambda count, path: count >= 2),
        "reading-back": ("put", lambda count, path: path.endswith("/config.json")),
        "publishing": ("put", lambda count, path: path.startswith("latest_")),
    }
    path = cases.HERE / cases.ARCHIVES[reshard.__version__]
    with contextlib.chdir(folder), tarfile.open(path, "x:xz") as archive:  # a release's record never changes
        for name, options in (cases.FINISHED | cases.INTERRUPTED).items():
            source = cases.seeded("llama" if name in cases.FINISHED else "llama_wide", cases.CWD / "source")
            with _failing(*stops[name]) if name in stops else contextlib.nullcontext():
                reshard.convert(source, name, **options, executor="local")
            archive.add(name)
            shutil.rmtree(source)


@contextlib.contextmanager
def _failing(method, when):
    real, counts = getattr(LocalStore, method), itertools.count()

    def hooked(store, path, *arguments):
        if when(next(counts), path):
            raise reshard.StorageError("Full.")
        return real(store, path, *arguments)

    with mock.patch.object(LocalStore, method, hooked), contextlib.suppress(reshard.StorageError):
        yield
        raise AssertionError("the conversion was not interrupted")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if record := {"hashes": hashes, "stored": stored}[sys.argv[1]](Path(scratch)):
            (cases.HERE / f"{sys.argv[1]}.json").write_text(json.dumps(record, indent=1) + "\n")
