"""Where a job ends the buckets of its buffers. Readers and the writer of state by position both go by this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from reshard.blocks.saved_args import SavedArgs
from reshard.checkpoint.saved_run import SavedRun
from reshard.formats.megatron.optimizer.shares import Share, aligned
from reshard.formats.megatron.params import EMBEDDING, OUTPUT

_USUAL_BUCKET = 40_000_000
_BUCKET_FOR_EACH_RANK = 1_000_000
_OVERLAP = "overlap_grad_reduce"
_GRADS_IN_FP32 = "accumulate_allreduce_grads_in_fp32"


class Bucketing(NamedTuple):
    """The settings of a run that decide its buffers, apart from its model and its layout."""

    overlapped: bool  # without that, each buffer is one bucket
    size: int  # in values, at which a bucket ends
    buckets: int  # their number, from which the size then follows. 0 if the run gave none
    grads_in_fp32: bool

    def flags(self) -> dict[str, Any]:
        """Megatron-LM's arguments that give these buckets at any data-parallel size."""
        if not self.overlapped:
            return {}
        args: dict[str, Any] = {_OVERLAP: True}
        if self.buckets:
            return args | {"ddp_num_buckets": self.buckets}
        return args | {"ddp_bucket_size": self.size}

    def saved_args(self) -> dict[str, Any]:
        return {_OVERLAP: False, _GRADS_IN_FP32: self.grads_in_fp32} | self.flags()


def bucketing_of(run: SavedRun) -> Bucketing:
    """run_config.yaml comes before the args, since only it shows what a script set."""
    args = SavedArgs(run.args)
    ddp = SavedArgs(run.section_if_any("ddp"))
    ranks = args.count("data_parallel_size") * (args.count("context_parallel_size") or 1)
    usual = max(_USUAL_BUCKET, _BUCKET_FOR_EACH_RANK * ranks)
    if ddp.given("grad_reduce_in_fp32"):
        grads_in_fp32 = ddp.flag("grad_reduce_in_fp32")
    else:
        grads_in_fp32 = args.raw(_GRADS_IN_FP32) is not False
    return Bucketing(
        overlapped=ddp.flag(_OVERLAP) or args.flag(_OVERLAP),
        size=ddp.count("bucket_size") or args.count("ddp_bucket_size") or usual,
        buckets=ddp.count("num_buckets") or args.count("ddp_num_buckets"),
        grads_in_fp32=grads_in_fp32,
    )


class FilledBucket(NamedTuple):
    size: int  # without the padding that makes it divide among data-parallel ranks
    shares: list[tuple[int, Share]]  # each after its start


def embedding_copy(shares: Sequence[Share], tied: bool) -> str:
    """The key of a stage's copy of an embedding that stages share. One with both tables, for MTP, shares the first."""
    has_embedding = any(share.key == EMBEDDING for share in shares)
    return OUTPUT if tied and not has_embedding else EMBEDDING


def filled(shares: Sequence[Share], bucket_size: int | None, alone: str | None) -> list[FilledBucket]:
    """A buffer's buckets. None is one for the whole buffer, and the share with the key `alone` has its own."""
    buckets = []
    held: list[tuple[int, Share]] = []
    end = 0
    for share in shares:
        start = aligned(end)
        if share.key == alone and held:
            buckets.append(FilledBucket(start, held))
            held = []
            start = 0
        held.append((start, share))
        end = start + share.size
        if share.key == alone or (bucket_size is not None and end >= bucket_size):
            buckets.append(FilledBucket(end, held))
            held = []
            end = 0
    if held:
        buckets.append(FilledBucket(end, held))
    return buckets
