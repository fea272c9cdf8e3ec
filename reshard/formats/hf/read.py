"""Open a Hugging Face checkpoint."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Container

from reshard.checkpoint.checkpoint import Checkpoint, Description, Limit, ReadOptions
from reshard.checkpoint.describe import describe, with_head, with_mtp
from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.checkpoint.tensors import ACTIVATION, MTP_DROPPED, ROTARY_DROPPED, Inventory
from reshard.checkpoint.tokenizer.files import overlaid
from reshard.containers.blob import Blob
from reshard.containers.sharded import Arrays
from reshard.dtypes import INTEGERS, PLAIN_FLOATS
from reshard.encodings import registry
from reshard.encodings.base import Encoding
from reshard.errors import InputError
from reshard.families.family import Family, Fused, NoFamilyError
from reshard.families.fields import MAX_COUNT
from reshard.families.registry import family_of
from reshard.formats.hf import files as hf_files
from reshard.formats.hf import keyed, quantisation
from reshard.formats.hf.files import BIN_INDEX, BIN_SHARD, INDEX, omitted_mtp, read_arrays, two_saves
from reshard.formats.hf.keys import Entry, as_spelt, entries, layer_entries, other_entries
from reshard.model import Arch, Shape, logical_tensors, weights
from reshard.storage import FileInfo, Reader

FORMAT = hf_files.FORMAT
_ROTARY_TABLE = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")


def read(store: Reader, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    side_files = SideFiles.among(store, files)
    stored = functools.cache(lambda: read_arrays(store, files))
    try:
        model = described(store, side_files, stored, reading)
        mtp = _mtp_apart(model, store, files, stored())
        arrays = {**with_prefix(model, stored()), **mtp}
        checkpoint = index(as_stored(model, arrays, bool(model.arch.labels)), arrays, reading, store)
    except NoFamilyError as error:
        mtp = {}
        checkpoint = by_key(store, side_files, stored, reading, error)
    if mtp and reading.keep_mtp:
        checkpoint.unrunnable = "its MTP layers are in a file that its index omits"
    own = checkpoint.model.side_files
    if checkpoint.encodings and not reading.like:
        own = own.vouched_by(side_files)
    paths = {blob.path for blob in itertools.chain(stored().values(), mtp.values())}
    own = own.without_unsorted([*paths, INDEX, BIN_INDEX])
    checkpoint.model = checkpoint.model._replace(side_files=own, saved_arch=checkpoint.model.arch)
    checkpoint.files, checkpoint.warnings = files, list(checkpoint.model.warnings)
    older = {path for path in files if BIN_SHARD.fullmatch(path)}
    if older & paths and older - paths:  # beside safetensors, they are only a copy
        checkpoint.gaps.append(two_saves(store.url, sorted(older - paths)))
    return checkpoint


def _mtp_apart(
    model: Description, store: Reader, files: dict[str, FileInfo], arrays: dict[str, Blob]
) -> dict[str, Blob]:
    """The family's own MTP layers, where only a file that the index omits has them."""
    if "mtp.proj" not in model.family.names or mtp_layers(model, arrays):
        return {}
    omitted = omitted_mtp(store, files, {blob.path for blob in arrays.values()})
    if mtp_layers(model, omitted) and omitted.keys().isdisjoint(arrays):
        return omitted
    return {}


def by_key(
    store: Reader, side_files: SideFiles, stored: Callable[[], Arrays], reading: ReadOptions, error: NoFamilyError
) -> Checkpoint:
    config = side_files.config()
    if not reading.keep_mtp or (config and reading.like and reading.like.config() != config):
        raise error
    side_files = overlaid(side_files, reading.like) if reading.like else side_files
    return keyed.read(store, stored(), side_files.config() or {}, side_files, Limit([FORMAT], str(error)))


def described(store: Reader, side_files: SideFiles, stored: Callable[[], Arrays], reading: ReadOptions) -> Description:
    model = describe(side_files, reading.like, lambda arch: ["tied"] * _has_own_head(side_files, arch, stored))
    if model is None:
        raise InputError(
            f"{store.name(CONFIG)} is missing. Finish the download or conversion, or give a config with --like."
        )
    if own := side_files.config():  # how these bytes are quantised is not for --like to say
        model = model._replace(config=registry.quantised_like(model.config, own))
    registry.declared(model.config)  # a form that we cannot decode is refused before any header is read
    return model


