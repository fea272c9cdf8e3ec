"""Open what the user named."""

import contextlib
import dataclasses
import functools
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from reshard.checkpoint.checkpoint import ADAPTER, SOURCE, TARGET, Checkpoint, Description, ReadOptions
from reshard.checkpoint.describe import describe
from reshard.checkpoint.inventory import DUMMY_HEADS_DROPPED
from reshard.checkpoint.links import SourceFolder
from reshard.checkpoint.outline import NoArchitectureError
from reshard.checkpoint.side_files import CONFIG, Carried, SideFiles
from reshard.config import ModelConfig
from reshard.edits.average import averaged
from reshard.edits.edits import Edits
from reshard.edits.fill import filled
from reshard.edits.lora import attach
from reshard.errors import InputError, memory_explained
from reshard.families.fields import MTP_KEY
from reshard.formats.hf.files import TWO_SAVES, listed_keys
from reshard.formats.hf.from_config import from_config
from reshard.formats.hf.keys import as_spelt
from reshard.formats.hf.read import described, mtp_layers
from reshard.formats.registry import FORMATS
from reshard.gaps import Gap
from reshard.gc import gc_paused
from reshard.sources import left_behind
from reshard.sources.detect import ConfigOnlyError, open_checkpoint
from reshard.sources.downloads import check_download, hub_warnings
from reshard.sources.runs import TrainingRun
from reshard.sources.unmerged import unmerged
from reshard.sources.unpublished import refuse_unpublished
from reshard.storage import FileInfo, Reader, Writer, open_store, open_writer
from reshard.storage.local import LocalStore

Location = str | os.PathLike[str]
StoreOptions = Mapping[str, Any] | None
Opener = Callable[[Reader, ReadOptions], Checkpoint]
_ON_THE_HUB = re.compile(r"(?:hf://|https://huggingface\.co/)(\w[\w.-]*/[\w.-]+)(?:@([^/]+))?/?(.*)", re.ASCII)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class SourceSpec:
    """A checkpoint as the user named it."""

    location: Location
    store_options: StoreOptions = None
    like: Location | None = None
    adapter: Location | None = None
    reading: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    edits: Edits = dataclasses.field(default_factory=Edits)
    fill_from: Location | None = None
    others: tuple[Location, ...] = ()  # to average it with
    weights: tuple[float, ...] = ()  # its own, then theirs

    @functools.cached_property
    def store(self) -> Reader:
        return store_at(self.location, self.store_options, SOURCE)

    def open(self, like: SideFiles | None = None) -> Checkpoint:
        """`like` stands in for --like, where that is not given."""
        checkpoint = self._open_all(like)
        _require_applicable(self.reading, [checkpoint])
        return checkpoint

    def _open_all(self, like: SideFiles | None = None) -> Checkpoint:
        checkpoint = self._open_one(like)
        if self.others:
            specs = (self.other(location, self.options_for(location)) for location in self.others)
            specs = (
                dataclasses.replace(s, fill_from=self.fill_from, adapter=self.adapter, reading=self.reading)
                for s in specs
            )
            sources = [checkpoint, *(spec._open_one(like, checkpoint.model.side_files) for spec in specs)]
            checkpoint = averaged(sources, self.weights)
            checkpoint.edits = {"weights": self.weights}
            checkpoint.gaps = [*checkpoint.gaps, *left_behind.unaveraged(sources)]
        return self.edits.apply(checkpoint)

    def _open_one(
        self, like: SideFiles | None, otherwise: SideFiles | None = None, reader: Opener = open_checkpoint
    ) -> Checkpoint:
        """`otherwise` is for a checkpoint that turns out to have no config."""
        store = self.store
        reading = self.reading
        base = None
        lent = SideFiles()
        if self.like is not None:
            lent = self.like_files()
            like = lent.without_unsorted(lent.unsorted)  # they are sorted apart from the source's own
        if self.fill_from is not None:
            wanted = ReadOptions(keep_mtp=reading.keep_mtp, refresh_mtp=True)
            base = SourceSpec(self.fill_from, self.options_for(self.fill_from), reading=wanted).open()
            reading = dataclasses.replace(reading, refresh_mtp=True, tower=False)
            otherwise = base.model.side_files
        with gc_paused(), memory_explained(f"reading the headers of {store.url}"):
            try:
                checkpoint = reader(store, dataclasses.replace(reading, like=like))
            except NoArchitectureError:
                if like or not otherwise:
                    raise
                checkpoint = reader(store, dataclasses.replace(reading, like=otherwise))
            checkpoint = left_behind.with_other_files(checkpoint, lent, reading.keep_mtp)
            if base:
                checkpoint = left_behind.after_fill(filled(checkpoint, base), checkpoint, base)
            if self.adapter is not None:
                checkpoint = attach(checkpoint, store_at(self.adapter, self.options_for(self.adapter), ADAPTER))
        checkpoint.gaps = [*checkpoint.gaps, *unmerged(checkpoint, store), *_two_formats(checkpoint)]
        _name_what_stays(checkpoint)
        keys: Callable[[], Collection[str]] = tuple
        if self.like is not None and not os.fspath(self.like).endswith(".json"):
            model = checkpoint.model
            folder = store_at(self.like, self.options_for(self.like), SOURCE)
            keys = functools.cache(lambda: listed_keys(folder))
            checkpoint.model = model._replace(family=as_spelt(model.family, model.arch, keys))
            checkpoint.like = self._open_like
            checkpoint.warnings += hub_warnings(folder, folder.files())
        if self.like is not None and like and reading.keep_mtp:
            checkpoint.warnings += _parts_left_out(checkpoint.model, like, keys)
        return checkpoint

    def like_files(self) -> SideFiles:
        assert self.like is not None
        return _side_files_at(self.like, self.options_for(self.like), carried=True)

    def _open_like(self) -> Checkpoint | None:
        assert self.like is not None
        with contextlib.suppress(ConfigOnlyError):
            reading = ReadOptions(keep_mtp=self.reading.keep_mtp)
            return SourceSpec(self.like, self.options_for(self.like), reading=reading).open()
        return None

    def open_for_plan(self) -> Checkpoint:
        """A config alone is enough."""
        if not os.fspath(self.location).endswith(".json"):
            with contextlib.suppress(ConfigOnlyError):
                return self.open()
        own = _side_files_at(self.location, self.store_options)
        if self.others or self.fill_from is not None:
            raise InputError(
                f"{self.store.url} has no weights, and a plan of an average or of --fill-from needs their headers."
            )
        if self.reading.iteration is not None:
            raise InputError(f"--iteration chooses a step of a run, and {self.store.url} is a config. Leave it out.")

        def as_configured(store: Reader, reading: ReadOptions) -> Checkpoint:
            return from_config(described(store, own.without_unsorted(own.unsorted), dict, reading), reading, store)

        checkpoint = self._open_one(None, reader=as_configured)
        _require_applicable(self.reading, [checkpoint])
        return self.edits.apply(checkpoint)

    def other(self, location: Location, store_options: StoreOptions) -> "SourceSpec":
        """The checkpoint that this one is compared with."""
        return SourceSpec(location, store_options, self.like, None, dataclasses.replace(self.reading, iteration=None))

    def options_for(self, other: Location) -> StoreOptions:
        return self.store_options if protocol(other) == protocol(self.location) else None


