"""Open a torch_dist checkpoint, from its index alone."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from reshard.containers import dcp, torchzip, unpickle
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint, Reading
from reshard.formats.describe import with_mtp
from reshard.formats.megatron import saved
from reshard.formats.megatron.identify import identify
from reshard.formats.megatron.keys import LayerKey, Lookup, count_mtp_layers, layer_key, names_for_messages
from reshard.formats.megatron.params import EMBEDDING, FINAL_NORM, OUTPUT, Param, Params, vocabulary
from reshard.formats.stored import MTP_DROPPED, OPTIMIZER_DROPPED, STATE_DROPPED, Inventory
from reshard.model import logical_tensors, matrix
from reshard.pieces import Box
from reshard.storage import FileInfo, Store

FORMAT = "megatron"
MARKER, COMMON = "metadata.json", "common.pt"
_COMMON_ITEM = "common_state/shard_0_1"
_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_EXPERT = re.compile(r"mlp\.experts\.experts\.(?:(\d{1,6})\.)?(.+)")


def read(store: Store, files: dict[str, FileInfo], reading: Reading) -> Checkpoint:
    index = dcp.read_index(store, files)
    rows = index.tensors[EMBEDDING].shape[0] if EMBEDDING in index.tensors and index.tensors[EMBEDDING].shape else 0
    identity = identify(store, files, common_state(store, files, index), reading, count_mtp_layers(index.tensors), rows)
    model = identity.model if reading.keep_mtp else with_mtp(identity.model, 0)
    params, inventory = Params(model.arch), Inventory(store.url)
    mapper = Mapper(params, inventory)
    for key, tensor in sorted(index.tensors.items()):
        if _OPTIMIZER.match(key):
            inventory.drop(key, OPTIMIZER_DROPPED)
        elif "._extra_state" in key:
            inventory.drop(key, STATE_DROPPED)
        elif key.startswith("mtp.") and not reading.keep_mtp:
            inventory.drop(key, MTP_DROPPED)
        elif not mapper.add(key, tensor):
            inventory.unknown(key)
    for key in index.objects.keys() - {_COMMON_ITEM}:
        inventory.drop(key, OPTIMIZER_DROPPED if _OPTIMIZER.match(key) else STATE_DROPPED)
    tensors = inventory.tensors(logical_tensors(model.arch), model.family.model_type, names_for_messages(params))
    stacked = any(key.startswith("decoder.layers.") and not key[15:16].isdigit() for key in index.tensors)
    settings = identity.args | {"padded_vocab_size": rows}
    checkpoint = Checkpoint(FORMAT, store, files, model, tensors, inventory.replicas, inventory.dropped)
    checkpoint.warnings, checkpoint.iteration, checkpoint.settings = identity.warnings, identity.iteration, settings
    checkpoint.layout = saved.read_layout(identity.args)
    checkpoint.details = {"key_scheme": "stacked" if stacked else "per-layer", "layer_spec": _spec(params, index)}
    return checkpoint


def _spec(params: Params, index: dcp.Index) -> str:
    """Whose names the checkpoint has. Where the specs' tensors agree, only one of them gives the norms a state."""
    held = {key.rest for key in map(layer_key, index.tensors) if key}
    differing = [param for layer in (0, params.arch.layers - 1) for param in params.layer(layer) if param.local_dist]
    te = all(param.name in held for param in differing) and any(
        "final_layernorm._extra" in key for key in index.objects
    )
    local = all(param.local_dist in held for param in differing)
    return "both" if te and local else "local" if local else "te"


def common_state(store: Store, files: dict[str, FileInfo], index: dcp.Index) -> dict[str, Any]:
    if COMMON in files:
        return unpickle.fields(torchzip.read_archive(store, COMMON, files[COMMON]).value)
    if _COMMON_ITEM not in index.objects:
        return {}
    value = dcp.read_object(store, index.objects[_COMMON_ITEM]).value
    return unpickle.fields(value[0] if isinstance(value, list) and value else value)


class Mapper:
    """Turns chunks into pieces, under any of the three key schemes."""

    def __init__(self, params: Params, inventory: Inventory) -> None:
        self._params, self._lookup, self._inventory = params, Lookup(params), inventory

    def add(self, key: str, tensor: dcp.Chunked) -> bool:
        """False if the model has no such parameter."""
        arch = self._params.arch
        if key in (EMBEDDING, OUTPUT) and tensor.shape:
            return self._chunks(key, tensor, vocabulary(key, arch, max(tensor.shape[0], arch.vocab)), "", ())
        if key == FINAL_NORM:
            return self._chunks(key, tensor, self._params.final_norm, "", ())
        parsed = layer_key(key)
        if parsed is None or (parsed.mtp and parsed.number is None):
            return False
        if parsed.number is None:
            if 0 < len(arch.moe_layers) < arch.layers:
                return False
            return self._layer(key, tensor, parsed, 0, "layers.{}.", (arch.layers,))
        if parsed.number >= (arch.mtp_layers if parsed.mtp else arch.layers):
            return False
        layer = parsed.number + arch.layers * parsed.mtp
        return self._layer(key, tensor, parsed, layer, f"layers.{layer}.", ())

    def _layer(
        self, key: str, tensor: dcp.Chunked, parsed: LayerKey, layer: int, prefix: str, axes: tuple[int, ...]
    ) -> bool:
        arch = self._params.arch
        half = {"_w": 0, "_v": 1}.get(parsed.rest[-2:])  # singleton shards keep gate and up apart
        rest = parsed.rest if half is None else parsed.rest[:-2]
        expert = _EXPERT.fullmatch(rest)
        if not expert:
            param = self._lookup.find(parsed._replace(rest=rest), layer)
        elif not arch.is_moe(layer) or int(expert[1] or 0) >= arch.experts:
            return False
        else:
            param = self._lookup.expert.get(expert[2])
            prefix += f"experts.{int(expert[1])}." if expert[1] else "experts.{}."
            axes += () if expert[1] else (arch.experts,)
        if param is None or (half is not None and not param.gated):
            return False
        return self._chunks(key, tensor, param, prefix, axes, half)

    def _chunks(
        self, key: str, tensor: dcp.Chunked, param: Param, prefix: str, axes: tuple[int, ...], half: int | None = None
    ) -> bool:
        """`axes` are the stacked ones, and the prefix has a {} for each."""
        shape = param.shape if half is None else (param.shape[0] // 2, *param.shape[1:])
        self._inventory.check_shape(key, tensor.shape, axes + shape)
        if tensor.dtype.startswith(("fp8", "int", "uint", "bool", "e8")):
            raise InputError(f"{key!r} in {self._inventory.where} is {tensor.dtype}. Save it in a plain float type.")
        depth, shift = len(axes), shape[0] * (half or 0)
        for offsets, blob in tensor.chunks:
            top, left = shift + offsets[depth], offsets[depth + 1] if len(shape) > 1 else 0
            rows, columns = matrix(blob.shape[depth:])
            window = [Box(top, top + rows, left, left + columns)]
            for number, position in enumerate(_positions(offsets[:depth], blob.shape)):
                self._inventory.add(key, blob, param.pieces(prefix.format(*position), window, number * rows * columns))
        return True


def _positions(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(at, at + size) for at, size in zip(offsets, sizes, strict=False)))
