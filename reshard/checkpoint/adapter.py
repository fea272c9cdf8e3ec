"""What reading an adapter gives."""

import math
import sys
from dataclasses import dataclass, field

from reshard.checkpoint.inventory import Inventory
from reshard.containers.blob import Blob
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.ops.lora import Lora

_BAND = "#rows_"


@dataclass
class AdapterWeights:
    inventory: Inventory
    merges: dict[str, Lora] = field(default_factory=dict)  # by the names of the tensors that have factors
    encodings: dict[str, str] = field(default_factory=dict)  # of its format, for the tensors that it saves whole
    paths: set[str] = field(default_factory=set)
    unrunnable: str = ""  # why the forward check cannot apply it

    def use(self, key: str, blob: Blob) -> None:
        if blob.dtype not in PLAIN_FLOATS:
            raise InputError(f"{key!r} in {self.inventory.where} is {blob.dtype}. Save the adapter in a float type.")
        self.paths.add(blob.path)

    def merge(self, tensor: str, rank: int, alpha: float, stabilised: bool, rows: range | None = None) -> None:
        if not rank:
            raise InputError(f"{self.inventory.where} has factors of rank 0. Restore its settings.")
        divisor = math.sqrt(rank) if stabilised else rank
        self.merges.setdefault(tensor, Lora(rank, alpha / divisor, rows))


def band_of(tensor: str, rows: range) -> str:
    """The name in `merges` for some of a tensor's rows, where those have factors of their own."""
    return f"{tensor}{_BAND}{rows.start}_to_{rows.stop}"


def without_band(name: str) -> str:
    return name.partition(_BAND)[0]


def require_alpha(alpha: object, name: str, where: str) -> float:
    """Refuse an unusable alpha, of the setting `name` in the file `where`."""
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not abs(alpha) <= sys.float_info.max:
        raise InputError(f"{where} has {name} {alpha!r:.80}, which is no number. Write the run's alpha there.")
    if alpha == 0:  # verl's model merger writes that, for its user to fill in
        raise InputError(
            f"{where} has {name} 0, which switches the adapter off. Write the alpha that it was trained with there. "
            "For the base alone, convert that without the adapter."
        )
    return alpha


def refuse_checkpoint(where: str) -> InputError:
    return InputError(f"{where} is not a LoRA adapter. Convert it as a checkpoint, without --adapter.")


def refuse_variant(name: str, where: str) -> InputError:
    return InputError(
        f"The adapter {where} uses {name}, which reshard cannot merge. Merge it with the tool that trained it, "
        "and convert the result."
    )
