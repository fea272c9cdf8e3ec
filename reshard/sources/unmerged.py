"""An adapter that lies beside or below a source's weights. It is what training made, and they are only its base."""

import posixpath
import shlex
from collections.abc import Iterator, Mapping

from reshard import gap_names
from reshard.checkpoint.checkpoint import ADAPTER, Checkpoint
from reshard.checkpoint.links import is_same_place
from reshard.checkpoint.side_files import LEFTOVER, is_hidden
from reshard.containers import dcp
from reshard.containers.tracker import RELEASE
from reshard.errors import InputError
from reshard.formats.megatron.adapter import holds_adapter
from reshard.formats.peft.read import CONFIG, WEIGHTS
from reshard.formats.trainers.folder import step_number
from reshard.gaps import Gap
from reshard.sources.other_weights import is_of_an_adapter
from reshard.storage import FileInfo, Reader

_LISTED = 4


def unmerged(checkpoint: Checkpoint, given: Reader) -> list[Gap]:
    """A gap, unless one of the adapters there is the one that is merged. `given` is the folder that the user named."""
    adapters = dict(_adapters(checkpoint.store, checkpoint.files))
    if around := _around(checkpoint.store, given):
        adapters |= _adapters(around, around.files())
    if not adapters:
        return []
    if ADAPTER in checkpoint.overlays:
        merged = checkpoint.overlays[ADAPTER].store
        if merged is checkpoint.store or any(is_same_place(merged.url, url) for url in adapters):
            return []
    whole = sorted(url for url, is_whole in adapters.items() if is_whole)
    if whole:
        choices = " or ".join(f"--adapter {shlex.quote(url)}" for url in whole[:_LISTED])
        remedy = f"To merge it, give {choices}."
    else:
        remedy = f"To merge it, put both {CONFIG} and {WEIGHTS[0]} in {min(adapters)}, and give that as --adapter."
    sentence = f"{given.url} also holds an adapter, and the target would be its base alone. {remedy}"
    return [Gap(gap_names.UNMERGED_ADAPTER, sentence)]


def _around(weights: Reader, given: Reader) -> Reader | None:
    """The folder that the user gave, or the step's folder in it, if the weights were found further down."""
    if weights.url == given.url or not weights.url.startswith(f"{given.url}/"):
        return None
    below = weights.url.removeprefix(f"{given.url}/").split("/")
    steps = [depth for depth, name in enumerate(below, 1) if step_number(name) is not None or name == RELEASE]
    if not steps:
        return given
    if steps[0] == len(below):  # the rest of a run is not listed: it is large, and its other steps are other models
        return None
    return given.child("/".join(below[: steps[0]]))


def _adapters(store: Reader, files: Mapping[str, FileInfo]) -> Iterator[tuple[str, bool]]:
    """Each adapter's folder, and whether it is whole. Those among a run's earlier steps do not count."""
    for path in files:
        folder, name = posixpath.split(path)
        may_be_megatrons = bool(folder) and name == dcp.INDEX
        if not may_be_megatrons and not is_of_an_adapter(name):
            continue
        if LEFTOVER.fullmatch(path) or is_hidden(folder):
            continue
        inner = store.child(folder) if folder else store
        if not may_be_megatrons:
            has_weights = any(posixpath.join(folder, weights) in files for weights in WEIGHTS)
            yield inner.url, has_weights and posixpath.join(folder, CONFIG) in files
        elif _holds_megatron_adapter(inner):
            yield inner.url, True


def _holds_megatron_adapter(store: Reader) -> bool:
    try:
        return holds_adapter(store, store.files())
    except InputError:  # a damaged checkpoint that is not read is no concern
        return False
