"""Open a legacy checkpoint, one torch.save file for each rank."""

import functools
import itertools
import re

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.describe import with_mtp
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import MTP_DROPPED, OPTIMIZER_DROPPED, STATE_DROPPED, Inventory
from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.formats.megatron import builds, minus_one
from reshard.formats.megatron.args.layout import read_layout
from reshard.formats.megatron.args.saved_run import read_saved_run
from reshard.formats.megatron.evidence import Evidence, head_of
from reshard.formats.megatron.identify import identify
from reshard.formats.megatron.keys import count_mtp_layers, is_hybrid, layer_key
from reshard.formats.megatron.legacy import precore, rank_files
from reshard.formats.megatron.legacy.rank_files import Rank
from reshard.formats.megatron.opened import opened
from reshard.formats.megatron.optimizer import in_ranks
from reshard.formats.megatron.params import (
    EMBEDDING,
    EXPERTS,
    NEW_MTP_MODULE,
    OLD_MTP_MODULE,
    OUTPUT,
    Param,
    Params,
    Site,
    by_name,
    vocabulary,
)
from reshard.formats.megatron.towers import internvit, tower
from reshard.layout import Layout
from reshard.model import Shape, matrix
from reshard.pieces import Piece
from reshard.storage import FileInfo, Reader
from reshard.vision import Vit

FORMAT = "megatron-legacy"
_ONE_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d{1,6})\.(.+)|(linear_fc[12]\.(?:weight|bias))(\d{1,6}))")
_ALL_EXPERTS = re.compile(r"mlp\.experts\.(?:weight([12])|(linear_fc[12]\.(?:weight|bias)))")


