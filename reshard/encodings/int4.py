"""compressed-tensors' packed INT4, as Kimi has it: eight codes an int32, lowest first, and a scale for each group.

A weight is its code minus 8, times the scale.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from reshard.dtypes import PLAIN_FLOATS
from reshard.encodings.base import Component, Config, Encoding, method, settings
from reshard.errors import InputError
from reshard.model import Shape, Weight, matrix
from reshard.ops.base import Copy, Op
from reshard.ops.dequantise import Dequantise

PACK = 8
_SCHEME = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "actorder": None}


@dataclass(frozen=True)
class Int4(Encoding):
    group: int = 32

    name, title = "int4", "packed INT4"
    components = (
        Component("#codes", "{}_packed".format, ("int32",)),
        Component("#scales", "{}_scale".format, PLAIN_FLOATS),
        Component("#shape", "{}_shape".format, ("int32", "int64")),
    )

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        return Dequantise(stored[0], stored[1], (1, self.group), dtype or "bf16", "int4")

    def shapes(self, shape: Shape) -> list[Shape]:
        rows, columns = matrix(shape)
        return [(rows, -(-columns // PACK)), (rows, -(-columns // self.group)), (2,)]

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return method(config) == "compressed-tensors" and settings(config).get("format") == "pack-quantized"

    @classmethod
    def from_config(cls, config: Config) -> Self:
        try:
            (scheme,) = (group["weights"] for group in settings(config)["config_groups"].values())
            size = scheme["group_size"]
            if cls.declared_by(config) and type(size) is int and size > 0 and scheme | _SCHEME == _SCHEME | scheme:
                return cls(size)
        except (KeyError, TypeError, ValueError, AttributeError):
            pass
        raise InputError(
            "The model's weights are packed, and its config does not declare one scheme of symmetric 4-bit groups "
            "in their own order, which is all that reshard reads. Convert the model's unquantised release instead."
        )

    @classmethod
    def holds(cls, key: str, dtype_of: Callable[[str], str | None]) -> bool:
        return dtype_of(f"{key}_packed") is not None

    def weight_of(self, key: str, shape: Shape) -> tuple[str, Shape] | None:
        """Only a whole number of groups shows that no code is padding."""
        columns = shape[-1] * PACK
        return None if columns % self.group else (key.removesuffix("_packed"), (*shape[:-1], columns))

    def covers(self, weight: Weight) -> bool:
        return weight.quantisable and ".experts." in weight.name
