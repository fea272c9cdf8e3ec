"""A training run whose steps are opened one after another, from one listing of it."""

from collections.abc import Sequence

from reshard.checkpoint.side_files import SideFiles
from reshard.formats.megatron.folder import TRAIN_STATE
from reshard.formats.megatron.trackers import train_state_folder
from reshard.formats.nanotron import folder as nanotron
from reshard.formats.trainers.folder import step_number
from reshard.sources.folders import LINK, TRACKERS, Files, Found, beside, subfolders, tracked
from reshard.storage import Reader


class Run:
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
        """A step that the tracker names is one, even if its folder has gone."""
        steps = set(self.folders)
        if self.tracked is not None:
            steps.add(self.tracked)
        return sorted(steps)

    def is_past_tracker(self, step: int) -> bool:
        return self.tracked is not None and step > self.tracked and step in self.folders

    def may_be_unfinished(self, step: int) -> bool:
        """A tracker is written after the save, so what a step up to that one lacks has been lost."""
        if self.tracked is not None:
            return self.is_past_tracker(step)
        return step == max(self.folders) and step not in self._self_tracked

    def beside(self, weights: Found) -> SideFiles:
        """The side files above a step's weights. If those are the run's own, reading them again would list it again."""
        above = weights.store.url.rpartition("/")[0]
        unchanged = above == self._above and all(
            file.store.version(file.path) == file.info.version for file in self._side_files.origins()
        )
        if not (unchanged and self._side_files):
            self._side_files = beside(weights)
            self._above = above
        return self._side_files

    def _survey(self, files: Files) -> None:
        store = self.store
        prefix = ""
        if not _has_steps(files):  # torchtitan keeps its steps in a folder of their own
            inner = {name: held for name, held in subfolders(files).items() if _has_steps(held)}
            if len(inner) != 1:
                return
            [(name, files)] = inner.items()
            store = store.child(name)
            prefix = f"{name}/"
        folders = subfolders(files)
        for name, held in folders.items():
            if (step := step_number(name)) is None:
                continue
            self.folders.setdefault(step, []).append(prefix + name)
            if held.keys() & set(TRACKERS):
                self._self_tracked.add(step)
        named = [step_number(name.rstrip("/").rpartition("/")[2]) for name in _tracked_folders(store, files, folders)]
        self.tracked = max((step for step in named if step is not None), default=None)


class OneStep(Reader):
    """A run's folder, of which only one step is listed."""

    def __init__(self, run: Run, step: int) -> None:
        self.run = run
        self.folders: Sequence[str] = run.folders[step]
        self.url = run.store.url
        self.side = run.store.side
        self.remote = run.store.remote

    def files(self) -> Files:
        return {
            f"{folder}/{path}": info for folder in self.folders for path, info in self.child(folder).files().items()
        }

    def child(self, folder: str) -> Reader:
        return self.run.store.child(folder)

    def get(self, path: str) -> bytes | None:
        return self.run.store.get(path)

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        self.run.store.read_into(path, offset, buffer, version)


def _has_steps(files: Files) -> bool:
    return any(step_number(name) is not None for name in subfolders(files))


def _tracked_folders(store: Reader, files: Files, folders: dict[str, Files]) -> list[str]:
    """What each of the run's trackers says: a step's number, or its folder."""
    said = (tracked(store, files, [name]) for name in (*TRACKERS, nanotron.TRACKER))
    named = [tracker[1] for tracker in said if tracker]
    if TRAIN_STATE in files:
        named.append(train_state_folder(store, files[TRAIN_STATE].size))
    if linked := store.child(LINK).files():  # a listing of the run leaves out a link to one of its own folders
        named += [name for name, held in folders.items() if held == linked][:1]
    return named
