"""Give a target that resumes a run the other files of its step, and name a gap for each kind that it cannot have."""

import dataclasses
import posixpath
import re
from collections.abc import Iterable, Mapping

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.links import leads_out
from reshard.checkpoint.run_files import KeptFiles, RestOfRun, RunFile, RunMove, StepFiles, in_a_copy
from reshard.checkpoint.side_files import LEFTOVER, LEFTOVERS, MANIFEST, Carried, SmallFile
from reshard.checkpoint.target import Target, WriteOptions
from reshard.errors import InputError, some
from reshard.formats.format import Format
from reshard.formats.registry import FORMATS
from reshard.gaps import Gap

NOT_CARRIED = "files of the run that the target cannot use"
# Further down, a hidden file can be a part of its folder, as the index of a distributed checkpoint is.
_PRIVATE = re.compile(r"\..*|.*/(\.DS_Store|\._.*|\.nfs.*)|(.*/)?__pycache__/.*", re.DOTALL)
_UNKNOWN = RunFile(".*", in_a_copy, "files that reshard does not know")


def with_rest_of_run(
    source: Checkpoint, target: Target, to: Format, writing: WriteOptions
) -> tuple[Checkpoint, Target]:
    """The target with the files that stay valid, and the source saying which do not."""
    if not source.training:
        return source, target
    rest = FORMATS[source.format].rest
    same_trainer = to.name == source.format or to.name in rest.also_in
    layout_change = rest.layout_change(source, writing) if same_trainer else ""
    move = RunMove(source, to.name, writing, same_trainer, layout_change)
    by_row, leftovers = _sorted(source, rest)
    carried: dict[str, SmallFile] = {}
    warnings: list[str] = []
    gaps = []
    left = {LEFTOVERS: leftovers}
    for row, files in by_row.items():
        try:
            kept = row.carry(move, files)
            carried |= _placed(kept, target)
        except InputError as error:
            gaps.append(Gap(row.gap, f"The target would lack {row.what}: {some(files)}. {error}"))
            kept = KeptFiles(left=NOT_CARRIED)
        warnings += kept.warnings
        if kept.left:
            left.setdefault(kept.left, []).extend(files)
    dropped = _dropped(source.dropped, left, by_row, carried.values())
    source = dataclasses.replace(source, dropped=dropped, gaps=source.gaps + gaps, warnings=source.warnings + warnings)
    return source, dataclasses.replace(target, small_files={**target.small_files, **carried})


def _sorted(source: Checkpoint, rest: RestOfRun) -> tuple[dict[RunFile, StepFiles], list[str]]:
    """The step's files by the row that decides for them, and those that are no part of the run."""
    inside = {path: Carried(source.store, path, info) for path, info in source.files.items()}
    of_the_model = {file.url for file in source.model.side_files.origins()}
    patterns = {row: re.compile(row.pattern, re.DOTALL) for row in rest.rows}
    by_row: dict[RunFile, dict[str, Carried]] = {}
    unknown = {}
    leftovers = []
    for path, file in sorted({**inside, **rest.beside(source)}.items()):
        row = next((row for row, pattern in patterns.items() if pattern.fullmatch(path)), None)
        if row is not None:
            by_row.setdefault(row, {})[path] = file
        elif file.url in of_the_model or file.path == MANIFEST:
            continue
        elif _PRIVATE.fullmatch(file.path) or LEFTOVER.fullmatch(file.path):
            leftovers.append(path)
        else:
            unknown[path] = file
    if unknown:
        for path in _paths_of_tensors(source):
            unknown.pop(path, None)
    if unknown:
        by_row[_UNKNOWN] = unknown
    return dict(by_row), leftovers


def _paths_of_tensors(source: Checkpoint) -> set[str]:
    paths = {replica.part.blob.path for replica in source.replicas}
    for tensor in source.stored.values():
        paths.update([blob.path for blob, _ in tensor.layout])
    return paths


def _placed(kept: KeptFiles, target: Target) -> dict[str, SmallFile]:
    """The files by their paths in the target. Raises an InputError with the cause alone."""
    if not kept.files:
        return {}
    own = {file.path for file in target.files} | target.every_small_file().keys() | {MANIFEST}
    placed = {}
    for name, file in kept.files.items():
        path = posixpath.normpath(posixpath.join(target.folder, name))
        if path.startswith("../"):
            raise InputError("They would lie outside the target.")
        if isinstance(file, Carried) and leads_out(file.store, file.path):
            raise InputError(f"{file.url} is a link that leads out of the source. Replace it with its file.")
        if any(place in own for place in (path, *_folders(path))) or any(one.startswith(f"{path}/") for one in own):
            raise InputError(f"The target needs the name {path!r} for a file of its own.")
        placed[path] = file
    return placed


def _folders(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def _dropped(
    before: Mapping[str, list[str]],
    left: Mapping[str, list[str]],
    decided: Mapping[RunFile, StepFiles],
    carried: Iterable[SmallFile],
) -> dict[str, list[str]]:
    """What each rule leaves behind. A reader lists some files as dropped, for a job that takes the weights alone."""
    paths = {path for files in decided.values() for path in files}
    # One that lies beside the config, in the folder above, was listed by its name there.
    paths |= {file.path for file in carried if isinstance(file, Carried)}
    dropped = {rule: [key for key in keys if key not in paths] for rule, keys in before.items()}
    for rule, names in left.items():
        dropped[rule] = list(dict.fromkeys([*dropped.get(rule, ()), *names]))
    return {rule: keys for rule, keys in dropped.items() if keys}
