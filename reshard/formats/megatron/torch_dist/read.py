"""Open a torch_dist checkpoint, from its index alone."""

from collections.abc import Iterable, Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.describe import with_mtp
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import MTP_DROPPED, OPTIMIZER_DROPPED, STATE_DROPPED, Inventory
from reshard.containers import dcp, unpickle
from reshard.containers.blob import Blob
from reshard.containers.megatron_state import COMMON_ITEM, OPTIMIZER_KEY, read_common_state
from reshard.formats.megatron import builds, minus_one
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
    checkpoint, arch = from_index(store, files, reading, index, common.value if common else {})
    state = dcp.Index(
        {key: tensor for key, tensor in index.tensors.items() if OPTIMIZER_KEY.match(key)},
        {key: blob for key, blob in index.objects.items() if OPTIMIZER_KEY.match(key)},
    )
    checkpoint.optimizer = in_dist.find(checkpoint, state, common, arch)
    return checkpoint


def from_index(
    store: Reader, files: dict[str, FileInfo], reading: ReadOptions, index: dcp.Index, common: Mapping[str, Any]
) -> tuple[Checkpoint, Arch]:
    """Its weights, and the architecture as saved, with any MTP layers."""
    weights = {}
    inventory = Inventory(store.url)
    for key, tensor in sorted(index.tensors.items()):
        if is_weight(key):
            weights[key] = tensor
        else:
            inventory.drop(key, OPTIMIZER_DROPPED if OPTIMIZER_KEY.match(key) else STATE_DROPPED)
    for key in index.objects.keys() - {COMMON_ITEM}:
        inventory.drop(key, OPTIMIZER_DROPPED if OPTIMIZER_KEY.match(key) else STATE_DROPPED)
    language, vision = tower.split(weights)
    rows = matrix(language[EMBEDDING].shape)[0] if EMBEDDING in language else 0
    chunks = [(at[0], blob) for at, blob in language[EMBEDDING].chunks if at] if rows else []
    shapes = {key: tensor.shape for key, tensor in vision.items()}
    head = head_of({key: tensor.shape for key, tensor in language.items()})
    evidence = Evidence(
        FORMAT, lambda: _arrays(weights.values()), count_mtp_layers(language), rows, shapes, 1, chunks, language, head
    )
    run = read_saved_run(store, files, common)
    identity = identify(store, files, run, common.get("iteration"), reading, evidence)
    model = identity.model if reading.keep_mtp else with_mtp(identity.model, 0)
    heads = internvit.stored_heads(model.arch, evidence.tower)

    def unknown(params: Params) -> int:
        mapper = Mapper(params, inventory)
        towered = tower.Tower(params, heads=heads)
        kept = (item for item in language.items() if reading.keep_mtp or not item[0].startswith("mtp."))
        return sum(not mapper.placement(*item) for item in kept) + sum(not towered.find(k) for k in vision)

    params = builds.of_keys(model, identity.run, unknown, is_hybrid(language, identity.run.args))
    mapper = Mapper(params, inventory)
    foreign = {}
    for key, tensor in language.items():
        if key.startswith("mtp.") and not reading.keep_mtp:
            inventory.drop(key, MTP_DROPPED)
        elif not mapper.add(key, tensor):
            foreign[key] = tensor
    # A known tensor of another layer shows a wrong config, and without saved args so may any other.
    if foreign and identity.run.has_architecture and not any(_is_misplaced(key, params) for key in foreign):
        model, warning = keyed.carry(model, foreign, index.objects, inventory, FORMAT)
        identity.warnings.append(warning)
    else:
        for key in foreign:
            inventory.unknown(key)
    lookup = tower.Tower(params, heads=heads)
    for key, tensor in vision.items():
        if found := lookup.find(key):
            mapper.add_chunks(key, tensor, Placement(*found), zero_padding=True)
        else:
            inventory.unknown(key)
    stacked = any(key.number is None for key in map(layer_key, language.keys() - foreign.keys()) if key)
    details = FormatDetails()
    if language:
        key_scheme = "stacked" if stacked else "per-layer"
        details = FormatDetails(key_scheme=key_scheme, layer_spec=_spec(params, language, index))
    checkpoint = opened(FORMAT, store, files, identity._replace(model=model), params, inventory, reading, details, rows)
    checkpoint.model = builds.remembering(checkpoint, params.build)
    checkpoint.tensors = minus_one.as_recorded(checkpoint, common)
    return checkpoint, identity.model.arch


def _arrays(tensors: Iterable[dcp.Chunked]) -> list[list[Blob]]:
    """The chunks of each stored array. A key that is an alias of another counts once."""
    by_first_chunk = {}
    for tensor in tensors:
        if tensor.chunks:
            by_first_chunk[tensor.chunks[0].blob] = [chunk.blob for chunk in tensor.chunks]
    return list(by_first_chunk.values())


def _is_misplaced(key: str, params: Params) -> bool:
    parsed = layer_key(key)
    known = (site.module.keyed for _, site in params.sites())
    return key in logical_tensors(params.arch) if not parsed else any(parsed.rest in names for names in known)


def is_weight(key: str) -> bool:
    return not OPTIMIZER_KEY.match(key) and "._extra_state" not in key


def _spec(params: Params, tensors: Iterable[str], index: dcp.Index) -> str:
    """Whose names the checkpoint has. Where the specs' tensors agree, only one of them gives the norms a state."""
    held = {key.rest for key in map(layer_key, tensors) if key}
    differing = [param for _, site in params.sites() for param in site.module.params if param.local_key != param.name]
    stateful = any("final_layernorm._extra" in key for key in index.objects)
    te = stateful and all(param.name in held for param in differing)
    local = not params.needs_te and all(param.local_key in held for param in differing)
    return "both" if te and local else "local" if local else "te"


def common_state(store: Reader, files: dict[str, FileInfo], index: dcp.Index) -> dict[str, Any]:
    common = _common(store, files, index)
    return unpickle.fields(common and common.value)


def _common(store: Reader, files: dict[str, FileInfo], index: dcp.Index) -> Pickled | None:
    common = read_common_state(store, files, index)
    return Pickled(common.archive, common.fields) if common else None
