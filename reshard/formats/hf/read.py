"""Open a Hugging Face checkpoint."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Container, Iterable

from reshard.containers.blob import Blob
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.families.family import Family, Fused
from reshard.formats.checkpoint import Checkpoint, Description, ReadOptions
from reshard.formats.describe import describe, with_mtp
from reshard.formats.hf import quantisation
from reshard.formats.hf.entries import KEY_SUFFIX, Entry, entries, layer_entries, other_entries
from reshard.formats.hf.files import read_arrays
from reshard.formats.side_files import CONFIG, SideFiles
from reshard.formats.stored import MTP_DROPPED, MX_CODES, MX_EXPONENTS, SCALES, Inventory
from reshard.model import Shape, logical_tensors
from reshard.storage import FileInfo, Store

FORMAT = "hf"
_ROTARY_TABLE = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")


def read(store: Store, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    side_files = SideFiles.among(store, files)
    stored = functools.cache(lambda: read_arrays(store, files))
    model = describe(side_files, reading.like, lambda arch: ["tied"] if arch.tied and _has_head(stored()) else [])
    if model is None:
        raise InputError(
            f"{store.name(CONFIG)} is missing. Finish the download or conversion, or give a config with --like."
        )
    if own := side_files.config():  # how these bytes are quantised is not for --like to say
        rest = {key: value for key, value in model.config.items() if key != quantisation.KEY or key in own}
        model = model._replace(config=rest | {key: own[key] for key in [quantisation.KEY] if key in own})
    block = quantisation.fp8_block(model.config)
    arrays = stored()
    model = with_mtp(model, _mtp_layers(model, arrays))
    checkpoint = index(model, arrays, block, reading.keep_mtp, store)
    checkpoint.files, checkpoint.warnings = files, list(model.warnings)
    paths = {blob.path for blob in arrays.values()}
    if left := [p for p in files if p not in paths and p not in side_files and not _bookkeeping(p)]:
        checkpoint.dropped["files that are other copies of the weights, or too large to carry"] = sorted(left)
    return checkpoint


def index(
    model: Description, arrays: dict[str, Blob], block: tuple[int, int] | None, keep_mtp: bool, store: Store
) -> Checkpoint:
    """Account for every array."""
    inventory, unclaimed = Inventory(store.url), dict(arrays)
    kept = model if keep_mtp else with_mtp(model, 0)
    shapes: dict[str, Shape] = logical_tensors(kept.arch)
    keys: dict[str, str] = {}
    family = _oriented(model, arrays)
    for weight in itertools.chain(entries(family, model.arch), other_entries(family, model.arch)):
        if not unclaimed and len(keys) >= len(shapes):
            break
        held = _held(weight, unclaimed, block, store.url)
        for name in itertools.chain(*weight.members):
            keys.setdefault(name, weight.key)
        for entry in held:
            blob = unclaimed.pop(entry.key)
            if entry.mtp and not keep_mtp:
                inventory.drop(entry.key, MTP_DROPPED)
                continue
            inventory.check_shape(entry.key, blob.shape, entry.stored_shape)
            for member, names in enumerate(entry.members):
                inventory.add(entry.key, blob, entry.pieces(member, member * entry.member_size))
                if entry is not weight:
                    shapes.update(dict.fromkeys(names, entry.shape))
        if held and held[0] is not weight:
            for name in itertools.chain(*weight.members):
                shapes.pop(name, None)
    for key in unclaimed:
        if _ROTARY_TABLE.search(key):
            inventory.drop(key, "rotary tables, which follow from the config")
        else:
            inventory.unknown(key)
    tensors = inventory.tensors(shapes, model.family.model_type, lambda name: keys.get(name, name))
    return Checkpoint(FORMAT, store, {}, kept, tensors, inventory.replicas, inventory.dropped, fp8_block=block)


def _oriented(model: Description, arrays: dict[str, Blob]) -> Family:
    """Where a family has one key for fused experts and for their transpose, the spelling that fits both arrays.

    gate_up and down cannot both be square, so at most one fits.
    """
    family, arch = model.family, model.arch
    for names in family.other_names if arch.moe_layers else ():
        for prefixes in family.prefixes:
            fused = [entry for entry in layer_entries(names, prefixes, arch, arch.moe_layers[0]) if entry.fused]
            if fused and all(e.key in arrays and arrays[e.key].shape == e.stored_shape for e in fused):
                changed = {name: named for name, named in names.items() if isinstance(family.names[name], Fused)}
                return dataclasses.replace(
                    family, names={**family.names, **changed}, other_names=(*family.other_names, family.names)
                )
    return family


def _held(weight: Entry, arrays: dict[str, Blob], block: tuple[int, int] | None, where: str) -> list[Entry]:
    """The arrays that hold this weight: itself, itself and its scales, its codes and exponents, or none."""
    blob = arrays.get(weight.key)
    if blob and blob.dtype in PLAIN_FLOATS:
        return [weight]
    if blob and blob.dtype == "fp8" and len(weight.shape) == 2:
        scales = weight.key + KEY_SUFFIX[SCALES]
        if scales not in arrays or arrays[scales].dtype not in (*PLAIN_FLOATS, "e8m0"):
            raise InputError(f"{weight.key!r} in {where} is FP8, but has no scales {scales!r}. Copy the whole model.")
        if block is None:
            raise InputError(f"{where} holds FP8, but its config has no quantization_config. Use the original config.")
        return [weight, weight.companion(SCALES, block)]
    if blob:
        raise InputError(f"{weight.key!r} in {where} has the type {blob.dtype}. Convert an unquantised release.")
    packed = [arrays.get(weight.key + KEY_SUFFIX[kind]) for kind in (MX_CODES, MX_EXPONENTS)]
    if any(packed):
        if not all(blob and blob.dtype == "uint8" for blob in packed):
            raise InputError(f"{weight.key!r} in {where} needs both _blocks and _scales, as uint8. Copy it whole.")
        return [weight.companion(MX_CODES, None), weight.companion(MX_EXPONENTS, None)]
    return []


def _has_head(keys: Iterable[str]) -> bool:
    return any(key.endswith("lm_head.weight") for key in keys)


def _mtp_layers(model: Description, keys: Container[str]) -> int:
    marker, count = model.family.names.get("mtp.proj"), 0
    while marker and f"model.layers.{model.arch.layers + count}.{marker}" in keys:
        count += 1
    return count


def _bookkeeping(path: str) -> bool:
    return path.startswith(".") or path.endswith((".index.json", "reshard.json"))