def store_at(location: Location, options: StoreOptions, side: str) -> Reader:
    """The store of a folder that is only read."""
    text = _location_text(location, side)
    if _HUB_ID.fullmatch(text) and not os.path.exists(text.split("/")[0]):
        text = f"hf://{text}"
    store = open_store(text, options)
    store.side = side
    if isinstance(store, LocalStore):
        return SourceFolder(store.url, store.url, side)
    return store


def target_at(location: Location, options: StoreOptions) -> Writer:
    """The store of the folder that a job writes."""
    text = _location_text(location, TARGET)
    if hub := _ON_THE_HUB.fullmatch(text):
        upload = ["hf", "upload", hub[1], "DIR", hub[3] or "."]
        if hub[2]:
            upload += ["--revision", hub[2]]
        raise InputError(f"reshard does not write to the Hub. Convert to a folder DIR, then run: {shlex.join(upload)}")
    target = open_writer(text, options)
    target.side = TARGET
    return target


def _location_text(location: Location, side: str) -> str:
    text = os.fspath(location)
    if not text.strip():
        raise InputError(f"The {side} path is empty. Give a folder or a URL.")
    return text


def _require_applicable(reading: ReadOptions, checkpoints: Sequence[Checkpoint]) -> None:
    """Refuse an option that none of the checkpoints that were read with it has a use for."""
    if reading.drop_dummy_heads and not any(DUMMY_HEADS_DROPPED in one.dropped for one in checkpoints):
        where = " or ".join(one.store.url for one in checkpoints)
        raise InputError(
            f"--drop-dummy-heads is for a vision tower that Megatron has padded with heads, and there is none in "
            f"{where}. Leave it out."
        )


