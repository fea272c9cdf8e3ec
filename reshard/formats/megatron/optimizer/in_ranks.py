"""Find the optimizer state of rank files. It names no parameter, but each file lists its own in order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import Optimizer, State
from reshard.checkpoint.tensors import Stored
from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.formats.megatron import builds
from reshard.formats.megatron.legacy.rank_files import Rank
from reshard.formats.megatron.optimizer import rank_buffers, rank_groups
from reshard.formats.megatron.optimizer.progress import Saved, read_training
from reshard.formats.megatron.optimizer.roles import NOT_DISTRIBUTED, RANK_BUFFERS, trained_by
from reshard.formats.megatron.optimizer.shares import Gatherer, Share
from reshard.formats.megatron.optimizer.state_dict import chain, inner
from reshard.formats.megatron.params import Params
from reshard.pieces import Piece
from reshard.storage.parallel import for_each


def find(checkpoint: Checkpoint, ranks: list[Rank]) -> Optimizer | None:
    files = checkpoint.files
    saved = ranks[0].file.common.get("optimizer")
    size = sum(info.size for path, info in files.items() if path.endswith(f"/{RANK_BUFFERS}"))
    if not saved and not size:
        return None
    entries = chain(saved)
    kind = NOT_DISTRIBUTED if "state" in inner(entries[0]) else RANK_BUFFERS
    if kind == NOT_DISTRIBUTED:  # nearly all that the files hold beside the weights
        blobs = {blob for rank in ranks for chunk in rank.file.chunks for blob in chunk.values()}
        size = sum(files[rank.file.path].size for rank in ranks) - sum(blob.nbytes for blob in blobs)
    return Optimizer(kind, size, len(entries) > 1, _Reader(checkpoint, kind, ranks).read)


@dataclass(frozen=True)
class _Reader:
    checkpoint: Checkpoint
    kind: str
    ranks: list[Rank]

    def read(self, weights: Mapping[str, Stored]) -> State:
        store = self.checkpoint.store
        files = self.checkpoint.files
        if self.ranks[0].file.precore:
            raise InputError("It belongs to a model from before megatron-core.")
        trained = trained_by(
            Params(self.checkpoint.model.arch, builds.saved(self.checkpoint)), self.checkpoint.saved_run.args
        )
        weights = {name: tensor for name, tensor in weights.items() if trained(name)}
        # Copies come in the order in which Megatron prefers them.
        ranks = sorted(self.ranks, key=lambda rank: (rank.pp, rank.ep, rank.tp))
        beside = {rank.file.path: f"{rank.file.path.rpartition('/')[0]}/{RANK_BUFFERS}" for rank in ranks}
        paths = [*beside, *(path for path in beside.values() if path in files and self.kind == RANK_BUFFERS)]
        opened = for_each(store, lambda path: torchzip.read_archive(store, path, files[path]), paths)
        archives = dict(zip(paths, opened, strict=True))
        pieces = self._pieces(weights)
        gatherer = Gatherer(weights)
        entries = []
        for rank in ranks:
            archive = archives[rank.file.path]
            chunks = [list(_shares(chunk, pieces, trained)) for chunk in rank.file.chunks]
            own = [entry for entry in chain(unpickle.fields(archive.value).get("optimizer")) if entry]
            entries += [Saved(archive, entry) for entry in own]
            if self.kind == NOT_DISTRIBUTED:
                rank_groups.gather(archive, own, [share for chunk in chunks for share in chunk], gatherer)
            elif buffers := archives.get(beside[rank.file.path]):
                rank_buffers.gather(buffers, own, chunks, self._job(rank), gatherer)
        first = archives[ranks[0].file.path]
        return gatherer.state(read_training(store, files, Saved(first, unpickle.fields(first.value)), entries))

    def _pieces(self, weights: Mapping[str, Stored]) -> dict[Blob, list[Piece]]:
        parts = [part for tensor in weights.values() for part in tensor.parts]
        pieces: dict[Blob, list[Piece]] = {}
        for blob, piece in parts + [replica.part for replica in self.checkpoint.replicas]:
            pieces.setdefault(blob, []).append(piece)
        return pieces

    def _job(self, rank: Rank) -> rank_buffers.Job:
        arch = self.checkpoint.model.arch
        mtp = any(key.startswith("mtp.") for other in self.ranks for chunk in other.file.chunks for key in chunk)
        pipelined = any(other.pp for other in self.ranks)
        args: Mapping[str, Any] = self.checkpoint.saved_run.args
        return rank_buffers.Job(args, rank.pp, pipelined and (arch.tied or mtp), arch.tied)


def _shares(
    chunk: Mapping[str, Blob], pieces: Mapping[Blob, list[Piece]], trained: Callable[[str], bool]
) -> Iterator[Share]:
    seen = set()
    for key, blob in chunk.items():
        if trained(key) and not key.endswith(".inv_freq") and blob not in seen and blob.nbytes:
            seen.add(blob)
            yield Share(key, blob.shape, blob.dtype, pieces.get(blob, []))
