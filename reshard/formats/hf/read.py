"""Open a Hugging Face checkpoint."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container

from reshard.checkpoint.checkpoint import Checkpoint, Description, Limit, ReadOptions
from reshard.checkpoint.describe import describe, with_either_tokenizer, with_head, with_mtp
from reshard.checkpoint.guess import family_in, with_guess_of
from reshard.checkpoint.inventory import MTP_DROPPED, CoverError, UnknownKeysError
from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.containers.blob import Blob
from reshard.containers.shard_index import BIN_INDEX, INDEX
from reshard.containers.sharded import Arrays
from reshard.encodings import registry
from reshard.encodings.base import UndecodableError
from reshard.errors import InputError
from reshard.families.family import NoFamilyError
from reshard.families.fields import MAX_COUNT
from reshard.formats.hf import chunked_qkv, keyed, strays, undecoded, value_head
from reshard.formats.hf import files as hf_files
from reshard.formats.hf.claims import ArrayClaims
from reshard.formats.hf.files import BIN_SHARD, omitted_mtp, read_arrays, two_saves
from reshard.formats.hf.in_memory import state_dict
from reshard.formats.hf.keys import entries, other_entries
from reshard.formats.hf.mtp_keys import mtp_keys
from reshard.formats.hf.parts import with_parts
from reshard.formats.hf.stored_spelling import in_stored_spelling, oriented
from reshard.model import Arch
from reshard.storage import FileInfo, Reader

FORMAT = hf_files.FORMAT


def read(store: Reader, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    side_files = SideFiles.among(store, files)
    hf_files.require_usual_entry(store, files, side_files.config() or {})
    stored = functools.cache(lambda: read_arrays(store, files))  # a bad config is refused before any header is read
    try:
        model = described(store, side_files, stored, reading)
        unindexed_mtp = _mtp_apart(model, store, files, stored())
        arrays = chunked_qkv.apart(model, {**with_prefix(model, stored()), **unindexed_mtp})
        any_head = bool(model.arch.labels)
        of_model = functools.partial(in_any_spelling, model, reading=reading, store=store, any_head=any_head)
        checkpoint = with_parts(model, arrays, of_model, saved_keys=stored())
    except NoFamilyError as error:
        unindexed_mtp = {}
        checkpoint = by_key(store, side_files, stored, reading, error)
    except UndecodableError as error:
        unindexed_mtp = {}
        checkpoint = undecoded.read(store, side_files, stored, reading, error)
    if unindexed_mtp and reading.keep_mtp:
        checkpoint.unrunnable = "its MTP layers are in a file that its index omits"

    weight_files = {blob.path for blob in itertools.chain(stored().values(), unindexed_mtp.values())}
    carried = checkpoint.model.side_files
    if checkpoint.quantised and not reading.like:
        carried = carried.vouched_by(side_files)
    carried = carried.without_unsorted([*weight_files, INDEX, BIN_INDEX])
    checkpoint.model = checkpoint.model._replace(side_files=carried, saved_arch=checkpoint.model.arch)
    checkpoint.files = files
    checkpoint.warnings = list(checkpoint.model.warnings)

    bin_files = set(filter(BIN_SHARD.fullmatch, files))
    unread = bin_files - weight_files
    if unread and bin_files & weight_files:  # beside safetensors, they are only a copy
        checkpoint.gaps.append(two_saves(store.url, sorted(unread)))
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
    """Open a model that has no family. `error` says why, and is raised for a request that only a family can meet."""
    if not reading.keep_mtp:
        raise error
    config = side_files.config()
    like = reading.like
    if like:
        if config and like.config() != config:
            raise error
        config = (side_files | like).config()
    checkpoint = keyed.read(store, stored(), config or {}, side_files, Limit([FORMAT], str(error)))
    if like:
        checkpoint.model = with_either_tokenizer(checkpoint.model, side_files, like)
    return checkpoint


def described(store: Reader, side_files: SideFiles, stored: Callable[[], Arrays], reading: ReadOptions) -> Description:
    """The model that the folder's config describes, or that of --like."""
    side_files = with_guess_of(side_files, reading.like)

    def outdated(arch: Arch) -> list[str]:
        if value_head.WEIGHT in stored():
            return list(value_head.OF_A_CLASSIFIER)
        return ["tied"] if _has_own_head(side_files, arch, stored) else []

    model = describe(side_files, reading.like, outdated)
    if model is None:
        raise InputError(
            f"{store.name(CONFIG)} is missing. Finish the download or conversion, or give a config with --like."
        )
    if saved_config := side_files.config():  # how these bytes are quantised is not for --like to say
        model = model._replace(config=registry.quantised_like(model.config, saved_config))
    registry.declared(model.config)  # raises for a form that we cannot decode
    return model


def with_prefix(model: Description, arrays: Arrays) -> Arrays:
    """The arrays under the family's keys, where a bare decoder was saved, or a wrapper around the whole model."""
    spellings = [(prefixes, prefixes.fill(prefixes.embed)) for prefixes in model.family.prefixes]
    if not model.arch.layers or any(embed in arrays for _, embed in spellings):
        return arrays
    for prefixes, embed in spellings:
        if embed.removeprefix(prefixes.body) in arrays:
            heads = (f"{prefixes.head}lm_head.", f"{prefixes.head}score.")
            return {key if key.startswith(heads) else prefixes.body + key: array for key, array in arrays.items()}
        wrappers = [key.removesuffix(embed) for key in arrays if key.endswith(f".{embed}")]
        for wrapper in wrappers:
            if all(key.startswith(wrapper) or key in value_head.KEYS for key in arrays):
                return {key.removeprefix(wrapper): array for key, array in arrays.items()}
    return arrays


