"""Find the optimizer state of rank files. It names no parameter, but each file lists its own in order.

The distributed optimizer's is in a distrib_optim.pt beside each file, and the other's is in the file itself.
"""

import itertools
import posixpath
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import ADAM, MASTER, Optimizer, State
from reshard.checkpoint.tensors import Stored
from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.containers.torchzip import Archive
from reshard.errors import InputError
from reshard.formats.megatron import builds
from reshard.formats.megatron.legacy.rank_files import SavedRank, weights_in
from reshard.formats.megatron.optimizer.algorithms import settings_of, title_of
from reshard.formats.megatron.optimizer.bucketing import Bucketing, bucketing_of, embedding_copy, filled
from reshard.formats.megatron.optimizer.masters import with_true_masters
from reshard.formats.megatron.optimizer.roles import NAME, NOT_DISTRIBUTED, RANK_BUFFERS, SUFFIX, trained_by
from reshard.formats.megatron.optimizer.shares import FlatRun, Share, StateGatherer, buffers
from reshard.formats.megatron.optimizer.state_dict import Pickled, chain, for_experts, groups_of, inner, read_training
from reshard.pieces import Piece
from reshard.storage.parallel import for_each

Queue = deque[dict[str, Blob]]  # one parameter group's state: each parameter's, by role
_ADAMS = {NAME[role] for role in ADAM.roles}


def find(checkpoint: Checkpoint, ranks: list[SavedRank]) -> Optimizer | None:
    files = checkpoint.files
    saved = ranks[0].file.common.get("optimizer")
    size = sum(info.size for path, info in files.items() if path.endswith(f"/{RANK_BUFFERS}"))
    if not saved and not size:
        return None
    entries = chain(saved)
    kind = NOT_DISTRIBUTED if entries and "state" in inner(entries[0]) else RANK_BUFFERS
    if kind == NOT_DISTRIBUTED:  # nearly all that the files hold beside the weights
        blobs = {blob for _, blob in weights_in(rank.file for rank in ranks)}
        size = sum(files[rank.file.path].size for rank in ranks) - sum(blob.nbytes for blob in blobs)
    name = title_of(checkpoint.saved_run)
    read = _RankState(checkpoint, kind, ranks).read
    return with_true_masters(checkpoint, Optimizer(kind, size, len(entries) > 1, read, name=name))


class BucketRules(NamedTuple):
    """What decides where a rank's buckets end."""

    bucketing: Bucketing
    pp: int
    copies_embedding: bool  # to another stage, which gives each copy a bucket of its own
    tied: bool

    def bucket_sizes(self) -> list[int | None]:
        """The likeliest first. None is one bucket for the whole buffer."""
        sizes = [self.bucketing.size, None]
        overlapped = self.bucketing.overlapped and self.pp == 0
        return sizes if overlapped else sizes[::-1]


