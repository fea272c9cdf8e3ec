"""Open a torch_dist checkpoint, from its index alone."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.describe import with_mtp
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import MTP_DROPPED, OPTIMIZER_DROPPED, STATE_DROPPED, Inventory, recomputed
from reshard.checkpoint.saved_run import SavedRun
from reshard.containers import dcp, unpickle
from reshard.containers.blob import Blob
from reshard.containers.megatron_state import COMMON_ITEM, OPTIMIZER_KEY, read_common_state
from reshard.formats.megatron import builds, minus_one, rng, run_state
from reshard.formats.megatron.args.saved_run import read_saved_run
from reshard.formats.megatron.evidence import Evidence, head_of
from reshard.formats.megatron.identify import identify
from reshard.formats.megatron.keys import count_mtp_layers, is_hybrid, layer_key
from reshard.formats.megatron.opened import opened
from reshard.formats.megatron.optimizer import in_dist
from reshard.formats.megatron.optimizer.state_dict import Pickled
from reshard.formats.megatron.params import EMBEDDING, Params
from reshard.formats.megatron.torch_dist import keyed
from reshard.formats.megatron.torch_dist.chunks import Mapper, Placement
from reshard.formats.megatron.torch_dist.weight_shards import FLAG, WeightShards
from reshard.formats.megatron.towers import internvit, tower
from reshard.model import Arch, logical_tensors, matrix
from reshard.storage import FileInfo, Reader

FORMAT = "megatron"
MARKER = "metadata.json"
_NEMO = "module."  # what NeMo 2 puts before every key


def read(store: Reader, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    index = dcp.read_index(store, files)
    if all(key.startswith(_NEMO) for key in index.tensors if is_weight(key) and "." in key):
        index = dcp.Index(
            {key.removeprefix(_NEMO): tensor for key, tensor in index.tensors.items()},
            {key.removeprefix(_NEMO): blob for key, blob in index.objects.items()},
        )
    common = _common(store, files, index)
    saved = common.value if common else {}
    checkpoint, arch = from_index(store, files, reading, index, saved)
    state = dcp.Index(
        {key: tensor for key, tensor in index.tensors.items() if OPTIMIZER_KEY.match(key)},
        {key: blob for key, blob in index.objects.items() if OPTIMIZER_KEY.match(key)},
    )
    checkpoint.optimizer = in_dist.find(checkpoint, state, common, arch)
    if generators := rng.objects_among(index.objects):
        run_state.offer_rng(checkpoint, functools.partial(rng.from_objects, store, generators))
    return checkpoint


def from_index(
    store: Reader, files: dict[str, FileInfo], reading: ReadOptions, index: dcp.Index, common: Mapping[str, Any]
) -> tuple[Checkpoint, Arch]:
    """The checkpoint's weights, and its architecture as saved, with any MTP layers that are being dropped."""
    inventory = Inventory(store.url)
    weights = _weights(index, inventory)
    language, vision = tower.split(weights)
    run = read_saved_run(store, files, common)
    weight_shards = WeightShards(run.args)
    evidence = _evidence(weights, language, vision, weight_shards)
    identity = identify(store, files, run, common.get("iteration"), reading, evidence)
    model = identity.model if reading.keep_mtp else with_mtp(identity.model, 0)
    weight_shards.require_known_rows(language, model.arch.vocab)
    heads = internvit.stored_heads(model.arch, evidence.tower)
    kept = {}
    for key, tensor in language.items():
        if key.startswith("mtp.") and not reading.keep_mtp:
            inventory.drop(key, MTP_DROPPED)
        else:
            kept[key] = tensor

    def count_unknown(params: Params) -> int:
        mapper = Mapper(params, inventory, weight_shards)
        built_tower = tower.Tower(params, heads=heads)
        unknown = [key for key, tensor in kept.items() if not mapper.placement(key, tensor)]
        unknown += [key for key in vision if not built_tower.find(key)]
        return len(unknown)

    params = builds.of_keys(model, identity.run, count_unknown, is_hybrid(language, identity.run.args))
    mapper = Mapper(params, inventory, weight_shards)
    foreign = _add_language(kept, mapper, inventory)
    # Unknown tensors are copied only if the config is beyond doubt: saved args confirm it, and none is misplaced.
    if foreign and identity.run.has_architecture and not any(_is_misplaced(key, params) for key in foreign):
        model, warning = keyed.carry(model, foreign, index.objects, inventory, FORMAT)
        identity.warnings.append(warning)
    else:
        for key in foreign:
            inventory.unknown(key)
    _add_tower(vision, tower.Tower(params, heads=heads), mapper, inventory)

    details = FormatDetails()
    if language:
        key_scheme = _key_scheme(language.keys() - foreign.keys())
        details = FormatDetails(key_scheme=key_scheme, layer_spec=_spec(params, language, index, run))
    rows = evidence.vocab_rows
    checkpoint = opened(FORMAT, store, files, identity._replace(model=model), params, inventory, reading, details, rows)
    checkpoint.model = builds.remembering(checkpoint, params.build)
    checkpoint.tensors = minus_one.as_recorded(checkpoint, common)
    checkpoint.run_state = run_state.found(checkpoint, inventory, common)
    if mapper.has_dropped_rows:
        checkpoint.run_state = checkpoint.run_state._replace(padding={})  # its shards' own lies among those rows
        checkpoint.unrunnable = f"{FLAG} has padded its weights, for the layout that saved them"
    return checkpoint, identity.model.arch