def with_prefix(model: Description, arrays: Arrays) -> Arrays:
    """Under the family's keys, where a bare decoder was saved, or a wrapper around the whole model."""
    spellings = [(prefixes, prefixes.spelt(prefixes.embed)) for prefixes in model.family.prefixes]
    if not model.arch.layers or any(embed in arrays for _, embed in spellings):
        return arrays
    for (body, head, *_), embed in spellings:
        if embed.removeprefix(body) in arrays:
            ends = (f"{head}lm_head.", f"{head}score.")
            return {key if key.startswith(ends) else body + key: array for key, array in arrays.items()}
        for wrapper in (key.removesuffix(embed) for key in arrays if key.endswith(f".{embed}")):
            if all(key.startswith(wrapper) for key in arrays):
                return {key.removeprefix(wrapper): array for key, array in arrays.items()}
    return arrays


def as_stored(model: Description, arrays: Arrays, any_head: bool) -> Description:
    """With the MTP layers that the arrays show, and with `any_head`, their value head."""
    for score in (prefixes.spelt(prefixes.score) for prefixes in model.family.prefixes if any_head):
        if score in arrays and len(shape := arrays[score].shape) == 2 and model.arch.labels in (0, shape[0]):
            model = with_head(model, shape[0], score.removesuffix("weight") + "bias" in arrays)
    return with_mtp(model, mtp_layers(model, arrays))


def index(model: Description, arrays: Arrays, reading: ReadOptions, store: Reader) -> Checkpoint:
    """Account for every array."""
    keep_mtp = reading.keep_mtp
    inventory = Inventory(store.url)
    unclaimed = dict(arrays)
    kept = model if keep_mtp else with_mtp(model, 0)
    shapes: dict[str, Shape] = logical_tensors(kept.arch, megatron=False)
    integers = {name for name, weight in weights(model.arch).items() if weight.integer}
    keys: dict[str, str] = {}
    encodings: dict[str, Encoding] = {}
    recognise = quantisation.recogniser(model.config, unclaimed, store.url)
    family = oriented(model, arrays)
    patterns: dict[object, tuple[Encoding | None, list[quantisation.Held]]] = {}

    def note(name: str, weight: Entry, encoding: Encoding | None) -> None:
        keys.setdefault(name, weight.key)
        if encoding and (keep_mtp or not weight.mtp):
            encodings[name] = encoding
            if encoding.components[0].suffix:
                shapes.pop(name, None)

    def repeats(weight: Entry, name: str, encoding: Encoding | None, held: list[quantisation.Held]) -> bool:
        """Take a weight that is stored just as an earlier one was."""
        found = []
        for suffix, spelt, dtype, stored_shape, shape in held:
            blob = unclaimed.get(key := spelt(weight.key))
            if not isinstance(blob, Blob) or blob.dtype != dtype or blob.shape != stored_shape:
                return False
            found.append((key, blob, name + suffix, shape))
        note(name, weight, encoding)
        for key, blob, part, shape in found:
            del unclaimed[key]
            shapes[part] = shape
            inventory.add_whole(key, blob, part, shape)
        return True

    for weight in itertools.chain(entries(family, model.arch), other_entries(family, model.arch)):
        if not unclaimed and len(keys) >= len(shapes):
            break
        name = weight.members[0][0]
        alike = None
        if weight.mtp and keep_mtp and reading.refresh_mtp and name in ("embed", "head"):
            if unclaimed.pop(weight.key, None):
                inventory.drop(weight.key, "MTP's copies of the embedding and the head, which follow the main ones")
            continue
        if not weight.fused and shapes.get(name) == weight.shape and (keep_mtp or not weight.mtp):
            main = unclaimed.get(weight.key)
            alike = weight.shape, weight.stored, name in integers, main and main.dtype
            if alike in patterns and repeats(weight, name, *patterns[alike]):
                continue
        dtypes = INTEGERS if weight.members[0][0] in integers else PLAIN_FLOATS
        plain = weight.key in unclaimed and unclaimed[weight.key].dtype in dtypes
        encoding = None if plain else recognise(weight)
        held = quantisation.components(weight, encoding) if plain or encoding else []
        if alike and held:
            patterns[alike] = encoding, quantisation.pattern(weight, encoding, (unclaimed[e.key].dtype for e in held))
            if repeats(weight, name, *patterns[alike]):
                continue
        for name in itertools.chain(*weight.members):
            note(name, weight, encoding)
        for entry in held:
            array = unclaimed.pop(entry.key)
            if entry.mtp and not keep_mtp:
                inventory.drop(entry.key, MTP_DROPPED)
                continue
            inventory.check_shape(entry.key, array.shape, entry.stored_shape)
            for member, names in enumerate(entry.members):
                inventory.add_array(entry.key, array, entry.pieces(member, member * entry.member_size))
                if entry is not weight:
                    shapes.update(dict.fromkeys(names, entry.shape))
    if encodings:
        quantisation.refuse_undecodable(unclaimed, store.url)
    scales = [key for key in unclaimed if quantisation.is_activation_scale(key)] if encodings else []
    owners = {
        key.rsplit(".", up)[0]: name in shapes or name in encodings
        for name, key in keys.items()
        for up in (1, 2)
        if scales
    }
    for key in [key for key in scales if key.rpartition(".")[0] in owners]:
        array = unclaimed.pop(key)
        if owners[key.rpartition(".")[0]] and isinstance(array, Blob):
            inventory.add_whole(key, array, key + ACTIVATION, array.shape)
            shapes[key + ACTIVATION] = array.shape
        else:
            inventory.drop(key, MTP_DROPPED)
    for key in unclaimed:
        if _ROTARY_TABLE.search(key):
            inventory.drop(key, ROTARY_DROPPED)
        elif not family.other_mtp or not re.match(family.other_mtp, key):
            inventory.unknown(key)
        elif keep_mtp:
            raise NoFamilyError(
                f"{store.url} has MTP layers ({key!r}), and nothing has shown how a trainer holds those of "
                f"{family.model_type}. Use --mtp drop."
            )
        else:
            inventory.drop(key, MTP_DROPPED)
    tensors = inventory.tensors(shapes, model.family.model_type, lambda name: keys.get(name, name), reading.tower)
    # Scales cannot always follow their weights into a fused array, so a quantised model keeps its own spelling.
    fused = bool(encodings) and isinstance(model.family.names.get("experts.down"), Fused)
    kept = kept._replace(family=as_spelt(family if fused else kept.family, kept.arch, lambda: arrays, always=fused))
    return Checkpoint(FORMAT, store, {}, kept, tensors, inventory.replicas, inventory.dropped, encodings=encodings)


