"""A classifier's head as ms-swift keeps it: a row for each label, whole on every rank. The wheel has no such layer."""

from typing import Any

import torch

from reshard.forward.tensors import Tensor


class ScoreLayer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, labels: int, hidden: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(labels, hidden, device="meta"))

    def forward(self, hidden: Tensor, **vocabulary_options: Any) -> tuple[Tensor, None]:
        return torch.nn.functional.linear(hidden, self.weight), None