@dataclass(frozen=True)
class _RankState:
    checkpoint: Checkpoint
    kind: str
    ranks: list[SavedRank]

    def read(self, weights: Mapping[str, Stored]) -> State:
        store = self.checkpoint.store
        files = self.checkpoint.files
        if self.ranks[0].file.precore:
            raise InputError("It belongs to a model from before megatron-core.")
        settings = settings_of(self.checkpoint.saved_run)
        if settings or self.checkpoint.model.arch.vision:
            raise InputError(
                "From rank files, reshard reads only Adam's state for all of a language model. Resume the run, and "
                "save it with --ckpt-format torch_dist."
            )
        trained = trained_by(builds.saved_params(self.checkpoint), self.checkpoint.saved_run.args)
        weights = {name: tensor for name, tensor in weights.items() if trained(name)}
        # Copies come in the order in which Megatron prefers them.
        ranks = sorted(self.ranks, key=lambda rank: (rank.pp, rank.ep, rank.tp))
        archives = self._open(ranks)
        pieces = self._pieces(weights)
        gatherer = StateGatherer(weights)
        every_entry = []
        for rank in ranks:
            archive = archives[rank.file.path]
            chunks = [list(_shares(chunk, pieces, trained)) for chunk in rank.file.chunks]
            entries = [entry for entry in chain(unpickle.fields(archive.value).get("optimizer")) if entry]
            every_entry += [Pickled(archive, entry) for entry in entries]
            if self.kind == NOT_DISTRIBUTED:
                _gather_groups(archive, entries, itertools.chain(*chunks), gatherer)
            elif buffers_file := archives.get(_buffers_path(rank)):
                _gather_buffers(buffers_file, entries, chunks, self._bucket_rules(rank), gatherer)
        first = archives[ranks[0].file.path]
        common = Pickled(first, unpickle.fields(first.value))
        return gatherer.state(read_training(store, files, common, every_entry, settings))

    def _open(self, ranks: list[SavedRank]) -> dict[str, Archive]:
        """The rank files, and the distributed optimizer's files beside them, by path."""
        store = self.checkpoint.store
        files = self.checkpoint.files
        paths = [rank.file.path for rank in ranks]
        if self.kind == RANK_BUFFERS:
            paths += [path for path in map(_buffers_path, ranks) if path in files]
        archives = for_each(store, lambda path: torchzip.read_archive(store, path, files[path]), paths)
        return dict(zip(paths, archives, strict=True))

    def _pieces(self, weights: Mapping[str, Stored]) -> dict[Blob, list[Piece]]:
        """What each saved array holds of the weights, whether it is the copy that is read or a replica."""
        parts = [part for tensor in weights.values() for part in tensor.parts]
        replicas = self.checkpoint.replicas
        for tensor in self.checkpoint.run_state.padding.values():
            replicas += tensor.replicas
        pieces: dict[Blob, list[Piece]] = {}
        for blob, piece in parts + [replica.part for replica in replicas]:
            pieces.setdefault(blob, []).append(piece)
        return pieces

    def _bucket_rules(self, rank: SavedRank) -> BucketRules:
        arch = self.checkpoint.model.arch
        mtp = any(key.startswith("mtp.") for key, _ in weights_in(other.file for other in self.ranks))
        pipelined = any(other.pp for other in self.ranks)
        copies_embedding = pipelined and (arch.tied or mtp)
        return BucketRules(bucketing_of(self.checkpoint.saved_run), rank.pp, copies_embedding, arch.tied)


def _buffers_path(rank: SavedRank) -> str:
    return f"{posixpath.dirname(rank.file.path)}/{RANK_BUFFERS}"


def _shares(
    chunk: Mapping[str, Blob], pieces: Mapping[Blob, list[Piece]], trained: Callable[[str], bool]
) -> Iterator[Share]:
    seen = set()
    for key, blob in chunk.items():
        if trained(key) and not key.endswith(".inv_freq") and blob not in seen and blob.nbytes:
            seen.add(blob)
            yield Share(key, blob.shape, blob.dtype, pieces.get(blob, []))


def _gather_groups(archive: Archive, entries: list[Any], shares: Iterable[Share], gatherer: StateGatherer) -> None:
    """Gather one file's state of the non-distributed optimizer, which numbers its parameters group by group.

    A group keeps the model's order, so each parameter is next in one of them: the one that has its shape next.
    """
    dense: list[Queue] = []
    of_experts: list[Queue] = []  # only where they have an optimizer of their own
    for entry in entries:
        if for_experts(entry):
            of_experts += _queues(archive, entry)
        else:
            dense += _queues(archive, entry)
    for share in shares:
        candidates = of_experts if share.expert and of_experts else dense
        queue = next((queue for queue in candidates if queue and queue[0][MASTER].shape == share.shape), None)
        if queue is None:
            raise InputError(f"{archive.name} has no state for {share.key!r}, which may have been frozen.")
        state = queue.popleft()
        gatherer.add(share, 0, {suffix: [FlatRun(0, blob)] for suffix, blob in state.items()})
    if any(dense + of_experts):
        raise InputError(f"{archive.name} has state for more parameters than its model has.")


