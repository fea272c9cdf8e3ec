"""The records of Megatron's two formats."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.outline import NoArchitectureError
from reshard.checkpoint.target import WriteOptions
from reshard.containers import dcp
from reshard.containers.documents import read_json
from reshard.containers.tracker import RELEASE, TRACKER, tracked_folder
from reshard.errors import InputError, UnfinishedError
from reshard.formats.format import Files, Format, RankLoading, TargetSigns
from reshard.formats.hf import files as hf
from reshard.formats.megatron import builds
from reshard.formats.megatron.adapter import ONLY_AN_ADAPTER, holds_adapter
from reshard.formats.megatron.args.locating import locating_args
from reshard.formats.megatron.folder import RANK_FILE, TRAIN_STATE
from reshard.formats.megatron.legacy import read as legacy_read
from reshard.formats.megatron.legacy import write as legacy_write
from reshard.formats.megatron.optimizer import adopted
from reshard.formats.megatron.optimizer.roles import require_known_tower
from reshard.formats.megatron.parallel import checked_stages
from reshard.formats.megatron.rank_table import rank_table
from reshard.formats.megatron.rest_of_run import REST, loader_elsewhere
from reshard.formats.megatron.run_state import keep_run
from reshard.formats.megatron.torch_dist import read as dist_read
from reshard.formats.megatron.torch_dist import write as dist_write
from reshard.formats.megatron.torch_dist.integrity import INTEGRITY, check_integrity
from reshard.layout import Layout
from reshard.loaders import LOADERS
from reshard.storage import Reader

_SAVED_BY_A_RUN = re.compile(r"(non_persistent/)?(iter_\d+|release)/.*\.(pt|distcp)")


def _read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    marker = dist_read.MARKER
    backend = read_json(store, marker, files[marker]).get("sharded_backend")
    if backend != "torch_dist":
        raise InputError(
            f"{store.url} is a Megatron checkpoint of the kind {backend!r}, which reshard does not read. Load it in "
            "megatron-core 0.15 or older, the last to read zarr, and save it with --ckpt-format torch_dist."
        )
    if dcp.INDEX not in files:
        raise UnfinishedError(f"{store.name(dcp.INDEX)} is missing. Copy the checkpoint again, with its hidden files.")
    warnings = check_integrity(store, files)
    try:
        checkpoint = dist_read.read(store, files, reading)
    except InputError as error:
        if not isinstance(error, NoArchitectureError) and holds_adapter(store, files):
            raise InputError(f"{store.url} holds {ONLY_AN_ADAPTER}.") from error
        raise
    checkpoint.warnings += warnings
    return checkpoint


def _trained(store: Reader, foreign: Collection[str], written: Collection[str]) -> list[str]:
    """The files that a run has saved in a target, and our tracker if it names an iteration that we did not write."""
    signs = [path for path in foreign if _SAVED_BY_A_RUN.fullmatch(path)]
    if TRACKER not in written:
        return signs
    try:
        folder = tracked_folder(store)
    except InputError:  # it is damaged, which no run does
        return signs
    if folder not in (None, RELEASE) and not any(path.startswith(f"{folder}/") for path in written):
        signs.append(TRACKER)
    return signs


def _rank_table(checkpoint: Checkpoint, layout: Layout) -> list[dict[str, Any]]:
    params = builds.saved_params(checkpoint)
    args = checkpoint.saved_run.args
    stages = checked_stages(params, layout)
    return rank_table(params, layout, stages, args["padded_vocab_size"], checkpoint.main_dtype, args)


def _keep_optimizer(source: Checkpoint, writing: WriteOptions) -> list[str]:
    """The warnings that go with keeping a source's optimizer state, or a refusal."""
    arch = source.model.arch
    layout = writing.layout
    build = builds.to_write(source.model, writing).build
    require_known_tower(arch)
    if not builds.as_core(source.model, build):
        raise InputError(
            f"{LOADERS[build.loader].title} builds {source.model.family.model_type} from modules of its own, and "
            "reshard knows the state of megatron-core's alone."
        )
    notes = []
    if arch.moe_layers and layout.ep == 1 and layout.etp != layout.tp:
        notes.append("With EP 1 and ETP unlike TP the state suits megatron-core 0.21, and 0.16 does not load it.")
    return notes + loader_elsewhere(source, layout)


def _refuse_optimizer(source: Checkpoint, writing: WriteOptions) -> list[str]:
    raise InputError("Rank files tie it to one data-parallel job, so only --to megatron writes it.")


def _is_entry_file(path: str) -> bool:
    return path.rpartition("/")[2] in (TRACKER, TRAIN_STATE, dist_read.MARKER, dcp.INDEX, INTEGRITY)


TORCH_DIST = Format(
    name=dist_read.FORMAT,
    title="Megatron",
    detect=lambda files: dist_read.MARKER in files and not hf.holds_weights(files),
    read=_read,
    aliases=("torch-dist", "mcore"),
    ranks=RankLoading(_rank_table, locating_args),
    rest=REST,
    write=dist_write.write,
    signs=TargetSigns(_is_entry_file, _trained, is_tracker=lambda path: path == TRACKER),
    loaders=tuple(LOADERS),
    applies_factors=True,
    holds_all=True,
    encodings=lambda model, writing: builds.to_write(model, writing).encodings(),
    keep_optimizer=_keep_optimizer,
    adopt=adopted.adopt,
    keep_run=keep_run,
)
LEGACY = dataclasses.replace(
    TORCH_DIST,
    name=legacy_read.FORMAT,
    detect=lambda files: any(map(RANK_FILE.fullmatch, files)),
    read=legacy_read.read,
    aliases=(),
    ranks=RankLoading(_rank_table, locating_args, fixed_layout=True),
    write=legacy_write.write,
    signs=TargetSigns(_is_entry_file),  # the run's folder is the same for both, so the record above speaks for it
    encodings=lambda model, writing: builds.to_write(model, writing, ranks=True).encodings(),
    keep_optimizer=_refuse_optimizer,
)
