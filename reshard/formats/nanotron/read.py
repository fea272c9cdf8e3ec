"""Open a nanotron checkpoint."""

import math

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED, STATE_DROPPED, Inventory
from reshard.checkpoint.saved_run import SavedRun
from reshard.checkpoint.vocabulary import Embedding
from reshard.containers import safetensors
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.formats.nanotron import params, slices
from reshard.formats.nanotron.folder import MODEL_CONFIG, Rank
from reshard.formats.nanotron.identify import identify, train_step
from reshard.formats.nanotron.legal import tp_fault
from reshard.formats.nanotron.shards import Shards, find_shards, layers_by_stage
from reshard.layout import Layout, layout_string
from reshard.model import Arch, logical_tensors, matrix
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import for_each

FORMAT = "nanotron"
ARRAY = "data"  # the one key of every file
ROPE_OVERRIDE = "rope_override"  # among the saved args: the order that the user gave against the checkpoint's word
_DROPPED = {"optimizer": OPTIMIZER_DROPPED, "lr_scheduler": STATE_DROPPED, "random": STATE_DROPPED}


def read(store: Reader, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    shards = find_shards(store, files)
    model, vocab_rows, interleaved, overridden, warnings = identify(
        store,
        files,
        reading,
        shards.tp,
        lambda: _embedding(store, files, shards),
        lambda: _version(store, files, shards),
    )
    arch = model.arch
    inventory = Inventory(store.url)
    if fault := tp_fault(arch, shards.tp) or (vocab_rows % shards.tp and f"the {vocab_rows} embedding rows"):
        raise InputError(
            f"The shards in {store.url} are of TP {shards.tp}, which does not divide {fault} of {MODEL_CONFIG}. "
            "Use the config that belongs to these weights."
        )
    known = {param.name: param for block in params.blocks(arch, vocab_rows, interleaved) for param in block}
    known.setdefault(params.HEAD, params.vocabulary(params.HEAD, arch, vocab_rows))  # if tied, a copy to compare
    wanted = {path: (p, rank) for p in known.values() for rank, path in shards.files.get(p.name, {}).items()}
    headers = for_each(store, lambda path: safetensors.read_header(store, path, files[path]), wanted)
    for (path, (param, rank)), header in zip(wanted.items(), headers, strict=True):
        _add(inventory, param, rank, header, path)
    for name in sorted(shards.files.keys() - known.keys()):
        inventory.unknown(name)
    for path in files:
        if rule := _DROPPED.get(path.partition("/")[0]):
            inventory.drop(path, rule)
    keys = {tensor: param.name for param in reversed(known.values()) for tensor in param.tensors()}
    tensors = inventory.tensors(logical_tensors(arch), model.family.model_type, keys.__getitem__)
    checkpoint = Checkpoint(FORMAT, store, files, model, tensors, inventory.dropped, warnings)
    checkpoint.layout = _layout(arch, shards)
    checkpoint.iteration = train_step(store, files)
    checkpoint.details = FormatDetails(rope_interleaved=interleaved)
    if overridden:
        checkpoint.saved_run = SavedRun({ROPE_OVERRIDE: interleaved})
    return checkpoint


def _embedding(store: Reader, files: dict[str, FileInfo], shards: Shards) -> Embedding:
    paths = {rank.tp: path for rank, path in shards.files.get(params.EMBEDDING, {}).items() if rank}
    blobs = {tp: safetensors.read_header(store, path, files[path]).arrays.get(ARRAY) for tp, path in paths.items()}
    return Embedding(store, [(tp * matrix(blob.shape)[0], blob) for tp, blob in blobs.items() if blob])


def _version(store: Reader, files: dict[str, FileInfo], shards: Shards) -> object:
    """Every share's record has it, while checkpoint_metadata.json may be missing."""
    for path in shards.files.get(params.EMBEDDING, {}).values():
        return safetensors.read_header(store, path, files[path]).metadata.get("version")
    return None


def _add(inventory: Inventory, slot: params.Slot, rank: Rank | None, header: safetensors.Header, path: str) -> None:
    file = f"{inventory.where}/{path}"
    blob = header.arrays.get(ARRAY)
    if blob is None or header.arrays.keys() - {ARRAY, "_no_weight_decay"} or blob.dtype not in PLAIN_FLOATS:
        raise InputError(f"{file} does not hold one array of plain floats named {ARRAY!r}. Copy or save it again.")
    if (rank is None) != (slot.param.axis is None):
        fault = "keeps this parameter whole" if rank else "cuts this parameter"
        raise InputError(f"{file} is wrongly named: nanotron {fault}. Give the file back its name.")
    tp, ranks = (rank.tp, rank.tp_size) if rank else (0, 1)
    inventory.check_shape(slot.name, blob.shape, slot.shard_shape(ranks), path)
    if rank:
        slices.check_record(header.metadata, slot.param, tp, ranks, file)
    for number, prefix in enumerate(slot.prefixes()):
        inventory.add(slot.name, blob, slot.pieces(prefix, tp, ranks, number * math.prod(blob.shape[1:])))


def _layout(arch: Arch, shards: Shards) -> Layout:
    counts = layers_by_stage(shards)
    placement = layout_string(counts) if len(set(counts)) > 1 else None
    return Layout(shards.tp, shards.pp, etp=1 if arch.moe_layers else 0, pipeline_layout=placement)
