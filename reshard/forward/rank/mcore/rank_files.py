"""The mp_rank files of a Megatron checkpoint: their paths, and their entries, read as data."""

import re
from collections.abc import Collection
from typing import NamedTuple

from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.forward.rank.tensors import list_files
from reshard.forward.request import Side
from reshard.storage.parallel import for_each

Entries = dict[str, Blob | None]  # of one file, by 'chunk/name'. What is not a tensor is None


class Seat(NamedTuple):
    """A saved rank's place in its pipeline stage."""

    tp: int
    ep: int
    etp: int


class MpRankFiles:
    """Opens each file once, when it is first asked for."""

    def __init__(self, side: Side, beside: "MpRankFiles | None" = None) -> None:
        """`beside` serves another part of the model. The files that it has opened are not read again."""
        self._store = side.store
        self._saved = side.layout
        self._listed = list_files(side.store)
        self._opened: dict[str, Entries] = dict(beside._opened) if beside else {}

    def __contains__(self, path: str) -> bool:
        return path in self._listed

    def path(self, seat: Seat, pp: int) -> str:
        folder = f"mp_rank_{seat.tp:02d}"
        if self._saved.pp > 1:
            folder += f"_{pp:03d}"
        if self._saved.ep > 1:
            folder += f"_{seat.ep:03d}"
        return f"{folder}/model_optim_rng.pt"

    def chunk(self, vpp: int) -> str:
        """What comes before the names of a virtual stage's weights, in a file's entries."""
        return f"model{vpp}/" if self._saved.vpp > 1 else "model/"

    def entries(self, path: str) -> Entries:
        """A file's entries. A missing file has none."""
        if path not in self._opened:
            self._opened[path] = self._read_entries(path) if path in self else {}
        return self._opened[path]

    def open_all(self, paths: Collection[str]) -> None:
        """Read these files' entries at once, where the store gains by that."""
        for_each(self._store, self.entries, paths)

    def labels(self) -> set[str]:
        """The file and the name of each tensor in the files opened so far, but for _extra_state."""
        labels = set()
        for path, entries in self._opened.items():
            labels |= {f"{path}:{name}" for name, blob in entries.items() if blob and not name.endswith("_extra_state")}
        return labels

    def lack(self, path: str, names: str) -> str:
        """The sentence for names that were not found in a file."""
        return f"{path} lacks {names}." if path in self else f"{path} is missing."

    def _read_entries(self, path: str) -> Entries:
        archive = torchzip.read_archive(self._store, path, self._listed[path])
        entries = {}
        for chunk, state in unpickle.fields(archive.value).items():
            if re.fullmatch(r"model\d*", str(chunk)):
                for name, value in unpickle.fields(state).items():
                    entries[f"{chunk}/{name}"] = archive.blob(value) if isinstance(value, unpickle.Tensor) else None
        if any(name.endswith("/language_model") for name in entries):
            raise InputError(
                f"{self._store.name(path)} holds a model from before megatron-core, which megatron-core "
                "cannot run. Convert it, and check the result against the Hugging Face original."
            )
        return entries