def in_any_spelling(
    model: Description, arrays: Arrays, reading: ReadOptions, store: Reader, any_head: bool
) -> Checkpoint:
    """The checkpoint that these arrays hold. Stray keys are rare, so they are looked for only if it is refused."""
    if value_head.is_the_score(model, arrays):
        return _with_value_head_as_score(model, arrays, reading, store)
    try:
        return index(as_stored(model, arrays, any_head), arrays, reading, store)
    except (UnknownKeysError, CoverError):
        in_place = strays.put_back(model, arrays)
        if in_place.keys() == arrays.keys():
            raise
    return _renamed_to(in_place, index(as_stored(model, in_place, any_head), in_place, reading, store))


def _with_value_head_as_score(model: Description, arrays: Arrays, reading: ReadOptions, store: Reader) -> Checkpoint:
    scored = value_head.as_score(model, arrays)
    checkpoint = in_any_spelling(model, scored, reading, store, any_head=True)
    if outputs := value_head.output_keys(model, arrays):
        checkpoint.dropped[value_head.OUTPUT_DROPPED] = outputs
    return _renamed_to(checkpoint.arrays or scored, checkpoint)


def _renamed_to(arrays: Arrays, checkpoint: Checkpoint) -> Checkpoint:
    """Let the forward check find the checkpoint's arrays under these keys, which are not those of its files."""
    if checkpoint.quantised:
        checkpoint.unrunnable = "its quantised weights are under keys that transformers may not read"
    else:
        checkpoint.arrays = arrays
    return checkpoint


def as_stored(model: Description, arrays: Arrays, any_head: bool) -> Description:
    """The model with the MTP layers that the arrays show, and with `any_head`, with their value head."""
    if any_head:
        model = _with_stored_head(model, arrays)
    return with_mtp(model, mtp_layers(model, arrays))


def _with_stored_head(model: Description, arrays: Arrays) -> Description:
    for prefixes in model.family.prefixes:
        key = prefixes.fill(prefixes.score)
        if key not in arrays or len(arrays[key].shape) != 2:
            continue
        labels = arrays[key].shape[0]
        if model.arch.labels in (0, labels):
            model = with_head(model, labels, bias=key.removesuffix("weight") + "bias" in arrays)
    return model


def index(model: Description, arrays: Arrays, reading: ReadOptions, store: Reader) -> Checkpoint:
    """The checkpoint that these arrays hold. Refuses an array that is unknown, and a tensor that is incomplete."""
    of_mtp: set[str] = set()
    if not reading.keep_mtp:
        of_mtp = mtp_keys(model, arrays)
        model = with_mtp(model, 0)
        arrays = {key: array for key, array in arrays.items() if key not in of_mtp}
    family = oriented(model, arrays)
    claims = ArrayClaims(model, arrays, reading, store.url)
    claims.claim_all(itertools.chain(entries(family, model.arch), other_entries(family, model.arch), state_dict(model)))
    inventory = claims.inventory
    for key in sorted(of_mtp):
        inventory.drop(key, MTP_DROPPED)
    tensors = inventory.tensors(
        claims.shapes, family.model_type, lambda name: claims.keys.get(name, name), reading.tower, claims.encodings
    )
    if claims.encodings and model.family.fuses_experts:
        # Scales cannot always follow their weights into a fused array, so a quantised model keeps its own spelling.
        written = in_stored_spelling(family, model.arch, lambda: arrays, always=True)
    else:
        written = in_stored_spelling(model.family, model.arch, lambda: arrays)
    if reading.drop_dummy_heads:
        inventory.drop_dummy_heads()
    model = model._replace(family=written)
    return Checkpoint(FORMAT, store, {}, model, tensors, inventory.dropped, padding=inventory.padding)


def _has_own_head(side_files: SideFiles, arch: Arch, stored: Callable[[], Container[str]]) -> bool:
    """Whether the weights hold an output layer, though the folder's config ties it."""
    if not arch.tied:
        return False
    family = family_in(side_files)
    untied = dataclasses.replace(arch, tied=False, labels=0, mtp_layers=0)
    spellings = itertools.chain(entries(family, untied), other_entries(family, untied))
    return any(entry.members == [("head",)] and entry.key in stored() for entry in spellings)


def mtp_layers(model: Description, keys: Container[str]) -> int:
    """How many MTP layers these keys hold. Each has one projection and one norm of the embedding, as no other has."""
    names = model.family.names
    first = model.arch.layers
    layers = range(first, first + MAX_COUNT["mtp_layers"])
    most = 0
    for prefixes, name in itertools.product(model.family.prefixes, names.keys() & {"mtp.proj", "mtp.embed_norm"}):
        possible = {f"{prefixes.before('mtp.', layer, first)}{names[name]}" for layer in layers}
        most = max(most, len([key for key in possible if key in keys]))
    return most
