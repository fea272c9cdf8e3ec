"""Read one distrib_optim.pt: each buffer's buckets end to end, with nothing to show where a bucket ends."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import MASTER
from reshard.containers import unpickle
from reshard.containers.torchzip import Archive
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.roles import SUFFIX
from reshard.formats.megatron.optimizer.shares import Gatherer, Run, Share, aligned, buffers
from reshard.formats.megatron.optimizer.state_dict import for_experts
from reshard.formats.megatron.params import EMBEDDING, OUTPUT

_USUAL_BUCKET = 40_000_000
_BUCKET_FOR_EACH_RANK = 1_000_000


class Job(NamedTuple):
    """What decides where a rank's buckets end."""

    args: Mapping[str, Any]
    pp: int
    copies_embedding: bool  # to another stage, which gives each copy a bucket of its own
    tied: bool

    def bucket_sizes(self) -> list[int | None]:
        """The likeliest first. None is one bucket for the whole buffer."""
        stated = self.args.get("ddp_bucket_size")
        ranks = self.args.get("data_parallel_size")
        usual = max(_USUAL_BUCKET, _BUCKET_FOR_EACH_RANK * (ranks if type(ranks) is int else 1))
        sizes = [stated if type(stated) is int else usual, None]
        return sizes if self.args.get("overlap_grad_reduce") is True and not self.pp else sizes[::-1]


def gather(archive: Archive, entries: list[Any], chunks: list[list[Share]], job: Job, gatherer: Gatherer) -> None:
    saved = archive.value if isinstance(archive.value, list) else [archive.value]
    misfit = InputError(
        f"The buffers in {archive.name} do not fit the parameters of the rank file beside it. Some may be frozen or in "
        "FP8, or the two files are from different saves."
    )
    if len(saved) != len(entries):
        raise misfit
    apart = any(map(for_experts, entries))
    for experts in (False, True):
        # A rank saves only the optimizers of which it is the first data-parallel rank.
        links = [link for link, entry in zip(saved, entries, strict=True) if link and for_experts(entry) == experts]
        found = [roles for link in links for roles in _buffers(archive, link)]
        own = ([share for share in chunk if (apart and share.expert) == experts] for chunk in chunks)
        expected = [buffer for chunk in own for buffer in buffers(chunk)] if links else []
        if len(found) != len(expected):
            raise misfit
        for shares, roles in zip(expected, found, strict=True):
            layouts = (_starts(shares, size, job) for size in job.bucket_sizes())
            starts = next((starts for starts in layouts if starts[-1] == roles[MASTER][0].stop), None)
            if starts is None:
                raise misfit
            for share, start in zip(shares, starts, strict=False):
                gatherer.add(share, start, roles)


def _buffers(archive: Archive, link: Any) -> list[dict[str, list[Run]]]:
    state: dict[Any, Any] = unpickle.fields(link)
    found = []
    for number in sorted(key for key in state if type(key) is int):
        for held in map(unpickle.fields, unpickle.fields(state[number]).values()):
            tensors = {name: value for name, value in held.items() if isinstance(value, unpickle.Tensor)}
            if tensors.keys() != SUFFIX.keys() or len({tensor.shape for tensor in tensors.values()}) > 1:
                raise InputError(f"{archive.name} does not hold Adam's state, or holds it in a form from before 2024.")
            found.append({SUFFIX[name]: [Run(0, archive.blob(tensor))] for name, tensor in tensors.items()})
    return found


def _starts(shares: Sequence[Share], bucket_size: int | None, job: Job) -> list[int]:
    """Where each share starts, and then the length of the whole. Alignment counts from the start of a bucket."""
    # A stage that has both tables, for MTP, shares the embedding.
    copy = EMBEDDING if not job.tied or any(share.key == EMBEDDING for share in shares) else OUTPUT
    starts = []
    bucket = 0
    end = 0
    for share in shares:
        start = bucket + aligned(end - bucket)
        alone = job.copies_embedding and share.key == copy
        bucket = start if alone else bucket
        starts.append(start)
        end = start + share.size
        if alone or (bucket_size is not None and end - bucket >= bucket_size):
            bucket = end
    return [*starts, end]