def read(store: Reader, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    opened_files = rank_files.read_files(store, files)
    common = opened_files[0].common
    run = read_saved_run(store, files, common)
    saved_layout = read_layout(run.args)
    ranks = rank_files.place_files(opened_files, saved_layout, store.url)
    keys = {key for file in opened_files for chunk in file.chunks for key in chunk}
    embedding = opened_files[0].chunks[0].get(EMBEDDING)
    tp = max(saved_layout.tp if saved_layout else 1, 1 + max(rank.tp for rank in ranks))
    rows = matrix(embedding.shape)[0] * tp if embedding else 0
    mtp = count_mtp_layers(keys)
    # Without saved args, a missing last rank would look like a short vocabulary, so that check waits for the layout.
    shapes = {key: blob.shape for key, blob in opened_files[0].tower.items()}
    shares = {rank.tp: rank.file.chunks[0][EMBEDDING] for rank in ranks if EMBEDDING in rank.file.chunks[0]}
    chunks = [(number * matrix(blob.shape)[0], blob) for number, blob in shares.items()]
    head = head_of({key: blob.shape for file in opened_files for chunk in file.chunks for key, blob in chunk.items()})
    known_rows = rows if saved_layout or shapes else 0
    evidence = Evidence(FORMAT, lambda: _arrays(ranks), mtp, known_rows, shapes, tp, chunks, keys, head)
    identity = identify(store, files, run, common.get("iteration"), reading, evidence)
    model = identity.model if reading.keep_mtp else with_mtp(identity.model, 0)
    inventory = Inventory(store.url)

    def unknown(params: Params) -> int:
        names = {name for _, site in params.sites() for name in site.module.named}
        towered = tower.Tower(params)
        in_layers = [key.rest for key in map(layer_key, keys) if key and EXPERTS not in key.rest]
        return sum(name not in names for name in in_layers) + sum(not towered.find(key) for key in shapes)

    params = builds.of_keys(model, identity.run, unknown, is_hybrid(keys, identity.run.args), ranks=True)
    layout = _layout(ranks, params, saved_layout, tp)
    rank_files.check_complete(ranks, layout, store)
    numbers = rank_files.layer_numbers(ranks, layout)
    counts = [len(held) for held in numbers]
    if sum(counts) != len(params.decoder):
        raise InputError(
            f"The {layout.pp} pipeline stages in {store.url} hold {sum(counts)} layers, but the model has "
            f"{len(params.decoder)}. Copy every mp_rank folder, and check that the config belongs to them."
        )
    version = common.get("checkpoint_version")
    version = (version if isinstance(version, int | float) else 0) if opened_files[0].precore else 3
    mapper = _Mapper(params, inventory, layout, version)
    starts = [0, *itertools.accumulate(counts)]
    mtp_chunk = -1
    lookup = tower.Tower(params, heads=internvit.stored_heads(model.arch, shapes, layout.tp))
    for rank in ranks:
        for key, blob in rank.file.tower.items():
            found = lookup.find(key)
            if found and not found[2]:
                inventory.expect_zeros(key, blob, mapper.shard(key, blob, found[0], found[1], rank))
            else:
                inventory.unknown(key)
        for virtual, chunk in enumerate(rank.file.chunks):
            position = virtual * layout.pp + rank.pp
            layers = {number: starts[position] + i for i, number in enumerate(numbers[position])}
            for key, blob in chunk.items():
                mtp_chunk = position if key.startswith("mtp.") else mtp_chunk
                if key.startswith("mtp.") and not reading.keep_mtp:
                    inventory.drop(key, MTP_DROPPED)
                elif key.endswith(".inv_freq"):
                    inventory.drop(key, STATE_DROPPED)
                elif not mapper.add(key, blob, rank, layers):
                    inventory.unknown(key)
    for key in [*opened_files[0].other_keys, *(common.keys() & {"rng_state", "rerun_state_machine"})]:
        inventory.drop(key, STATE_DROPPED)
    for key in [*(common.keys() & {"optimizer"}), *(path for path in files if path.endswith("distrib_optim.pt"))]:
        inventory.drop(key, OPTIMIZER_DROPPED)
    if any(param.local.name != param.name for _, site in params.sites() for param in site.module.params):
        te = any(key.endswith("layer_norm_weight") for key in keys)
    else:  # no norm is fused, so both specs have these names
        te = identity.run.args.get("transformer_impl") != "local"
    details = FormatDetails()
    if keys:
        details = details._replace(layer_spec="te" if te else "local")
    if model.arch.moe_layers:
        sequential = any(".local_experts." in key for key in keys)
        details = details._replace(experts="sequential" if sequential else "grouped")
    if model.arch.mtp_layers and not params.build.hybrid:
        new_name = any(NEW_MTP_MODULE in key for key in keys)
        details = details._replace(mtp_module=NEW_MTP_MODULE if new_name else OLD_MTP_MODULE)
    checkpoint = opened(FORMAT, store, files, identity._replace(model=model), params, inventory, reading, details, rows)
    checkpoint.model = builds.remembering(checkpoint, params.build)
    checkpoint.tensors = minus_one.as_recorded(checkpoint, common)
    checkpoint.layout = rank_files.with_placement(layout, saved_layout, counts, mtp, mtp_chunk)
    checkpoint.optimizer = in_ranks.find(checkpoint, ranks)
    return checkpoint


def _arrays(ranks: list[Rank]) -> list[list[Blob]]:
    """Every array of every rank, each as one chunk."""
    arrays = []
    for rank in ranks:
        for state in (*rank.file.chunks, rank.file.tower):
            arrays += [[blob] for blob in state.values()]
    return arrays


def _layout(ranks: list[Rank], params: Params, saved_layout: Layout | None, tp: int) -> Layout:
    """The sizes that the shapes show. They outrank the args, which a converter may have left stale."""
    arch = params.arch
    etp = 0
    ep = 1 + max(rank.ep for rank in ranks)
    widths: dict[str, int] = {}
    for param in (param for site in params.decoder for param in site.module.params if param.parallel == "row"):
        if "mlp." not in param.name:  # where layers differ, the narrowest never overstates TP
            widths[param.name] = min(param.shape[-1], widths.get(param.name, param.shape[-1]))
    for key, blob in (item for rank in ranks for chunk in rank.file.chunks for item in chunk.items()):
        if (parsed := layer_key(key)) and parsed.rest in widths and all(blob.shape):
            tp = max(tp, widths[parsed.rest] // blob.shape[-1])
        elif arch.experts and all(blob.shape) and re.search(r"mlp\.experts\..*linear_fc2\.weight", key):
            etp = arch.expert_ffn // blob.shape[-1]
            break
    up = next((blob for key, blob in ranks[0].file.tower.items() if key.endswith("mlp.linear_fc1.weight")), None)
    if isinstance(arch.vision, Vit) and up and all(up.shape):
        tp = max(tp, arch.vision.ffn // matrix(up.shape)[0])
    pp = max(saved_layout.pp if saved_layout else 1, 1 + max(rank.pp for rank in ranks))
    if arch.experts:
        ep = max(ep, saved_layout.ep if saved_layout else 1)
        etp = etp or (saved_layout.etp if saved_layout else 0)
    return Layout(tp, pp, len(ranks[0].file.chunks), ep, etp)


class _Mapper:
    def __init__(self, params: Params, inventory: Inventory, layout: Layout, version: float) -> None:
        self._params = params
        self._inventory = inventory
        self._final = by_name(params.first + params.final)
        self._expert = functools.cache(lambda held: by_name(held.expert))
        self._arch = params.arch
        self._layout = layout
        self._version = version
        self._local_experts = params.arch.experts // layout.ep

    def add(self, key: str, blob: Blob, rank: Rank, layers: dict[int, int]) -> bool:
        """False if the model has no such parameter."""
        arch = self._arch
        if not arch.layers:
            return False
        name = precore.core_name(key) if rank.file.precore else key
        if name in (EMBEDDING, OUTPUT):
            rows = matrix(blob.shape)[0] * self._layout.tp
            return bool(self.shard(key, blob, vocabulary(name, arch, rows), "", rank))
        if key in self._final:
            return bool(self.shard(key, blob, self._final[key], "", rank))
        parsed = layer_key(key)
        if not parsed or parsed.number is None or not (parsed.mtp or parsed.number in layers):
            return False
        if not (site := parsed.site(self._params, layers.get(parsed.number))):
            return False
        if parsed.rest.startswith(site.module.inner + EXPERTS) and parsed.rest not in site.module.named:
            return self._experts(key, parsed.rest.removeprefix(site.module.inner), blob, site, rank)
        param = site.module.named.get(parsed.rest)
        if param and self._version < 2 and re.search(r"linear_qkv\.(weight|bias)$", key):
            param = precore.old_qkv(param, arch, self._version, self._layout.tp, self._inventory.where)
        return param is not None and bool(self.shard(key, blob, param, site.logical, rank))

    def shard(self, key: str, blob: Blob, param: Param, prefix: str, rank: Rank) -> list[Piece]:
        tp = self._layout.tp
        param = param.local if blob.shape != param.shape else param
        self._check(key, blob, param, param.shard_shape(tp), rank)
        pieces = param.pieces(prefix, param.windows(rank.tp, tp))
        self._inventory.add(key, blob, pieces)
        return pieces

    def _check(self, key: str, blob: Blob, param: Param, shape: Shape, rank: Rank) -> None:
        if not param.takes(blob.dtype):
            raise InputError(f"{key!r} in {self._inventory.where} is {blob.dtype}. Save it in a plain float type.")
        self._inventory.check_shape(key, blob.shape, shape, rank.file.path)

    def _experts(self, key: str, rest: str, blob: Blob, site: Site, rank: Rank) -> bool:
        etp = self._layout.etp
        count = self._local_experts
        one = _ONE_EXPERT.fullmatch(rest)
        every = _ALL_EXPERTS.fullmatch(rest)
        if one:
            name = one[2] or one[3]
            held = [int(one[1] or one[4])]
        elif every:
            name = every[2] or f"linear_fc{every[1]}.weight"
            held = list(range(count))
        param = self._expert(site.module).get(name) if one or every else None
        if param is None or not held or held[-1] >= count:
            return False
        shape = param.shard_shape(etp)
        rows, columns = matrix(shape)
        transposed = bool(every and every[1])
        if transposed:  # GroupedMLP declares one wide matrix, but its bytes are each expert's transpose in turn
            shape = (columns, count * rows) if name == "linear_fc1.weight" else (count * columns, rows)
        elif every:
            shape = (count, *shape)
        self._check(key, blob, param, shape, rank)
        windows = param.windows(rank.tp % etp, etp)
        for i, local in enumerate(held):
            prefix = f"{site.logical}experts.{rank.ep * count + local}."
            self._inventory.add(key, blob, param.pieces(prefix, windows, i * rows * columns, transposed))
        return True