def _queues(archive: Archive, entry: Any) -> list[Queue]:
    state: dict[Any, Any] = unpickle.fields(inner(entry).get("state"))
    numbers = [group.get("params") for group in groups_of(entry)]
    masters = entry.get("fp32_from_fp16_params")
    if _lengths(masters) is None or _lengths(masters) != _lengths(numbers):
        raise InputError(f"{archive.name} has no master weight for some parameters, so nothing can prove their order.")
    queues = []
    for group, weights in zip(numbers, masters, strict=True):
        queue: Queue = deque()
        for number, master in zip(group or (), weights, strict=True):
            saved = unpickle.fields(state.get(number) if type(number) is int else None) | {"param": master}
            tensors = {name: value for name, value in saved.items() if name != "step"}
            if tensors.keys() != _ADAMS or not _are_alike(tensors.values()):
                raise InputError(f"{archive.name} does not hold both of Adam's moments for each parameter.")
            queue.append({SUFFIX[name]: archive.blob(tensor) for name, tensor in tensors.items()})
        queues.append(queue)
    return queues


def _are_alike(values: Collection[Any]) -> bool:
    """Whether these are all tensors, of one shape."""
    return all(isinstance(value, unpickle.Tensor) for value in values) and len({value.shape for value in values}) == 1


def _lengths(lists: Any) -> list[int] | None:
    nested = isinstance(lists, list) and all(isinstance(item, list) for item in lists)
    return [len(item) for item in lists] if nested else None


def _gather_buffers(
    archive: Archive, entries: list[Any], chunks: list[list[Share]], rules: BucketRules, gatherer: StateGatherer
) -> None:
    """Gather one distrib_optim.pt: each buffer's buckets end to end, with nothing to show where a bucket ends."""
    saved = archive.value if isinstance(archive.value, list) else [archive.value]
    misfit = InputError(
        f"The buffers in {archive.name} do not fit the parameters of the rank file beside it. Some may be frozen or in "
        "FP8, or the two files are from different saves."
    )
    if len(saved) != len(entries):
        raise misfit
    apart = any(map(for_experts, entries))
    for experts in (False, True):
        links = [link for link, entry in zip(saved, entries, strict=True) if link and for_experts(entry) == experts]
        if not links:  # a rank saves only the optimizers of which it is the first data-parallel rank
            continue
        saved_buffers = [roles for link in links for roles in _saved_buffers(archive, link)]
        expected = buffers(chunks, experts, apart)
        if len(saved_buffers) != len(expected):
            raise misfit
        for shares, roles in zip(expected, saved_buffers, strict=True):
            starts = _fitting_starts(shares, roles[MASTER][0].stop, rules)
            if starts is None:
                raise misfit
            for share, start in zip(shares, starts, strict=True):
                gatherer.add(share, start, roles)


def _saved_buffers(archive: Archive, link: Any) -> Iterator[dict[str, list[FlatRun]]]:
    """Each buffer of one chained optimizer, by role."""
    state: dict[Any, Any] = unpickle.fields(link)
    for number in sorted(key for key in state if type(key) is int):
        for buffer in unpickle.fields(state[number]).values():
            tensors = {
                name: value for name, value in unpickle.fields(buffer).items() if isinstance(value, unpickle.Tensor)
            }
            if tensors.keys() != _ADAMS or not _are_alike(tensors.values()):
                raise InputError(f"{archive.name} does not hold Adam's state, or holds it in a form from before 2024.")
            yield {SUFFIX[name]: [FlatRun(0, archive.blob(tensor))] for name, tensor in tensors.items()}


def _fitting_starts(shares: Sequence[Share], length: int, rules: BucketRules) -> list[int] | None:
    """Where each share starts, under the first bucket size that gives a buffer of this length."""
    for bucket_size in rules.bucket_sizes():
        starts, end = _starts(shares, bucket_size, rules)
        if end == length:
            return starts
    return None


def _starts(shares: Sequence[Share], bucket_size: int | None, rules: BucketRules) -> tuple[list[int], int]:
    """Where each share starts, and the length of the whole."""
    alone = embedding_copy(shares, rules.tied) if rules.copies_embedding else None
    starts = []
    end = 0
    for bucket in filled(shares, bucket_size, alone):
        starts += [end + start for start, _ in bucket.shares]
        end += bucket.size
    return starts, end
