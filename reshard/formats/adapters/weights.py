"""What reading an adapter gives."""

import math
from dataclasses import dataclass, field

from reshard.containers.blob import Blob
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.formats.stored import Inventory


@dataclass
class AdapterWeights:
    inventory: Inventory
    merges: dict[str, tuple[int, float]] = field(default_factory=dict)  # each adapted tensor's rank and scale
    encodings: dict[str, str] = field(default_factory=dict)  # of its format, for the tensors that it saves whole
    paths: set[str] = field(default_factory=set)

    def use(self, key: str, blob: Blob) -> None:
        if blob.dtype not in PLAIN_FLOATS:
            raise InputError(f"{key!r} in {self.inventory.where} is {blob.dtype}. Save the adapter in a float type.")
        self.paths.add(blob.path)

    def merge(self, tensor: str, rank: int, alpha: object, stabilised: bool) -> None:
        if not rank or not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise InputError(f"{self.inventory.where} has alpha {alpha!r} and rank {rank}. Restore its settings.")
        self.merges.setdefault(tensor, (rank, alpha / (math.sqrt(rank) if stabilised else rank)))


def refuse_variant(name: str, where: str) -> InputError:
    return InputError(
        f"The adapter {where} uses {name}, which reshard cannot merge. Merge it with the tool that trained it, "
        "and convert the result."
    )
