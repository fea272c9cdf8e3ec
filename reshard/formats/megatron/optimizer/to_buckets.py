"""Write dp_reshardable state, for the one layout that will load it. A job that keeps remainders loads no other kind."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import MASTER, Training, roles_of
from reshard.checkpoint.target import Contents, OutArray, WriteOptions
from reshard.containers import dcp, pickler, torchzip
from reshard.containers.blob import Blob
from reshard.dtypes import DTYPES, SIZE
from reshard.encodings.remainder import Remainder
from reshard.errors import InputError
from reshard.formats.megatron.optimizer import resuming
from reshard.formats.megatron.optimizer.bucketing import FilledBucket, bucketing_of, embedding_copy, filled
from reshard.formats.megatron.optimizer.built_model import BuiltModel, LayerSpec, likeliest_spec
from reshard.formats.megatron.optimizer.links import marked, trains_experts_apart
from reshard.formats.megatron.optimizer.roles import DP_RESHARDABLE, NAME, is_buffer, trained_by
from reshard.formats.megatron.optimizer.shares import Share, buffers
from reshard.formats.megatron.optimizer.state_dict import LINK_KIND, RUN_KIND, SCALER
from reshard.formats.megatron.params import Params
from reshard.formats.megatron.torch_dist.shards import ITEM_OVERHEAD, ChunkFiles, bands, item_frame
from reshard.formats.megatron.torch_dist.weight_shards import FLAG, WeightShards
from reshard.model import module_of
from reshard.pieces import PADDING, Box, Piece

OBJECTS_FILE = "__optimizer.distcp"
_BUCKET_MULTIPLE = 128  # of a bucket's padded size, with one data-parallel rank
# Under each of these, a job holds several of the parameters that are saved apart as one.
_JOINING = ("moe_single_grouped_weight", "moe_single_grouped_bias", "mla_down_proj_fusion")


def is_needed(contents: Contents) -> bool:
    return any(isinstance(encoding, Remainder) for encoding in contents.encodings.values())


def job_spec(contents: Contents, writing: WriteOptions, params: Params, te: bool) -> LayerSpec:
    """The spec that a target's args name. `te` is whether it has Transformer Engine's keys.

    The order in a buffer goes by the spec, so with buckets it is the run's own unless the options name another.
    """
    grouped = writing.experts != "sequential"
    if is_needed(contents):
        saved = likeliest_spec(contents.saved_run.args)
        if writing.layer_spec in (None, "both") and not params.needs_te:
            te = saved.te
        if writing.experts is None:
            grouped = saved.grouped
    return LayerSpec(te, te and grouped)


class _BucketPlace(NamedTuple):
    bucket: Mapping[str, dcp.Chunked]  # by role
    start: int


class _Copies(NamedTuple):
    """A share, and everywhere that its copies lie. Its bytes are written once."""

    share: Share
    places: list[_BucketPlace]


class _RankLink(NamedTuple):
    """One optimizer of one rank."""

    rank: int
    experts: bool
    buffers: list[list[FilledBucket]]


class BucketWriter:
    """Lays out the buffers of each rank of the job, and packs their chunks."""

    def __init__(
        self, contents: Contents, writing: WriteOptions, params: Params, spec: LayerSpec, vocab_rows: int
    ) -> None:
        _require_known_buffers(contents)
        assert contents.training
        self._training: Training = contents.training
        self._tensors = contents.tensors
        self._bucketing = bucketing_of(contents.saved_run)
        self._model = BuiltModel(params, writing.layout, vocab_rows, contents.tensors, spec, _is_parameter)
        self._apart = trains_experts_apart(params.arch, writing.layout, contents.tensors)
        self._is_trained = trained_by(params, contents.saved_run.args)
        self._objects: dict[bytes, Blob] = {}
        self._geometries: dict[object, list[Piece]] = {}

    def saved_args(self) -> dict[str, Any]:
        return self._bucketing.saved_args()

    def common_entries(self, metadata: Mapping[str, object]) -> dict[str, Any]:
        """Those that differ from state by name. Each rank has parameter groups of its own, among the objects."""
        entry = {LINK_KIND: DP_RESHARDABLE}
        return {
            "optimizer": {0: entry, 1: entry} if self._apart else entry,
            "content_metadata": {**metadata, RUN_KIND: DP_RESHARDABLE},
        }

    def pack(self, index: dcp.Index, shards: ChunkFiles, limit: int) -> dict[str, bytes]:
        """List the state in the index, and give the file of its objects. No chunk has more than `limit` bytes."""
        copies: dict[object, _Copies] = {}
        for link in self._links():
            prefix = f"optimizer.distributed.dp_group_idx_{link.rank}."
            if self._apart:
                prefix = f"chained_{1 if link.experts else 0}.{prefix}"
            self._list_objects(index, prefix, link)
            for number, buffer in enumerate(link.buffers):
                for place, bucket in enumerate(buffer):
                    key = f"{prefix}gbuf_idx_{number}.dtype_{self._dtypes_text(bucket)}.bucket_idx_{place}."
                    self._list_bucket(index, key, bucket, copies)
        for siblings in _by_source_rows(copies.values()):
            for role in siblings[0].places[0].bucket:
                self._pack(siblings, role, shards, limit)
        return {OBJECTS_FILE: b"".join(self._objects)}

    def _links(self) -> Iterator[_RankLink]:
        model = self._model
        arch = model.params.arch
        copies_embedding = model.layout.pp > 1 and (arch.tied or bool(model.params.mtp))
        bucket_size = self._bucket_size()
        for owner, pp, chunks in model.optimizers(self._apart):
            rank_buffers = []
            for number, chunk in enumerate(chunks):
                trained = [share for share in chunk if self._has_state(share)]
                alone = embedding_copy(trained, arch.tied) if copies_embedding else None
                size = bucket_size if pp == 0 and number == 0 else None
                in_buffers = buffers([trained], owner.experts, self._apart)
                rank_buffers += [filled(shares, size, alone) for shares in in_buffers]
            yield _RankLink(owner.rank, owner.experts, rank_buffers)

    def _bucket_size(self) -> int | None:
        """That of the first stage's first chunk. No other is cut."""
        bucketing = self._bucketing
        if not bucketing.overlapped:
            return None
        if not bucketing.buckets:
            return bucketing.size
        first_rank = next(self._model.optimizers(self._apart))
        values = sum(share.size for chunk in first_rank.chunks for share in chunk)
        return values // bucketing.buckets

    def _has_state(self, share: Share) -> bool:
        """Only what the settings freeze may lack it. Buckets of remainders would not show what a script has frozen."""
        has_state = bool(self._roles(share))
        if not has_state and self._is_trained(share.key):
            raise _unknown_buffers(f"{share.key!r} frozen")
        return has_state

    def _roles(self, share: Share) -> tuple[str, ...]:
        return roles_of(share.weight, self._tensors)

    def _dtypes(self, bucket: FilledBucket) -> tuple[str, str]:
        """Those of a bucket's weights and of their gradients, by which releases before 0.21 know a buffer."""
        _, share = bucket.shares[0]
        return share.dtype, "fp32" if self._bucketing.grads_in_fp32 else share.dtype

    def _dtypes_text(self, bucket: FilledBucket) -> str:
        weights, gradients = self._dtypes(bucket)
        return f"(torch.{DTYPES[weights].torch}, torch.{DTYPES[gradients].torch})"

    def _list_objects(self, index: dcp.Index, prefix: str, link: _RankLink) -> None:
        entry, records = resuming.optimizer_entry(marked(self._training.groups, link.experts), self._training.scaler)
        objects = dict(entry)
        for name, multiple in (("per_bucket_numel", _BUCKET_MULTIPLE), ("per_bucket_numel_unpadded", 1)):
            sizes = []
            for buffer in link.buffers:
                dtypes = tuple(map(pickler.dtype, self._dtypes(buffer[0])))
                sizes.append({dtypes: [bucket.size + -bucket.size % multiple for bucket in buffer]})
            objects[name] = sizes
        for name, value in objects.items():
            data = torchzip.small_archive([value], records if name == SCALER else ())
            if data not in self._objects:
                self._objects[data] = Blob(OBJECTS_FILE, sum(map(len, self._objects)), len(data), "uint8", ())
            index.objects[f"{prefix}{name}/shard_0_1"] = self._objects[data]

    def _list_bucket(self, index: dcp.Index, key: str, bucket: FilledBucket, copies: dict[object, _Copies]) -> None:
        """List a bucket's tensors, and note where its shares and the gaps between them lie."""
        _, first = bucket.shares[0]
        by_role = {}
        for role in self._roles(first):
            by_role[role] = dcp.Chunked(self._tensors[first.weight + role].dtype, (bucket.size,), [])
            index.tensors[key + NAME[role]] = by_role[role]
        stops = [*(start for start, _ in bucket.shares[1:]), bucket.size]
        for (start, share), stop in zip(bucket.shares, stops, strict=True):
            stretches = [(start, share)]
            if gap := stop - start - share.size:  # the next share is aligned
                zeros = Piece(PADDING, Box(0, gap, 0, 1), 0, 1, 1)
                stretches.append((start + share.size, share._replace(shape=(gap,), pieces=[zeros])))
            for at, stretch in stretches:
                identity = (stretch.dtype, *stretch.pieces)
                copies.setdefault(identity, _Copies(stretch, [])).places.append(_BucketPlace(by_role, at))

    def _pack(self, siblings: Sequence[_Copies], role: str, shards: ChunkFiles, limit: int) -> None:
        """Cut shares of one shape into runs of rows. Those of the same rows go in one part."""
        rows, *columns = siblings[0].share.shape
        width = math.prod(columns)
        dtype = siblings[0].places[0].bucket[role].dtype
        room = limit // len(siblings) - ITEM_OVERHEAD
        for top, bottom in bands(0, rows, max(room // (width * SIZE[dtype]), 1)):
            start = top * width
            count = (bottom - top) * width
            size = count * SIZE[dtype]
            head, directory = item_frame(dtype, (count,), size)
            shards.make_room((size + ITEM_OVERHEAD) * len(siblings))
            for share, (first, *repeats) in siblings:
                prefix, geometry = self._geometry(share, role, start, start + count)
                item = (head, OutArray(dtype, size, geometry, prefix), directory)
                shards.add(first.bucket[role], (first.start + start,), (count,), item)
                for repeat in repeats:
                    shards.repeat(repeat.bucket[role], (repeat.start + start,))

    def _geometry(self, share: Share, role: str, start: int, stop: int) -> tuple[str, list[Piece]]:
        """The pieces of a run of a share, and the prefix that their names lack. Equal layers and experts share them."""
        prefix = module_of(share.weight)
        if not all(piece.tensor.startswith(prefix) for piece in share.pieces):
            prefix = ""
        relative = tuple(piece._replace(tensor=piece.tensor.removeprefix(prefix)) for piece in share.pieces)
        likeness = (relative, role, start, stop)
        if likeness not in self._geometries:
            geometry = []
            for piece in relative:
                name = piece.tensor if piece.tensor == PADDING else piece.tensor + role
                parts = piece.between(start, stop)
                geometry += [part._replace(tensor=name, offset=part.offset - start) for part in parts]
            self._geometries[likeness] = geometry
        return prefix, self._geometries[likeness]


def _is_parameter(name: str) -> bool:
    return not is_buffer(name)


def _by_source_rows(every: Iterable[_Copies]) -> list[list[_Copies]]:
    """The shares, with those together that are other columns of the same rows."""
    groups: dict[object, list[_Copies]] = {}
    for copies in every:
        share = copies.share
        piece = share.pieces[0]
        rows = (piece.tensor, piece.box.top, share.shape, share.dtype)
        groups.setdefault(rows, []).append(copies)
    return list(groups.values())


def _require_known_buffers(contents: Contents) -> None:
    run = contents.saved_run
    args = {**run.args, **run.run_config_args}
    arch = contents.model.arch
    unknown = [name for name in _JOINING if args.get(name)]
    unknown += [repr(tensor.key) for tensor in arch.keyed if tensor.key + MASTER in contents.tensors]
    if WeightShards(run.args).in_use:
        unknown.append(FLAG)
    if arch.vision:
        unknown.append("a vision tower")
    if unknown:
        raise _unknown_buffers(unknown[0])


def _unknown_buffers(cause: str) -> InputError:
    return InputError(
        "A job that keeps remainders loads them only in the order of its own buffers, and reshard does not know those "
        f"of a job with {cause}. To convert the weights alone, give --optimizer drop."
    )
