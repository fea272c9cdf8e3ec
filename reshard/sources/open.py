"""Open the source that the user named, and make the job's edits."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from reshard import gap_names
from reshard.checkpoint.checkpoint import ADAPTER, SOURCE, Checkpoint, ReadOptions
from reshard.checkpoint.guess import as_file
from reshard.checkpoint.inventory import DUMMY_HEADS_DROPPED
from reshard.checkpoint.outline import NoArchitectureError
from reshard.checkpoint.side_files import SideFiles
from reshard.edits.average import averaged
from reshard.edits.edits import WEIGHTS, Edit, applied
from reshard.edits.fill import filled, require_filled
from reshard.errors import InputError, memory_explained
from reshard.families.family import Guess
from reshard.formats.megatron.optimizer.elsewhere import with_state_elsewhere
from reshard.formats.registry import formats_of
from reshard.gaps import Gap
from reshard.gc import gc_paused
from reshard.sources import left_behind
from reshard.sources.adapter import with_adapter_in
from reshard.sources.configured import as_configured
from reshard.sources.detect import ConfigOnlyError, open_checkpoint
from reshard.sources.like import Release
from reshard.sources.locations import Location, StoreOptions, names_a_config, protocol, side_files_at, store_at
from reshard.sources.unmerged import unmerged
from reshard.storage import Reader

Opener = Callable[["SourceSpec", ReadOptions], Checkpoint]


def _as_saved(source: "SourceSpec", reading: ReadOptions) -> Checkpoint:
    return open_checkpoint(source.store, reading)


def _as_saved_or_configured(source: "SourceSpec", reading: ReadOptions, with_state: bool) -> Checkpoint:
    if not names_a_config(source.location):
        with contextlib.suppress(ConfigOnlyError):
            return open_checkpoint(source.store, reading)
    side_files = side_files_at(source.location, source.store_options)
    return as_configured(source.store, side_files, reading, with_state, to_fill=source.fill_from is not None)


@dataclasses.dataclass(frozen=True)
class SourceSpec:
    """A checkpoint as the user named it."""

    location: Location
    store_options: StoreOptions = None
    like: Location | None = None
    adapter: Location | None = None
    reading: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    edits: tuple[Edit, ...] = ()  # those of the table of options
    fill_from: Location | None = None
    others: tuple[Location, ...] = ()  # to average it with
    other_steps: tuple[int | None, ...] = ()  # of each of those
    weights: tuple[float, ...] = ()  # its share of that average, and then theirs
    guess: Guess | None = None  # what --family has found

    @functools.cached_property
    def store(self) -> Reader:
        return store_at(self.location, self.store_options, SOURCE)

    @functools.cached_property
    def release(self) -> Release | None:
        if self.like is None:
            return None
        return Release(self.like, self.options_for(self.like))

    def open(self, opener: Opener = _as_saved) -> Checkpoint:
        checkpoint = self.edited(opener=opener)
        require_applicable(self.reading, [checkpoint])
        return checkpoint

    def open_for_plan(self, with_state: bool = False) -> Checkpoint:
        """Open it for a command that reads no weight, where a config can stand for any of the job's models.

        `with_state` takes such a source to hold Adam's state.
        """
        return self.open(functools.partial(_as_saved_or_configured, with_state=with_state))

    def edited(self, like: SideFiles | None = None, opener: Opener = _as_saved) -> Checkpoint:
        """The checkpoint after all of the job's edits. `like` stands in for --like, where that is not given."""
        with gc_paused(), memory_explained(f"reading the headers of {self.store.url}"):
            checkpoint, edits = self._read(opener, like)
            if self.others:
                edits.append(functools.partial(self._averaged, opener=opener, like=like))
            edits += self.edits
            edits.append(require_filled)
            return applied(checkpoint, edits)

    def other(self, location: Location, store_options: StoreOptions) -> "SourceSpec":
        """The checkpoint that this one is compared with."""
        return SourceSpec(location, store_options, self.like, reading=dataclasses.replace(self.reading, iteration=None))

    def options_for(self, other: Location) -> StoreOptions:
        return self.store_options if protocol(other) == protocol(self.location) else None

    def _read(
        self, opener: Opener, like: SideFiles | None, fallback: SideFiles | None = None
    ) -> tuple[Checkpoint, list[Edit]]:
        """The checkpoint as it was saved, and the edits that each source of an average gets by itself.

        `fallback` describes a checkpoint that turns out to have no config.
        """
        if self.release:
            lent = self.release.side_files
            like = lent.without_unsorted(lent.unsorted)  # they are sorted apart from the source's own
        if self.guess:
            like = (like or SideFiles()) | as_file(self.guess)
        reading = dataclasses.replace(self.reading, like=like)
        base = self._open_fill_base(opener)
        if base:
            reading = dataclasses.replace(reading, refresh_mtp=True, tower=False)
            fallback = base.model.side_files
        try:
            checkpoint = opener(self, reading)
        except NoArchitectureError:
            if like or not fallback:
                raise
            checkpoint = opener(self, dataclasses.replace(reading, like=fallback))
        return checkpoint, self._edits_of_each_source(base)

    def _edits_of_each_source(self, base: Checkpoint | None) -> list[Edit]:
        lent = self.release.side_files if self.release else SideFiles()
        edits: list[Edit] = [functools.partial(left_behind.with_other_files, like=lent, keep_mtp=self.reading.keep_mtp)]
        edits.append(with_state_elsewhere)
        if base:
            edits.append(functools.partial(_filled, base=base))
        if self.adapter is not None:
            adapter = store_at(self.adapter, self.options_for(self.adapter), ADAPTER)
            edits.append(functools.partial(with_adapter_in, store=adapter, keep_mtp=self.reading.keep_mtp))
        edits.append(self._naming_what_stays)
        if self.release:
            edits += [self.release.lend_spelling, self._with_release_weights]
            if self.reading.keep_mtp:
                edits.append(self.release.warn_of_mtp_layers)
        return edits

    def _open_fill_base(self, opener: Opener) -> Checkpoint | None:
        if self.fill_from is None:
            return None
        asked = self.reading
        reading = ReadOptions(keep_mtp=asked.keep_mtp, refresh_mtp=True, drop_dummy_heads=asked.drop_dummy_heads)
        return SourceSpec(self.fill_from, self.options_for(self.fill_from), reading=reading).edited(opener=opener)

    def _naming_what_stays(self, checkpoint: Checkpoint) -> Checkpoint:
        """List the files that are not carried under their rules, and add a gap for each that may be the one meant."""
        model = checkpoint.model
        keeps_quantisation = checkpoint.quantised and not checkpoint.overlays
        left = model.side_files.left(model.config if keeps_quantisation else {})
        return dataclasses.replace(
            checkpoint,
            model=model._replace(gaps=(*model.gaps, *left_behind.linked_config(model.side_files))),
            dropped=checkpoint.dropped | left,
            gaps=[*checkpoint.gaps, *unmerged(checkpoint, self.store), *_two_formats(checkpoint)],
        )

    def _with_release_weights(self, checkpoint: Checkpoint) -> Checkpoint:
        """Let the checkpoint open the weights of --like, which only `--dtype like` needs."""
        release = self.release
        if release is None or release.folder is None:
            return checkpoint
        spec = SourceSpec(release.location, release.store_options, reading=ReadOptions(keep_mtp=self.reading.keep_mtp))
        return dataclasses.replace(checkpoint, like=functools.partial(_open_if_it_has_weights, spec))

    def _averaged(self, first: Checkpoint, opener: Opener, like: SideFiles | None) -> Checkpoint:
        sources = [first]
        for location, step in zip(self.others, self.other_steps, strict=True):
            options = self.options_for(location)
            reading = dataclasses.replace(self.reading, iteration=step)
            spec = dataclasses.replace(self, location=location, store_options=options, reading=reading)
            with memory_explained(f"reading the headers of {spec.store.url}"):
                sources.append(applied(*spec._read(opener, like, first.model.side_files)))
        mean = averaged(sources, self.weights)
        gaps = [*mean.gaps, *left_behind.unaveraged(sources)]
        return dataclasses.replace(mean, edits={WEIGHTS: self.weights}, gaps=gaps)


