"""A torch.distributed.checkpoint folder that is not Megatron's torch_dist. Its keys show who saved it."""

import re
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED, STATE_DROPPED
from reshard.containers import dcp
from reshard.containers.sharded import Sharded
from reshard.errors import InputError, UnfinishedError, some
from reshard.formats.format import Files
from reshard.formats.megatron.torch_dist.read import MARKER
from reshard.formats.trainers import megatron_fsdp, torchtitan
from reshard.formats.trainers.common import Saved, unwrapped
from reshard.storage import Reader

FORMAT = "dcp"
_OF_MEGATRON = re.compile(r"decoder\.layers\..*\.linear_(qkv|proj|fc2)\.")
_OPTIMIZER = re.compile(r"(?:\w+\.)?optim(izer)?s?(_\w+)?(\.|$)")
_RUN_STATE = re.compile(r"(lr_scheduler|scheduler|train_state|dataloader|ema|rng(_state)?|scaler)(\.|$)")


def read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    index = dcp.read_index(store, files)
    if any(map(_OF_MEGATRON.search, index.tensors)):
        if not any(key.startswith(megatron_fsdp.PREFIX) for key in index.tensors):
            raise UnfinishedError(
                f"{store.url} has no {MARKER}, so Megatron's save did not finish, or was not copied whole. Use another."
            )
        return megatron_fsdp.read(store, files, reading, index)
    others = {key for key in index.tensors if _OPTIMIZER.match(key) or _RUN_STATE.match(key)}
    places = {key: _place(key, index.paths.get(key)) for key in index.tensors if key not in others}
    models = sorted({within for within, name in places.values() if name.endswith(".weight")})
    if len(models) != 1:
        held = f"several models: {some(models)}. Save one alone" if models else "no weights. Give the model's folder"
        raise InputError(f"{store.url} holds {held}.")
    names = {key: name for key, (within, name) in places.items() if within == models[0]}
    arrays = unwrapped({name: Sharded.of_chunks(*index.tensors[key]) for key, name in names.items()})
    dropped: dict[str, list[str]] = {}
    for key in (index.tensors.keys() - names.keys()) | index.objects.keys():
        dropped.setdefault(OPTIMIZER_DROPPED if _OPTIMIZER.match(key) else STATE_DROPPED, []).append(key)
    if torchtitan.EMBEDDING in arrays:
        return torchtitan.read(Saved(torchtitan.FORMAT, store, files, reading, dropped), arrays)
    return Saved(FORMAT, store, files, reading, dropped).open(arrays)


def _place(key: str, path: Any) -> tuple[str, str]:
    """The dict that held a tensor, and its key there."""
    name = path[-1] if isinstance(path, tuple | list) and path else key
    return (key.removesuffix(name), name) if isinstance(name, str) and key.endswith(name) else (key, "")
