"""Run a model whole in transformers, for its loss. That takes no knowledge of its layers."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from reshard.forward import modules
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.hf import mtp
from reshard.forward.rank.hf.views import open_weights
from reshard.forward.rank.runner import Runner
from reshard.forward.records import NO_LANGUAGE_MODEL, RankSurvey, RunSpec, Sample
from reshard.forward.request import Side

LOAD_OVERHEAD = 1.3  # the memory that from_pretrained takes, as a multiple of the weights


class WholeOnlyRunner(Runner):
    """Runs a model for eval alone. transformers' own loader refuses a missing, surplus or misshapen tensor."""

    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self._empty = hf.build_empty(side, self.dtype)
        self._weights = open_weights(side, run)

    def survey(self) -> RankSurvey:
        needed = whole_bytes(self._empty, self.dtype)
        return RankSurvey(NO_LANGUAGE_MODEL, [], "transformers", self._weights.precision, needed)

    def load_whole(self) -> None:
        of_mtp = {name for name in self._weights.shapes if mtp.APART.fullmatch(name)}
        self._whole = hf.load_pretrained(self._empty, self._weights, of_mtp, self.dtype, self.device)

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        return summed_loss(self, self._whole, batches)

    def _refuse_a_check(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise modules.unknown(f"the layers of {self.side.config['model_type']}")

    layer = serve = slabs = embedding = final_norm = head = planned = _refuse_a_check


def whole_bytes(empty: Any, dtype: Any) -> int:
    """The memory that loading this model takes."""
    values = sum(parameter.numel() for parameter in empty.parameters())
    return int(values * dtype.itemsize * LOAD_OVERHEAD)


def summed_loss(runner: Runner, model: Any, batches: Sequence[Sequence[Sample]]) -> float:
    """A loaded model's loss on this rank's share of the batches."""
    rank = dist.get_rank() if runner.run.ranks > 1 else 0
    total = 0.0
    for batch in batches[rank :: runner.run.ranks]:
        length = max(len(sample.inputs) for sample in batch)
        inputs, labels = runner.pad(batch, length, len(batch))
        logits = model(inputs).logits.flatten(0, 1).float()
        losses = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
        total += float(losses.double().sum())
    return total
