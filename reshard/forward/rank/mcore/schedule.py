"""Run a whole model through Megatron's pipeline schedule, for its loss."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.pipeline_parallel import get_forward_backward_func

from reshard.forward.rank.runner import Runner
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import IGNORED, Sample

Masking = Callable[[int], Tensor]  # from a length to the attention mask that the model takes


def summed_loss(runner: Runner, chunks: list[Any], batches: Sequence[Sequence[Sample]], masking: Masking) -> float:
    """This rank's part of the loss of the batches. Its chunks hold their weights."""
    replicas = mpu.get_data_parallel_world_size()
    pp = runner.run.layout.pp
    length = max(len(sample.inputs) for batch in batches for sample in batch)
    rows = max(map(len, batches))
    # Replicas exchange tokens with each other's experts, so all take the same steps, on padding if need be.
    count = math.ceil(len(batches) / (replicas * pp)) * pp
    share = list(batches[mpu.get_data_parallel_rank() :: replicas])
    share += [()] * (count - len(share))
    padded = [runner.pad(batch, length, rows) for batch in share]
    with contextlib.ExitStack() as hooks:
        if chunks[-1].post_process:
            hide = partial(_hide_padding, runner.side.megatron_args["vocab_size"])
            hooks.enter_context(chunks[-1].output_layer.register_forward_hook(hide))
        losses = _token_losses(chunks, [(inputs, labels.clamp(min=0)) for inputs, labels in padded], masking(length))
    if not losses or mpu.get_tensor_model_parallel_rank():
        return 0.0
    total = 0.0
    for token_losses, (_, labels) in zip(losses, padded, strict=True):
        total += float(token_losses[labels != IGNORED].double().sum())
    return total


def _hide_padding(vocabulary: int, module: Any, args: Any, output: Any) -> None:
    """Rows that only pad the vocabulary would otherwise take a share of the softmax."""
    logits = output[0]
    real = vocabulary - logits.shape[-1] * mpu.get_tensor_model_parallel_rank()
    logits[..., max(real, 0) :] = -1e30


def _token_losses(chunks: list[Any], batches: list[tuple[Tensor, Tensor]], mask: Tensor) -> list[Tensor]:
    """On the last stage, the loss of each token of each batch."""
    first_ids, _ = batches[0]
    rows, length = first_ids.shape
    positions = torch.arange(length, device=first_ids.device).expand(rows, length)

    def step(feed: Iterator[tuple[Tensor, Tensor]], chunk: Any) -> Any:
        ids, labels = next(feed)
        output = chunk(ids, positions, mask, labels=labels, runtime_gather_output=False)
        return output, lambda output, **_: output.clone()

    feeds = [iter(batches) for _ in chunks]
    many = len(chunks) > 1
    outputs = get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=feeds if many else feeds[0],
        model=chunks if many else chunks[0],
        num_microbatches=len(batches),
        seq_length=length,
        micro_batch_size=rows,
        forward_only=True,
        collect_non_loss_data=True,
    )
    return list(outputs)