def _add_language(tensors: Mapping[str, dcp.Chunked], mapper: Mapper, inventory: Inventory) -> dict[str, dcp.Chunked]:
    """Add the language model's tensors to the inventory, and return those that no block knows."""
    foreign = {}
    for key, tensor in tensors.items():
        if mapper.add(key, tensor):
            continue
        if rule := recomputed(key):
            inventory.drop(key, rule)
        else:
            foreign[key] = tensor
    return foreign


def _add_tower(tensors: Mapping[str, dcp.Chunked], built: tower.Tower, mapper: Mapper, inventory: Inventory) -> None:
    for key, tensor in tensors.items():
        if known := built.find(key):
            mapper.add_chunks(key, tensor, Placement(known.param, known.prefix, known.axes), zero_padding=True)
        else:
            inventory.unknown(key)


def _key_scheme(keys: Iterable[str]) -> str:
    in_layers = filter(None, map(layer_key, keys))
    return "stacked" if any(key.number is None for key in in_layers) else "per-layer"


def _weights(index: dcp.Index, inventory: Inventory) -> dict[str, dcp.Chunked]:
    """The index's weights, in the order of their keys. All else is noted as dropped."""
    weights = {key: index.tensors[key] for key in sorted(index.tensors) if is_weight(key)}
    others = [*sorted(index.tensors.keys() - weights.keys()), *(index.objects.keys() - {COMMON_ITEM})]
    for key in others:
        inventory.drop(key, OPTIMIZER_DROPPED if OPTIMIZER_KEY.match(key) else STATE_DROPPED)
    return weights


def _evidence(
    weights: Mapping[str, dcp.Chunked],
    language: Mapping[str, dcp.Chunked],
    vision: Mapping[str, dcp.Chunked],
    weight_shards: WeightShards,
) -> Evidence:
    """What the index shows of the model."""
    rows = matrix(language[EMBEDDING].shape)[0] if EMBEDDING in language else 0
    embedding = []
    if rows:
        embedding = [(offsets[0], blob) for offsets, blob in language[EMBEDDING].chunks if offsets]
        if padding := weight_shards.vocabulary_padding(rows):
            rows = weight_shards.vocabulary_rows(rows)
            placed = [(padding.real_rows(top, matrix(blob.shape)[0]), blob) for top, blob in embedding]
            embedding = [(real.start, blob) for real, blob in placed if real]
    return Evidence(
        FORMAT,
        arrays=lambda: _arrays(weights.values()),
        mtp_layers=count_mtp_layers(language),
        vocab_rows=rows,
        tower={key: tensor.shape for key, tensor in vision.items()},
        embedding=embedding,
        keys=language,
        head=head_of({key: tensor.shape for key, tensor in language.items()}),
    )


def _arrays(tensors: Iterable[dcp.Chunked]) -> list[list[Blob]]:
    """The chunks of each stored array. A key that is an alias of another counts once."""
    by_first_chunk = {}
    for tensor in tensors:
        if tensor.chunks:
            by_first_chunk[tensor.chunks[0].blob] = [chunk.blob for chunk in tensor.chunks]
    return list(by_first_chunk.values())


def _is_misplaced(key: str, params: Params) -> bool:
    """Whether the model has a tensor of this name, though not where this one is."""
    parsed = layer_key(key)
    if not parsed:
        return key in logical_tensors(params.arch)
    return any(parsed.rest in site.module.keyed for _, site in params.sites())


def is_weight(key: str) -> bool:
    return not OPTIMIZER_KEY.match(key) and "._extra_state" not in key


def _spec(params: Params, tensors: Iterable[str], index: dcp.Index, run: SavedRun) -> str:
    """Whose names the checkpoint has. Where the specs' tensors agree, only one of them gives the norms a state."""
    saved = {key.rest for key in map(layer_key, tensors) if key}
    differing = [param for _, site in params.sites() for param in site.module.params if param.local_key != param.name]
    stateful = any("final_layernorm._extra" in key for key in index.objects)
    if run.drops_extra_state:
        stateful = run.args.get("transformer_impl") != "local"
    te = stateful and all(param.name in saved for param in differing)
    local = not params.needs_te and all(param.local_key in saved for param in differing)
    if not local:
        return "te"
    return "both" if te else "local"


def common_state(store: Reader, files: dict[str, FileInfo], index: dcp.Index) -> dict[str, Any]:
    common = _common(store, files, index)
    return unpickle.fields(common.value) if common else {}


def _common(store: Reader, files: dict[str, FileInfo], index: dcp.Index) -> Pickled | None:
    common = read_common_state(store, files, index)
    return Pickled(common.archive, common.fields) if common else None
