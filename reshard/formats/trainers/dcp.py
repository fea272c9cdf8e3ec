"""A torch.distributed.checkpoint folder that is not Megatron's torch_dist. Its keys show who saved it."""

import functools
import re
from typing import Any, NamedTuple

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED, STATE_DROPPED
from reshard.checkpoint.run_files import KeptFiles, RestOfRun, RunFile, RunMove, StepFiles, converted
from reshard.containers import dcp
from reshard.containers.sharded import Array, Sharded
from reshard.errors import InputError, UnfinishedError, some
from reshard.formats.format import Files
from reshard.formats.megatron.torch_dist.read import MARKER
from reshard.formats.trainers import dcp_state, megatron_fsdp, torchtitan
from reshard.formats.trainers.save import TrainerSave, unwrapped
from reshard.formats.trainers.state import Open
from reshard.storage import Reader

FORMAT = "dcp"
TITLE = "DCP"
VARIANTS = (torchtitan.FORMAT, megatron_fsdp.FORMAT)  # they have the same files, so only `read` tells them apart
_OF_MEGATRON = re.compile(r"decoder\.layers\..*\.linear_(qkv|proj|fc2)\.")
_OPTIMIZER = re.compile(r"(?:\w+\.)?optim(izer)?s?(_\w+)?(\.|$)")
_RUN_STATE = re.compile(r"(lr_scheduler|scheduler|train_state|dataloader|ema|rng(_state)?|scaler)(\.|$)")


class _KeyParts(NamedTuple):
    """DCP joins the keys of nested dicts."""

    outer: str  # those of the dict that held the tensor
    name: str  # its key there


def read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    index = dcp.read_index(store, files)
    if any(map(_OF_MEGATRON.search, index.tensors)):
        if not megatron_fsdp.detect(index):
            raise UnfinishedError(
                f"{store.url} has no {MARKER}, so Megatron's save did not finish, or was not copied whole. Use another."
            )
        return megatron_fsdp.read(store, files, reading, index)
    names = _names_in_the_model(index, store.url)
    arrays = model_arrays(index, store.url)
    dropped: dict[str, list[str]] = {}
    for key in (index.tensors.keys() - names.keys()) | index.objects.keys():
        rule = OPTIMIZER_DROPPED if _OPTIMIZER.match(key) else STATE_DROPPED
        dropped.setdefault(rule, []).append(key)
    open_arrays: Open
    if torchtitan.EMBEDDING in arrays:
        save = TrainerSave(torchtitan.FORMAT, store, files, reading, dropped)
        checkpoint = torchtitan.read(save, arrays)
        arrays = torchtitan.weights_among(arrays)
        open_arrays = functools.partial(torchtitan.read, save)
        trainer = torchtitan.FORMAT
    else:
        open_arrays = TrainerSave(FORMAT, store, files, reading, dropped).open
        checkpoint = open_arrays(arrays)
        trainer = TITLE
    of_optimizer = sorted(dropped.get(OPTIMIZER_DROPPED, ()))
    checkpoint.optimizer = dcp_state.optimizer_in(store, index, of_optimizer, open_arrays, arrays, trainer)
    return checkpoint


def _without_a_loader(move: RunMove, files: StepFiles) -> KeptFiles:
    """torchtitan saves its data loader among the tensors."""
    if any(key.startswith("dataloader") for key in move.source.dropped.get(STATE_DROPPED, ())):
        raise InputError("Another trainer will load the target.")
    return KeptFiles()


REST = RestOfRun(
    rows=(
        RunFile(re.escape(dcp.INDEX), _without_a_loader, "the data loader's state", gap_names.DATA_LOADER),
        RunFile(r"[^/]+\.distcp", converted),
    )
)


def model_arrays(index: dcp.Index, where: str) -> dict[str, Array]:
    """The state dict of the one model that was saved."""
    names = _names_in_the_model(index, where)
    return unwrapped({name: Sharded.of_chunks(*index.tensors[key]) for key, name in names.items()})


def _names_in_the_model(index: dcp.Index, where: str) -> dict[str, str]:
    """For each tensor of the one model that was saved, its key in that model's state dict."""
    split = {}
    for key in index.tensors:
        if not _OPTIMIZER.match(key) and not _RUN_STATE.match(key):
            split[key] = _split(key, index.paths.get(key))
    models = sorted({parts.outer for parts in split.values() if parts.name.endswith(".weight")})
    if not models:
        raise InputError(f"{where} holds no weights. Give the model's folder.")
    if len(models) > 1:
        raise InputError(f"{where} holds several models: {some(models)}. Save one alone.")
    return {key: parts.name for key, parts in split.items() if parts.outer == models[0]}


def _split(key: str, path: Any) -> _KeyParts:
    """Cut a key by the path that the index records for it."""
    name = key
    if isinstance(path, tuple | list) and path:
        name = path[-1]
    if isinstance(name, str) and key.endswith(name):
        return _KeyParts(key.removesuffix(name), name)
    return _KeyParts(key, "")
