"""Open a nanotron checkpoint."""

import math

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED, STATE_DROPPED, Inventory
from reshard.checkpoint.vocabulary import Embedding
from reshard.containers import safetensors
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.formats.nanotron import params, slices
from reshard.formats.nanotron.folder import ARRAY, MODEL_CONFIG, ShareRank
from reshard.formats.nanotron.identify import NanotronModel, identify, train_step
from reshard.formats.nanotron.legal import tp_fault
from reshard.formats.nanotron.shards import Shards, find_shards, layers_by_stage
from reshard.layout import Layout, layout_string
from reshard.model import Arch, logical_tensors, matrix
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import for_each

FORMAT = "nanotron"
_DROPPED = {"optimizer": OPTIMIZER_DROPPED, "lr_scheduler": STATE_DROPPED, "random": STATE_DROPPED}


def read(store: Reader, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    shards = find_shards(store, files)
    identified = identify(
        store,
        files,
        reading,
        shards.tp,
        lambda: _embedding(store, files, shards),
        lambda: _version(store, files, shards),
    )
    model = identified.model
    _require_divisible(identified, shards.tp, store.url)
    slots = _slots(identified)
    inventory = _inventory(store, files, shards, slots)
    keys: dict[str, str] = {}  # for messages: the first parameter that holds each tensor
    for slot in slots.values():
        for tensor in slot.tensors():
            keys.setdefault(tensor, slot.name)
    tensors = inventory.tensors(logical_tensors(model.arch), model.family.model_type, keys.__getitem__)
    checkpoint = Checkpoint(FORMAT, store, files, model, tensors, inventory.dropped, identified.warnings)
    checkpoint.layout = _layout(model.arch, shards)
    checkpoint.iteration = train_step(store, files)
    checkpoint.details = FormatDetails(rope_interleaved=identified.interleaved)
    if identified.overridden:
        checkpoint.rope_override = identified.interleaved
    return checkpoint


def _require_divisible(identified: NanotronModel, tp: int, where: str) -> None:
    fault = tp_fault(identified.model.arch, tp)
    if not fault and identified.vocab_rows % tp:
        fault = f"the {identified.vocab_rows} embedding rows"
    if fault:
        raise InputError(
            f"The shards in {where} are of TP {tp}, which does not divide {fault} of {MODEL_CONFIG}. "
            "Use the config that belongs to these weights."
        )


def _slots(identified: NanotronModel) -> dict[str, params.ParamSlot]:
    """Every parameter that the checkpoint may hold, by name."""
    arch = identified.model.arch
    slots = {}
    for block in params.blocks(arch, identified.vocab_rows, identified.interleaved):
        slots.update({slot.name: slot for slot in block})
    slots.setdefault(params.HEAD, params.vocabulary(params.HEAD, arch, identified.vocab_rows))  # if tied, a copy
    return slots


def _inventory(
    store: Reader, files: dict[str, FileInfo], shards: Shards, slots: dict[str, params.ParamSlot]
) -> Inventory:
    """Account for every file of a parameter, and for those of the run's state."""
    inventory = Inventory(store.url)
    shares = {}
    for slot in slots.values():
        for rank, path in shards.files.get(slot.name, {}).items():
            shares[path] = slot, rank
    headers = for_each(store, lambda path: safetensors.read_header(store, path, files[path]), shares)
    for (path, (slot, rank)), header in zip(shares.items(), headers, strict=True):
        _add(inventory, slot, rank, header, path)
    for name in sorted(shards.files.keys() - slots.keys()):
        inventory.unknown(name)
    for path in files:
        if rule := _DROPPED.get(path.partition("/")[0]):
            inventory.drop(path, rule)
    return inventory


def _embedding(store: Reader, files: dict[str, FileInfo], shards: Shards) -> Embedding:
    paths = {rank.tp: path for rank, path in shards.files.get(params.EMBEDDING, {}).items() if rank}
    blobs = {tp: safetensors.read_header(store, path, files[path]).arrays.get(ARRAY) for tp, path in paths.items()}
    return Embedding(store, [(tp * matrix(blob.shape)[0], blob) for tp, blob in blobs.items() if blob])


def _version(store: Reader, files: dict[str, FileInfo], shards: Shards) -> object:
    """The checkpoint's version. Every share's record has it, while checkpoint_metadata.json may be missing."""
    for path in shards.files.get(params.EMBEDDING, {}).values():
        return safetensors.read_header(store, path, files[path]).metadata.get("version")
    return None


def _add(
    inventory: Inventory, slot: params.ParamSlot, rank: ShareRank | None, header: safetensors.Header, path: str
) -> None:
    file = f"{inventory.where}/{path}"
    blob = header.arrays.get(ARRAY)
    if blob is None or header.arrays.keys() - {ARRAY, "_no_weight_decay"} or blob.dtype not in PLAIN_FLOATS:
        raise InputError(f"{file} does not hold one array of plain floats named {ARRAY!r}. Copy or save it again.")
    if (rank is None) != (slot.param.axis is None):
        fault = "keeps this parameter whole" if rank else "cuts this parameter"
        raise InputError(f"{file} is wrongly named: nanotron {fault}. Give the file back its name.")
    tp = rank.tp if rank else 0
    ranks = rank.tp_size if rank else 1
    inventory.check_shape(slot.name, blob.shape, slot.shard_shape(ranks), path)
    if rank:
        slices.check_record(header.metadata, slot.param, tp, ranks, file)
    for number, prefix in enumerate(slot.prefixes()):
        inventory.add(slot.name, blob, slot.pieces(prefix, tp, ranks, number * math.prod(blob.shape[1:])))


def _layout(arch: Arch, shards: Shards) -> Layout:
    counts = layers_by_stage(shards)
    placement = layout_string(counts) if len(set(counts)) > 1 else None
    return Layout(shards.tp, shards.pp, etp=1 if arch.moe_layers else 0, pipeline_layout=placement)
