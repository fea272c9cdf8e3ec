"""Settle a folder's unsorted files: which go with the model, and which of the others would be missed."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.links import is_same_place, leads_out
from reshard.checkpoint.side_files import CONFIG, WEIGHTS, Carried, SideFiles, is_hidden
from reshard.containers.shard_index import BIN_INDEX, INDEX
from reshard.errors import some
from reshard.formats.hf.files import BIN_SHARD, FORMAT, OF_MTP, indexed_files, two_saves
from reshard.gaps import Gap
from reshard.sources import other_weights
from reshard.sources.downloads import hub_warnings
from reshard.sources.other_weights import CARRIED, COPIES, OTHER_SAVE, SHARD, TRAINER_STATE, top_folder

LINKED = "links that lead out of the source"
MTP_FILES = "files of MTP layers, which --mtp drop leaves"
_PART = 8 << 20
_READ_BY_LOADERS = re.compile(
    r".*\.(json|jinja|py|ya?ml|tiktoken|spm|bpe|codes|npy|npz|pkl|model(\.v\w+)?)|(.*/)?(vocab|merges|dict)[^/]*"
    r"|(.*/)?[^/]*token[^/]*"
)


class Settled(NamedTuple):
    """What becomes of one folder's unsorted files."""

    carried: dict[str, Carried]
    left: dict[str, str]  # the rule for each
    gaps: list[Gap]
    warnings: list[str]


def with_other_files(checkpoint: Checkpoint, like: SideFiles, keep_mtp: bool) -> Checkpoint:
    """The checkpoint with its unsorted files settled, and those of --like. Its own further weights win."""
    model = checkpoint.model
    is_hf = checkpoint.format == FORMAT
    unsorted = model.side_files.unsorted if is_hf else _beside_a_trainers_weights(checkpoint)
    not_replaced = {name: file for name, file in unsorted.items() if not _is_given(name, file, like)}
    of_source = settle(not_replaced, model, rivals=is_hf)
    taken = {top_folder(name) for name in of_source.carried}
    of_like = settle(
        {name: file for name, file in beyond_the_model(like).items() if top_folder(name) not in taken}, model
    )

    carried = of_like.carried | of_source.carried
    left = of_like.left | of_source.left
    if not is_hf:  # that rule covers the files that were read, and a trainer's format lists its own state
        left = {name: rule for name, rule in left.items() if rule != TRAINER_STATE}
    if not keep_mtp:
        for name in filter(OF_MTP.fullmatch, list(carried)):
            del carried[name]
            left[name] = MTP_FILES

    warnings = [*checkpoint.warnings, *of_source.warnings, *of_like.warnings]
    borrowed = [name for name in of_like.carried if name in carried and WEIGHTS.fullmatch(name)]
    if borrowed:
        warnings.append(f"The source has no {some(borrowed)}, so the target gets that of --like, as it is.")
    files = model.side_files.sorted_as(carried, left)
    model = model._replace(side_files=files, gaps=(*model.gaps, *of_source.gaps, *of_like.gaps))
    return dataclasses.replace(checkpoint, model=model, warnings=warnings)


def _is_given(name: str, file: Carried, like: SideFiles) -> bool:
    """Whether --like has a file that replaces this one, or has the very file that this is a link to."""
    if name in like:
        return True
    return name in like.unsorted and is_same_place(like.unsorted[name].url, file.url)


