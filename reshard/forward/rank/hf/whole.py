"""Run a model whole in transformers, for its loss."""

from collections.abc import Sequence
from typing import Any

import torch

from reshard.forward.rank.runner import Runner
from reshard.forward.records import Sample

LOAD_OVERHEAD = 1.3  # the memory that from_pretrained takes, as a multiple of the weights


def whole_bytes(empty: Any, dtype: Any) -> int:
    """The memory that loading this model takes."""
    values = sum(parameter.numel() for parameter in empty.parameters())
    return int(values * dtype.itemsize * LOAD_OVERHEAD)


def summed_loss(runner: Runner, model: Any, batches: Sequence[Sequence[Sample]]) -> float:
    """A loaded model's loss on this rank's share of the batches."""
    total = 0.0
    for batch in batches[runner.peers.replica :: runner.peers.replicas]:
        length = max(len(sample.inputs) for sample in batch)
        inputs, labels = runner.pad(batch, length, len(batch))
        logits = model(inputs).logits.flatten(0, 1).float()
        losses = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
        total += float(losses.double().sum())
    return total