def oriented(model: Description, arrays: Arrays) -> Family:
    """Where a family has one key for fused experts and for their transpose, the spelling that fits both arrays.

    gate_up and down cannot both be square, so at most one fits.
    """
    family = model.family
    arch = model.arch
    for names in family.other_names if arch.moe_layers else ():
        for prefixes in family.prefixes:
            fused = [entry for entry in layer_entries(names, prefixes, arch, arch.moe_layers[0]) if entry.fused]
            if fused and all(e.key in arrays and arrays[e.key].shape == e.stored_shape for e in fused):
                changed = {name: named for name, named in names.items() if isinstance(family.names[name], Fused)}
                return dataclasses.replace(
                    family, names={**family.names, **changed}, other_names=(*family.other_names, family.names)
                )
    return family


def _has_own_head(side_files: SideFiles, arch: Arch, stored: Callable[[], Container[str]]) -> bool:
    """Whether the weights hold an output layer, though the folder's config ties it."""
    if not arch.tied:
        return False
    family = family_of(side_files.config() or {})
    untied = dataclasses.replace(arch, tied=False, labels=0, mtp_layers=0)
    spellings = itertools.chain(entries(family, untied), other_entries(family, untied))
    return any(entry.members == [("head",)] and entry.key in stored() for entry in spellings)


def mtp_layers(model: Description, keys: Container[str]) -> int:
    marker = model.family.names.get("mtp.proj")
    first = model.arch.layers
    spelt = (
        {f"{prefixes.before('mtp.', layer, first)}{marker}" for layer in range(first, first + MAX_COUNT["mtp_layers"])}
        for prefixes in (model.family.prefixes if marker else ())
    )
    return max((sum(key in keys for key in markers) for markers in spelt), default=0)
