"""Notice Megatron's optimizer state where a trainer saves it apart from the weights. It is named, and never read."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED
from reshard.checkpoint.optimizer import Optimizer
from reshard.checkpoint.run_files import files_above
from reshard.containers.tracker import iteration_of
from reshard.errors import InputError, StorageError, some
from reshard.formats.megatron.legacy.read import FORMAT as RANK_FILES
from reshard.formats.megatron.optimizer.algorithms import title_of

_VERL_WEIGHTS = ("/model/dist_ckpt", "/model/huggingface")
_VERL_STATE = "optimizer/dist_ckpt"
_LAYER_WISE = re.compile(r"(\.\./|mp_rank_[\d_]+/)?layer_wise_optimizer_\d+\.pt")
_FIRST_LAYER_WISE = "layer_wise_optimizer_0.pt"


class _Found(NamedTuple):
    kind: str
    sizes: Mapping[str, int]  # by the files' paths from the folder of weights
    why: str  # it is not read


def with_state_elsewhere(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with such state as its optimizer, so that a job which would keep it is refused."""
    if checkpoint.optimizer or not checkpoint.files:
        return checkpoint
    found = None
    with contextlib.suppress(StorageError):  # the user's keys may open the folder of weights alone
        found = _of_verl(checkpoint) or _layer_wise(checkpoint)
    if found is None:
        return checkpoint
    why = found.why

    def read(_: object) -> NoReturn:
        raise InputError(why)

    size = sum(found.sizes.values())
    optimizer = Optimizer(found.kind, size, False, read, stale=why, name=title_of(checkpoint.saved_run))
    paths = [*checkpoint.dropped.get(OPTIMIZER_DROPPED, ()), *sorted(found.sizes)]
    return dataclasses.replace(checkpoint, optimizer=optimizer, dropped=checkpoint.dropped | {OPTIMIZER_DROPPED: paths})


def _of_verl(checkpoint: Checkpoint) -> _Found | None:
    """verl's Megatron backend saves it so, whichever of the two formats the weights have."""
    if not checkpoint.store.url.endswith(_VERL_WEIGHTS):
        return None
    store = checkpoint.store.child("..").child("..").child(_VERL_STATE)
    sizes = {f"../../{_VERL_STATE}/{path}": info.size for path, info in store.files().items()}
    if not sizes:
        return None
    why = f"verl saved it apart from the weights, in {store.url}, where neither reshard nor Megatron-LM reads it."
    return _Found(_VERL_STATE, sizes, why)


def _layer_wise(checkpoint: Checkpoint) -> _Found | None:
    """Beside rank files, each DP rank saves its own. Megatron Bridge puts them in the run's folder."""
    if checkpoint.format != RANK_FILES:
        return None
    sizes = {path: info.size for path, info in checkpoint.files.items()}
    is_in_a_run = iteration_of(checkpoint.store.url.rpartition("/")[2]) is not None
    if is_in_a_run and checkpoint.store.child("..").first_bytes(_FIRST_LAYER_WISE, 1) is not None:
        sizes |= {path: len(file) for path, file in files_above(checkpoint).items()}
    sizes = {path: size for path, size in sizes.items() if _LAYER_WISE.fullmatch(path)}
    if not sizes:
        return None
    why = (
        f"It lies apart from the rank files, in {some(sorted(sizes))}, which reshard does not read. Resume the run, "
        "and save it with --ckpt-format torch_dist."
    )
    return _Found("layer-wise", sizes, why)
