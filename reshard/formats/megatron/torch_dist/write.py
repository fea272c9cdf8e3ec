"""Lay out a torch_dist checkpoint: chunks within the target's ranks, packed into the parts of its files."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reshard.checkpoint.target import Contents, Directory, OutArray, Target, WriteOptions, mixed
from reshard.containers import dcp, torchzip
from reshard.containers.blob import Blob
from reshard.containers.megatron_state import COMMON
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.formats.megatron import builds, familyless, minus_one, rng
from reshard.formats.megatron.common_state import EXTRA_STATE, EXTRA_STATE_RECORD, TargetCommonState
from reshard.formats.megatron.keys import layer_key
from reshard.formats.megatron.optimizer import algorithms, frozen, resuming, to_buckets
from reshard.formats.megatron.optimizer.roles import in_role
from reshard.formats.megatron.optimizer.state_keys import StateKeys
from reshard.formats.megatron.params import EMBEDDING, EXPERTS, FINAL_NORM, OUTPUT, Param, Params, Site, vocabulary
from reshard.formats.megatron.torch_dist import keyed
from reshard.formats.megatron.torch_dist.read import MARKER
from reshard.formats.megatron.torch_dist.shards import ITEM_OVERHEAD, ChunkFiles, bands, item_frame
from reshard.formats.megatron.towers.tower import LAYERS, Tower, language_prefix
from reshard.loaders import LOADERS
from reshard.model import Arch, Shape, matrix
from reshard.pieces import PADDING, Box, Piece, new

STATE_FILE = "__extra_state.distcp"
LEAST_CUT = 1 << 20  # bytes. No --max-shard-size has a parameter cut finer, since the index grows with its chunks
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


class Slot(NamedTuple):
    """One layer's or expert's share of a key."""

    prefix: str  # of the key
    param: Param
    logical: str  # the prefix of its logical tensors
    ranks: int
    position: tuple[int, ...] = ()  # on the stacked axes
    axes: tuple[int, ...] = ()


class _Item(NamedTuple):
    """A chunk of every slot of one key."""

    room: int  # to make before it, for itself and its siblings
    corner: Shape  # after the stacked axes
    shape: Shape
    geometry: list[Piece]
    others: tuple[str, ...]  # the tensors in it besides the parameter's first
    head: bytes
    size: int
    directory: Directory


class _PackedKey(NamedTuple):
    name: str
    whole: dcp.Chunked
    items: list[_Item]


def write(contents: Contents, writing: WriteOptions) -> Target:
    arch = contents.model.arch
    params = builds.to_write(contents.model, writing)
    spec = _layer_spec(params, writing)
    job = to_buckets.job_spec(contents, writing, params, te=spec != "local")
    common = TargetCommonState(contents, writing, params, "torch_dist", job.te, job.grouped)
    buckets = None
    if to_buckets.is_needed(contents):
        buckets = to_buckets.BucketWriter(contents, writing, params, job, common.vocab_rows)
        common.args |= buckets.saved_args()
    if contents.training:
        common.args |= resuming.precision_args(contents, by_position=bool(buckets))
    state_keys = StateKeys(contents)

    def slots(stacked: bool) -> Iterator[Slot]:
        yield from _tower_slots(params, writing.layout.tp)
        yield from _slots(contents, params, writing, common.vocab_rows, stacked)

    scheme = _key_scheme(contents, writing)
    stacked = _stacked(params, scheme)
    if contents.training and not buckets:
        stacked = state_keys.stays_stacked(slots, stacked, is_free=scheme == "auto")
    packer = _Packer(contents, writing, spec)
    states = _ExtraStates(packer.index.objects, arch, spec)
    for slot in slots(stacked):
        packer.add(slot)
        if contents.training and not buckets:
            for role, prefix in state_keys.of(slot.logical + slot.param.strips[0].tensor).items():
                packer.add(slot._replace(prefix=prefix + slot.prefix, param=in_role(slot.param, role)))
        states.add_of(slot)
    for tensor in arch.keyed:
        packer.add_keyed(tensor.key, tensor.key, tensor.shape)
        for role, prefix in state_keys.of(tensor.key).items():
            packer.add_keyed(prefix + tensor.key, tensor.key + role, tensor.shape)
        states.add(tensor.states)
    if params.build.hybrid:
        states.add([f"{language_prefix(params)}output_layer._extra_state/shard_0_1"])
    small = {STATE_FILE: states.file, COMMON: _common_file(contents, writing, params, common, stacked, buckets)}
    if buckets:
        small |= buckets.pack(packer.index, packer.shards, packer.limit)
    small |= rng.list_in(packer.index.objects, contents.rng, writing.layout)
    files = packer.shards.files()
    entry = {dcp.INDEX: dcp.index_bytes(packer.index), MARKER: json.dumps(_BACKENDS).encode()}
    target = common.target(files, small, entry)
    target.warnings += resuming.precision_notes(contents, by_position=bool(buckets))
    if contents.training:
        target.warnings += frozen.notes(params, common.args, contents.tensors)
        target.warnings += algorithms.layout_notes(contents.training.settings, writing.layout)
    target.undecided = builds.undecided(contents.model, writing)
    return target


def _layer_spec(params: Params, writing: WriteOptions) -> str:
    if params.needs_te and writing.layer_spec != "local":
        return "te"
    return writing.layer_spec or "both"


def _common_file(
    contents: Contents,
    writing: WriteOptions,
    params: Params,
    common: TargetCommonState,
    stacked: bool,
    buckets: to_buckets.BucketWriter | None,
) -> bytes:
    arch = contents.model.arch
    metadata: dict[str, object] = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    # A tower of Megatron's own layers is always stacked, and would obey this too.
    if not stacked and len(arch.moe_layers) in (0, arch.layers) and not Tower(params).layers:
        metadata["non_homogeneous_layers"] = True  # Megatron-LM hands this to the model, which then asks per layer
    saved = common.state() | minus_one.record(contents.encodings) | {"content_metadata": metadata}
    if not contents.training:
        return torchzip.small_archive(saved)
    progress, records = resuming.common_entries(contents, contents.training, writing.layout, metadata)
    saved |= progress
    if buckets:
        saved |= buckets.common_entries(metadata)
    return torchzip.small_archive(saved, records)


class _ExtraStates:
    """Lists each module's _extra_state among an index's objects. They are all the same, and share one file."""

    def __init__(self, objects: dict[str, Blob], arch: Arch, spec: str) -> None:
        self.file = torchzip.small_archive([EXTRA_STATE], EXTRA_STATE_RECORD)
        self._blob = Blob(STATE_FILE, 0, len(self.file), "uint8", ())
        self._objects = objects
        self._arch = arch
        self._spec = spec
        self._around: dict[tuple[str, Param], list[tuple[str, str]]] = {}  # what is before and after a slot's position

    def add(self, keys: Iterable[str]) -> None:
        self._objects.update(dict.fromkeys(keys, self._blob))

    def add_of(self, slot: Slot) -> None:
        identity = (slot.prefix, slot.param)
        around = self._around.get(identity)
        if around is None:
            modules = (*_stateful(slot, self._arch, self._spec), *slot.param.neighbours)
            axes = _dotted(slot.axes or (1,))
            around = [(f"{slot.prefix}{module}._extra_state/shard_", axes) for module in modules]
            self._around[identity] = around
        for before, axes in around:
            self._objects[f"{before}{_dotted(slot.position or (0,))}_{axes}"] = self._blob


@functools.lru_cache(4096)
def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _key_scheme(contents: Contents, writing: WriteOptions) -> str:
    """Where the keys that are carried, or the arguments, decide which the loader asks for, they choose."""
    model = contents.model
    asked = writing.key_scheme
    carried = [layer_key(tensor.key) for tensor in model.arch.keyed]
    layered = [key for key in carried if key and not key.mtp]
    needed = asked
    if layered:
        needed = "stacked" if layered[0].number is None else "per-layer"
    if model.family_name is None and familyless.lists_layers(contents.saved_run.args):
        needed = "per-layer"
    if asked not in ("auto", needed):
        raise InputError(f"What is carried as it was saved needs {needed} keys. Leave out --key-scheme.")
    return needed


def _stacked(params: Params, scheme: str) -> bool:
    if scheme == "stacked" and not params.stackable:
        raise InputError("The model has layers of several kinds, which cannot be stacked. Use --key-scheme per-layer.")
    if scheme == "stacked" and params.listed:
        raise InputError(f"{LOADERS[params.build.loader].title} asks for keys by layer. Leave out --key-scheme.")
    return params.stackable and scheme != "per-layer" and not params.listed


def _tower_slots(params: Params, tp: int) -> Iterator[Slot]:
    tower = Tower(params, tp)
    yield from (Slot("", dataclasses.replace(param, name=tower.key(param.name)), "", tp) for param in tower.single)
    for layer in range(tower.layers):
        for param in tower.per_layer:
            yield Slot(tower.key(LAYERS), param, tower.logical.format(layer), tp, (layer,), (tower.layers,))


def _slots(contents: Contents, params: Params, writing: WriteOptions, vocab_rows: int, stacked: bool) -> Iterator[Slot]:
    model = contents.model
    arch = model.arch
    if not arch.layers:
        return
    tp = writing.layout.tp
    root = language_prefix(params)

    def layer_slots(prefix: str, site: Site, stacked: bool) -> Iterator[Slot]:
        def place(key: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
            """The layer's position on the key's stacked axes, and those axes."""
            if not stacked:
                return (), ()
            holders = params.holders[key]
            return (holders.index(site),), (len(holders),)

        for param in site.module.params:
            for part in param.keyed:
                yield Slot(prefix, part, site.logical, tp, *place(part.name))
        if site.module.expert:
            module = f"{prefix}{site.module.inner}{EXPERTS}experts."
            position, axes = place(EXPERTS)
            axes = (*axes, arch.experts)
            etp = writing.layout.etp
            logicals = [f"{site.logical}experts.{expert}." for expert in range(arch.experts)]
            positions = [(*position, expert) for expert in range(arch.experts)]
            for expert, param in site.module.routed(arch.experts, model.family.fuses_experts):
                yield new(Slot, (module, param, logicals[expert], etp, positions[expert], axes))

    yield Slot(root, vocabulary(EMBEDDING, arch, vocab_rows, contents.tensors), "", tp)
    yield from (Slot(root, param, "", tp) for param in params.first)
    for number, site in enumerate(params.decoder):
        prefix = f"{root}decoder.layers." if stacked else f"{root}decoder.layers.{number}."
        yield from layer_slots(prefix, site, stacked)
    yield from (Slot(root, param, "", tp) for param in params.final)
    if not arch.tied:
        yield Slot(root, vocabulary(OUTPUT, arch, vocab_rows, contents.tensors), "", tp)
    for prefix, site in params.mtp_sites():
        yield from layer_slots(root + prefix, site, False)


def _stateful(slot: Slot, arch: Arch, spec: str) -> list[str]:
    """The modules whose _extra_state a loading job may ask for."""
    # Where Transformer Engine is installed, a dense local-spec model still takes its final norm from it.
    te = spec != "local" or (slot.param.name == FINAL_NORM and not arch.moe_layers)
    module = slot.param.stateful_module(te)
    if not module:
        return []
    if not module.endswith(".linear_proj"):
        return [module]
    # Releases up to 0.14 ask for this one always; later ones with sinks, and 0.16 in MTP layers.
    wanted = spec == "both" or (spec == "te" and (arch.sinks or "mtp.layers." in slot.prefix))
    return [module, module.replace("linear_proj", "core_attention")] if wanted else [module]


class _Packer:
    """Cuts each parameter into chunks, and lists its keys in the index."""

    def __init__(self, contents: Contents, writing: WriteOptions, spec: str) -> None:
        self._contents = contents
        self.limit = min(writing.parts.largest, max(writing.max_shard_size, LEAST_CUT))
        self._spec = spec
        self.index = dcp.Index({}, {})
        self.shards = ChunkFiles(writing.parts, writing.max_shard_size)
        self._keys: dict[tuple[str, Param], _PackedKey] = {}

    def add(self, slot: Slot) -> None:
        tensors = self._contents.tensors
        logical = slot.logical
        dtype = tensors[logical + slot.param.strips[0].tensor].dtype
        key = self._keys.get((slot.prefix, slot.param))
        if key is None:
            key = self._key(slot, dtype)
            self._keys[slot.prefix, slot.param] = key
        if key.whole.dtype != dtype:
            raise InputError(f"{key.name} would stack {key.whole.dtype} with {dtype}. Choose one type with --dtype.")
        for room, corner, shape, geometry, others, head, size, directory in key.items:
            for name in others:
                if tensors[logical + name].dtype != dtype:
                    raise mixed(key.name, {dtype, tensors[logical + name].dtype})
            self.shards.make_room(room)
            array = OutArray(dtype, size, geometry, logical)
            self.shards.add(key.whole, slot.position + corner, shape, (head, array, directory))

    def _key(self, slot: Slot, dtype: str) -> _PackedKey:
        """What the slots of one key have in common is worked out for the first."""
        param = slot.param
        names = []
        if self._spec != "local":
            names.append(param.name)
        if self._spec != "te":
            names.append(param.local_key or param.name)
        keys = [slot.prefix + name for name in names]
        whole = self.index.tensors.setdefault(keys[0], dcp.Chunked(dtype, slot.axes + param.shape, []))
        self.index.tensors.update(dict.fromkeys(keys, whole))  # the other spec's name points at the same bytes
        split = param.local_parallel and self._spec != "te" and param.shape[0] % slot.ranks == 0
        items = []
        for room, bundle in _bundles(param.local if split else param, slot.ranks, SIZE[dtype], self.limit):
            items.append(_item(slot, dtype, bundle[0], room))
            items += [_item(slot, dtype, window, room=0) for window in bundle[1:]]
        if sum(item.room for item in items) > self.limit:
            # It starts a part of its own, so that one unit can take all its parts with no other parameter's.
            items[0] = items[0]._replace(room=self.limit)
        return _PackedKey(keys[0], whole, items)

    def add_keyed(self, key: str, name: str, whole: Shape) -> None:
        dtype = self._contents.tensors[name].dtype
        tensor = dcp.Chunked(dtype, whole, [])
        self.index.tensors[key] = tensor
        for offsets, shape in keyed.chunks(whole, (self.limit - ITEM_OVERHEAD) // SIZE[dtype]):
            array = self._contents.array(key, shape, keyed.pieces(name, whole, offsets, shape))
            self.shards.make_room(array.size + ITEM_OVERHEAD)
            head, directory = item_frame(dtype, shape, array.size)
            self.shards.add(tensor, offsets, shape, (head, array, directory))


def _item(slot: Slot, dtype: str, window: Box, room: int) -> _Item:
    param = slot.param
    inner = window.shape if len(param.shape) == 2 else (window.shape[0], *param.shape[1:])
    if param.scalar:
        inner = ()
    shape = (1,) * len(slot.axes) + inner
    geometry = param.geometry([window])
    others = tuple(sorted({piece.tensor for piece in geometry} - {PADDING, param.strips[0].tensor}))
    corner = (window.top, window.left, 0, 0, 0)[: len(param.shape)]
    size = math.prod(shape) * SIZE[dtype]
    head, directory = item_frame(dtype, shape, size)
    return _Item(room, corner, shape, geometry, others, head, size, directory)


@functools.lru_cache(1024)
def _bundles(param: Param, ranks: int, element: int, limit: int) -> list[tuple[int, list[Box]]]:
    """The chunks, in groups that draw on the same source rows and so belong in one part, with each group's size."""
    rows, columns = matrix(param.shape)
    windows = sorted({window for rank in range(ranks) for window in param.windows(rank, ranks)})
    room = limit - ITEM_OVERHEAD * len(windows)
    if rows * columns * element <= room:
        groups = [windows]
    else:
        most = max(room // (columns * element), 1)
        siblings = [windows] if param.parallel == "row" else [[window] for window in windows]
        groups = []
        for group in siblings:
            for top, bottom in bands(group[0].top, group[0].bottom, most):
                groups.append([box._replace(top=top, bottom=bottom) for box in group])
    return [(sum(box.size * element + ITEM_OVERHEAD for box in group), group) for group in groups]