def after_fill(made: Checkpoint, source: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Keep the source's further weights. Whatever the base has given, its gaps come along."""
    streamed = source.model.side_files.streamed
    gaps = [gap for gap in base.all_gaps if gap.name == gap_names.TWO_SAVES]
    configs = made.model.side_files.only([CONFIG]).origins()
    if configs == base.model.side_files.only([CONFIG]).origins():  # the side files are then the base's
        streamed = base.model.side_files.streamed | streamed
        gaps += [gap for gap in base.all_gaps if gap.name == gap_names.LINKED_FILES]
    files = made.model.side_files.sorted_as(streamed, {})
    model = made.model._replace(side_files=files)
    warnings = [*made.warnings, *hub_warnings(base.store, base.files)]
    return dataclasses.replace(made, model=model, gaps=[*made.gaps, *gaps], warnings=warnings)


def unaveraged(sources: Sequence[Checkpoint]) -> list[Gap]:
    """A gap, if the sources' further weights differ. The first's are copied, which is the mean only if all agree."""
    first, *others = (source.model.side_files.streamed for source in sources)
    differing = []
    for name in sorted(set(first).union(*others)):
        if WEIGHTS.fullmatch(name) and not all(_same_bytes(first.get(name), other.get(name)) for other in others):
            differing.append(name)
    if not differing:
        return []
    sentence = f"The sources differ in {some(differing)}, which reshard cannot average. The first's would be kept."
    return [Gap(gap_names.UNAVERAGED_WEIGHTS, sentence)]


def _same_bytes(one: Carried | None, other: Carried | None) -> bool:
    if one is None or other is None or len(one) != len(other):
        return False
    if is_same_place(one.url, other.url):
        return True
    for offset in range(0, len(one), _PART):
        size = min(_PART, len(one) - offset)
        if _read_part(one, offset, size) != _read_part(other, offset, size):
            return False
    return True


def _read_part(file: Carried, offset: int, size: int) -> bytearray:
    return file.store.read(file.path, offset, size, file.info.version)


def _beside_a_trainers_weights(checkpoint: Checkpoint) -> dict[str, Carried]:
    """The unsorted files of a trainer's save. They may lie in the folder above, of which its weights are no part."""
    store = checkpoint.store
    unsorted = {}
    for path, info in checkpoint.files.items():
        if path.endswith(".safetensors") and "/" not in path and not is_hidden(path):
            unsorted[path] = Carried(store, path, info)
    for name, file in beyond_the_model(checkpoint.model.side_files).items():
        if file.store.url == store.url or not file.url.startswith(f"{store.url}/"):
            unsorted[name] = file
    return unsorted


def settle(files: Mapping[str, Carried], model: Description, rivals: bool = False) -> Settled:
    """Decide which of a folder's unsorted files go to the target.

    With `rivals`, the weights that were read lie among these files, so another save there could be the one meant.
    """
    carried = {}
    left = {}
    for name, rule in other_weights.rules(files, model).items():
        if rule == OTHER_SAVE and not rivals:
            left[name] = COPIES
        elif rule != CARRIED:
            left[name] = rule
        elif leads_out(files[name].store, files[name].path):
            left[name] = LINKED
        else:
            carried[name] = files[name]
    settled = Settled(carried, left, gaps=[], warnings=[])
    other_saves = [files[name] for name, rule in left.items() if rule == OTHER_SAVE]
    if other_saves:
        settled.gaps.append(two_saves(other_saves[0].store.url, (file.path for file in other_saves)))
    links = [files[name] for name, rule in left.items() if rule == LINKED]
    needed = [file for file in links if _READ_BY_LOADERS.fullmatch(file.path) or WEIGHTS.fullmatch(file.path)]
    if needed:
        sentence = f"{_unfollowed(needed)}, or give --like the folder that holds them."
        settled.gaps.append(Gap(gap_names.LINKED_FILES, sentence))
    elif links:
        settled.warnings.append(f"{_unfollowed(links)}.")
    return settled


def _unfollowed(links: list[Carried]) -> str:
    return (
        f"Links that lead out of {links[0].store.url} are not followed, so the target lacks "
        f"{some(file.path for file in links)}. To take them, replace each link with its file, as `cp -rL` does"
    )


def beyond_the_model(files: SideFiles) -> dict[str, Carried]:
    """The unsorted files of a folder whose own Hugging Face weights are not wanted, such as that of --like."""
    others = {name: file for name, file in files.unsorted.items() if not _is_usual_shard(name)}
    indexes = [others.pop(name) for name in (INDEX, BIN_INDEX) if name in others]
    if not other_weights.possibly_carried(others):  # a large model's index is slow to read
        return others
    shards = {path for index in indexes for path in indexed_files(index.store, index.path, index.info)}
    return {name: file for name, file in others.items() if name not in shards}


def linked_config(files: SideFiles) -> list[Gap]:
    """A gap, if the config that the target would get lies outside the folder that it was found in."""
    gaps = []
    for file in files.only([CONFIG]).origins():
        if leads_out(file.store, file.path):
            sentence = (
                f"{file.url} is a link that leads out of its folder, and its file would be copied. "
                "Replace the link with that file, or give --like the folder that holds it."
            )
            gaps.append(Gap(gap_names.LINKED_CONFIG, sentence))
    return gaps


def _is_usual_shard(name: str) -> bool:
    return bool(SHARD.fullmatch(name) or BIN_SHARD.fullmatch(name))