def _two_formats(checkpoint: Checkpoint) -> list[Gap]:
    """Megatron, for one, prefers rank files to a torch_dist save in the same folder."""
    others = [
        name
        for name, format in FORMATS.items()
        if format.write and name != checkpoint.format
        if format.detect(checkpoint.files)
    ]
    if not others:
        return []
    sentence = (
        f"{checkpoint.store.url} holds two saves, and either may be the newer: the one in the format "
        f"{checkpoint.format} would be read, and not that in {others[0]}. Move one away."
    )
    return [Gap(TWO_SAVES, sentence)]


def _parts_left_out(model: Description, like: SideFiles, keys: Callable[[], Collection[str]]) -> list[str]:
    """Many configs declare MTP layers that their release lacks, so the keys of --like decide where it has any."""
    if not model.family_name or "mtp.proj" not in model.family.names or not (config := like.config()):
        return []
    declared = model.family.read(config).mtp_layers
    if max(declared, 1) <= model.arch.mtp_layers:
        return []
    stated = config.get(MTP_KEY) or ModelConfig(config).language.get(MTP_KEY)
    count = mtp_layers(model, keys()) if keys() else declared * bool(stated)
    left = count - model.arch.mtp_layers
    note = f"--like has {left} MTP layer{'s' * (left > 1)} that the source lacks. For that, give it as --fill-from."
    return [note] * (left > 0)


def _name_what_stays(checkpoint: Checkpoint) -> None:
    """List the files that are not carried, under their rules."""
    packed = not checkpoint.overlays and checkpoint.quantised
    left = checkpoint.model.side_files.left(checkpoint.model.config if packed else {})
    checkpoint.dropped |= left
    model = checkpoint.model
    checkpoint.model = model._replace(gaps=(*model.gaps, *left_behind.linked_config(model.side_files)))


def open_pair(a: SourceSpec, b: SourceSpec) -> tuple[Checkpoint, Checkpoint]:
    """Two checkpoints of one model. One that does not record its architecture takes --like's, or the other's."""
    if a.reading.iteration is not None and not TrainingRun(a.store).steps and TrainingRun(b.store).steps:
        b = dataclasses.replace(b, reading=a.reading)
        a = dataclasses.replace(a, reading=dataclasses.replace(a.reading, iteration=None))
    opened: dict[int, Checkpoint] = {}
    for number, spec in enumerate((a, b)):
        try:
            opened[number] = dataclasses.replace(spec, like=None)._open_all()
        except NoArchitectureError:
            if spec.like is None and number == 1 and not opened:
                raise
    if a.like is not None and len(opened) == 2:
        _require_like_either(a.like_files(), opened[0], opened[1])
    for number, spec in enumerate((a, b)):
        if number not in opened:
            opened[number] = spec._open_all(opened[1 - number].model.side_files if 1 - number in opened else None)
    _require_applicable(a.reading, [opened[0], opened[1]])
    by_key = [one.model for one in opened.values() if one.model.arch.keyed and not one.model.arch.layers]
    if len(by_key) == 1 and by_key[0].formats:  # its tensors have no names in common with a family's
        raise InputError(by_key[0].formats.reason)
    return opened[0], dataclasses.replace(opened[1], name=TARGET)


def _require_like_either(like: SideFiles, first: Checkpoint, second: Checkpoint) -> None:
    """Neither needs --like, as when it is left from the command that converted them. It must still be their model."""
    if not (first.model.family_name and second.model.family_name):
        return
    try:
        describe(second.model.side_files.only([CONFIG]), like.only([CONFIG]))
    except InputError:
        describe(first.model.side_files.only([CONFIG]), like.only([CONFIG]))


def _side_files_at(location: Location, options: StoreOptions, carried: bool = False) -> SideFiles:
    """A model's folder, or one JSON file taken as its config. Files that will be `carried` must be whole."""
    text = os.fspath(location)
    if text.endswith(".json"):
        folder, _, name = text.rpartition("/")
        store = store_at(folder or ("/" if text.startswith("/") else "."), options, SOURCE)
        if isinstance(store, SourceFolder):
            store.given = store.name(name)  # the user named this very file, wherever it leads
        if (data := store.get(name)) is not None:
            return SideFiles.of_config(Carried(store, name, FileInfo(len(data), store.version(name) or "")), data)
    store = store_at(location, options, SOURCE)
    listed = store.files()
    refuse_unpublished(store, listed)
    if carried:
        check_download(store, listed, weights=False)
    files = SideFiles.among(store, listed)
    if CONFIG not in files:
        raise InputError(f"There is no config at {store.url}. Give a Hugging Face model's folder, or its {CONFIG}.")
    return files


def protocol(location: Location) -> str:
    scheme, is_url, _ = os.fspath(location).partition("://")
    return scheme if is_url else "file"
