"""A training run whose steps are opened one after another, from one listing of it."""

import contextlib
from collections.abc import Sequence

from reshard.checkpoint.side_files import SideFiles
from reshard.errors import InputError
from reshard.formats.format import Files
from reshard.formats.megatron.folder import TRAIN_STATE
from reshard.formats.megatron.trackers import train_state_folder
from reshard.formats.trainers.folder import step_number
from reshard.sources.locate import ListedFolder, beside, subfolders
from reshard.sources.trackers import LINK, TRACKERS, read_step
from reshard.storage import Reader


class TrainingRun:
    def __init__(self, store: Reader) -> None:
        self.store = store
        self.folders: dict[int, list[str]] = {}  # of each step, finished or not
        self.tracked: int | None = None  # the last step that a tracker vouches for
        self._self_tracked: set[int] = set()  # steps that have a tracker of their own, as DeepSpeed's under a Trainer
        self._above = ""  # the folder whose side files were last read
        self._side_files = SideFiles()
        self._survey(store.files())

    @property
    def steps(self) -> list[int]:
        """Its steps in order. One that the tracker names counts, even if its folder has gone."""
        steps = set(self.folders)
        if self.tracked is not None:
            steps.add(self.tracked)
        return sorted(steps)

    def require_steps(self) -> None:
        if not self.folders:
            raise InputError(f"{self.store.url} has no folders of iterations. Give the folder of the whole run.")

    def is_past_tracker(self, step: int) -> bool:
        return self.tracked is not None and step > self.tracked and step in self.folders

    def may_be_unfinished(self, step: int) -> bool:
        """Whether it may still be being saved. A tracker comes after the save, so what earlier steps lack is lost."""
        if self.tracked is not None:
            return self.is_past_tracker(step)
        return step == max(self.folders) and step not in self._self_tracked

    def beside(self, weights: ListedFolder) -> SideFiles:
        """The side files above a step's weights. If those are the run's own, reading them again would list it again."""
        above = weights.store.url.rpartition("/")[0]
        if above != self._above or not self._side_files or _have_changed(self._side_files):
            self._side_files = beside(weights)
            self._above = above
        return self._side_files

    def _survey(self, files: Files) -> None:
        store = self.store
        prefix = ""
        if not _has_steps(files):  # torchtitan keeps its steps in a folder of their own
            with_steps = {name: inside for name, inside in subfolders(files).items() if _has_steps(inside)}
            if len(with_steps) != 1:
                return
            [(name, files)] = with_steps.items()
            store = store.child(name)
            prefix = f"{name}/"
        folders = subfolders(files)
        for name, inside in folders.items():
            step = step_number(name)
            if step is None:
                continue
            self.folders.setdefault(step, []).append(prefix + name)
            if inside.keys() & set(TRACKERS):
                self._self_tracked.add(step)
        self.tracked = _last_tracked_step(store, files, folders)


class OneStep(Reader):
    """A run's folder, of which only one step is listed."""

    def __init__(self, run: TrainingRun, step: int) -> None:
        self.run = run
        self.folders: Sequence[str] = run.folders[step]
        self.url = run.store.url
        self.side = run.store.side
        self.remote = run.store.remote

    def files(self) -> Files:
        files = {}
        for folder in self.folders:
            for path, info in self.child(folder).files().items():
                files[f"{folder}/{path}"] = info
        return files

    def child(self, folder: str) -> Reader:
        return self.run.store.child(folder)

    def get(self, path: str) -> bytes | None:
        return self.run.store.get(path)

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        self.run.store.read_into(path, offset, buffer, version)


def _have_changed(side_files: SideFiles) -> bool:
    return any(file.store.version(file.path) != file.info.version for file in side_files.origins())


def _has_steps(files: Files) -> bool:
    return any(step_number(name) is not None for name in subfolders(files))


def _last_tracked_step(store: Reader, files: Files, folders: dict[str, Files]) -> int | None:
    """The highest step that any of the run's trackers names."""
    named = []
    for tracker in files.keys() & set(TRACKERS):
        with contextlib.suppress(InputError):  # one that is being written vouches for nothing
            named.append(read_step(store, files, tracker).folder)
    if TRAIN_STATE in files:
        named.append(train_state_folder(store, files[TRAIN_STATE].size))
    linked = store.child(LINK).files()  # a listing of the run leaves out a link to one of its own folders
    named += [name for name, inside in folders.items() if inside == linked]
    steps = (step_number(path.rstrip("/").rpartition("/")[2]) for path in named)
    return max((step for step in steps if step is not None), default=None)