def require_applicable(reading: ReadOptions, checkpoints: Sequence[Checkpoint]) -> None:
    """Refuse an option that none of the checkpoints that were read with it has a use for."""
    if reading.drop_dummy_heads and not any(map(_may_have_dummy_heads, checkpoints)):
        where = " or ".join(one.store.url for one in checkpoints)
        raise InputError(
            f"--drop-dummy-heads is for a vision tower that Megatron has padded with heads, and there is none in "
            f"{where}. Leave it out."
        )


def _may_have_dummy_heads(checkpoint: Checkpoint) -> bool:
    if not checkpoint.files:  # a config does not say how its tower will be saved
        return bool(checkpoint.model.arch.vision)
    return DUMMY_HEADS_DROPPED in checkpoint.dropped


def _filled(source: Checkpoint, base: Checkpoint) -> Checkpoint:
    return left_behind.after_fill(filled(source, base), source, base)


def _open_if_it_has_weights(spec: SourceSpec) -> Checkpoint | None:
    try:
        return spec.open()
    except ConfigOnlyError:
        return None


def _two_formats(checkpoint: Checkpoint) -> list[Gap]:
    """Megatron, for one, prefers rank files to a torch_dist save in the same folder."""
    for format in formats_of(checkpoint.files):
        if format.write and format.name != checkpoint.format:
            sentence = (
                f"{checkpoint.store.url} holds two saves, and either may be the newer: the one in the format "
                f"{checkpoint.format} would be read, and not that in {format.name}. Move one away."
            )
            return [Gap(gap_names.TWO_SAVES, sentence)]
    return []
