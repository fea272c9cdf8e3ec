"""FP8 as `quant_method: fp8` and `mxfp8` spell it. A weight is its e4m3 code times its block's scale."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from reshard.config import QUANTISATION
from reshard.dtypes import PLAIN_FLOATS
from reshard.encodings import compressed_tensors, modelopt
from reshard.encodings.base import Component, Config, Encoding, HeaderOf, method, settings
from reshard.encodings.scaled import FLOATS, Scaled
from reshard.errors import InputError
from reshard.model import Shape
from reshard.ops.dequantise import WHOLE, Block
from reshard.ops.rules import PowerAbove, Ratio, ScaleRule

CODES = Component("", str, ("fp8",))
_USUAL = {"activation_scheme": "dynamic", "fmt": "e4m3"}


@dataclass(frozen=True)
class BlockFp8(Scaled):
    block: Block = (128, 128)
    powers: bool = False  # its scales are chosen to be powers of two. Reading does not rely on that
    name = "fp8"
    title = "block FP8"
    components = (CODES, Component("#scales", "{}_scale_inv".format, ("fp32", *PLAIN_FLOATS, "e8m0")))

    @property
    def rule(self) -> ScaleRule:
        dtype = self.dtype(1)
        return PowerAbove(dtype, 448, 127) if self.powers or dtype == "e8m0" else Ratio(dtype)

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return method(config) == "fp8" and settings(config).get("weight_block_size") is not None

    @classmethod
    def from_config(cls, config: Config) -> Self:
        if method(config) != "fp8":
            raise InputError(f"The model holds block FP8, but no {QUANTISATION} declares it. Use the original config.")
        declared = settings(config)
        return cls(_block(declared.get("weight_block_size")), powers=declared.get("scale_fmt") == "ue8m0")

    def among(self, key: str, header_of: HeaderOf) -> Self | None:
        """Scales with fewer than two axes are not those of blocks."""
        scales = header_of(self.components[1].key(key))
        return None if scales and len(scales.shape) < 2 else self

    def variants(self) -> list[Encoding]:
        return [dataclasses.replace(self, powers=not self.powers)]

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        declared = {
            **_USUAL,
            "modules_to_not_convert": plain_modules,
            "quant_method": "fp8",
            "weight_block_size": list(self.block),
        }
        if self.powers:
            declared["scale_fmt"] = "ue8m0"
        return {QUANTISATION: declared}


@dataclass(frozen=True)
class Mxfp8(Scaled):
    name = "mxfp8"
    title = "MXFP8"
    components = (CODES, Component("#scales", "{}_scale_inv".format, ("uint8",)))

    @property
    def rule(self) -> ScaleRule:
        return PowerAbove("uint8", 448, 0)

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        declared = {
            **_USUAL,
            "quant_method": self.name,
            "weight_block_size": list(self.block),
            "scale_fmt": "ue8m0",
            # SGLang reads either list, and vLLM only the second.
            "modules_to_not_convert": plain_modules,
            "ignored_layers": plain_modules,
        }
        return {QUANTISATION: declared}


@dataclass(frozen=True)
class ServedMxfp8(Mxfp8):
    """The same config and values, with the scales under the name that both vLLM and SGLang look for."""

    components = (CODES, Component("#scales", "{}_scale".format, ("uint8",)))


@dataclass(frozen=True)
class ScaledFp8(Scaled):
    """With a `weight_scale`: one for the tensor, for each row or for each block, as its shape shows."""

    block: Block = (WHOLE, WHOLE)
    axes: int = 2  # of the stored scales. One of size 1 may be left out
    powers: bool = False  # as in BlockFp8
    name = "fp8-scaled"
    title = "FP8 by tensor or channel"
    components = (CODES, Component("#scales", "{}_scale".format, FLOATS))

    @property
    def rule(self) -> ScaleRule:
        return PowerAbove(self.dtype(1), 448, 127) if self.powers else Ratio(self.dtype(1))

    def variants(self) -> list[Encoding]:
        return [] if WHOLE in self.block else [dataclasses.replace(self, powers=not self.powers)]

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        """Only blocks have a --dtype."""
        weights = {"strategy": "block", "block_structure": list(self.block), "dynamic": False}
        activations = {"strategy": "group", "group_size": self.block[1]}
        return compressed_tensors.declaration("float-quantized", weights, activations, plain_modules)

    def shapes(self, shape: Shape) -> list[Shape]:
        codes, scales = super().shapes(shape)
        return [codes, scales[: self.axes]]

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        if method(config) == "fp8":
            return not BlockFp8.declared_by(config)
        if compressed_tensors.scheme(config, "float-quantized"):
            return True
        return modelopt.algorithm(config) in modelopt.FP8

    @classmethod
    def from_config(cls, config: Config) -> Self:
        scheme = compressed_tensors.scheme(config, "float-quantized") or {}
        if scheme.get("strategy") == "group":
            return cls(_block([1, scheme.get("group_size")]))
        if scheme.get("strategy") == "block" or BlockFp8.declared_by(config):
            return cls(_block(scheme.get("block_structure") or settings(config).get("weight_block_size")))
        if scheme.get("strategy") == "channel":
            return cls((1, WHOLE))
        return cls((WHOLE, WHOLE))

    def as_stored(self, shape: Shape, headers: Sequence[tuple[str, Shape]]) -> Self:
        """Scales by row or by tensor are believed over the config."""
        typed = super().as_stored(shape, headers)
        _, scales_shape = headers[1]
        _, expected_shape = typed.shapes(shape)
        if scales_shape == expected_shape or len(scales_shape) > 2:
            return typed
        rows, columns = (*scales_shape, 1, 1)[:2]
        if (rows, columns) == (1, 1):
            return dataclasses.replace(typed, block=(WHOLE, WHOLE), axes=len(scales_shape))
        if (rows, columns) == (shape[0], 1):
            return dataclasses.replace(typed, block=(1, WHOLE), axes=len(scales_shape))
        return typed


@dataclass(frozen=True)
class TensorFp8(ScaledFp8):
    """The same with a `weight_scale_inv`, as transformers writes FP8 that has no blocks. It too multiplies."""

    components = (CODES, Component("#scales", "{}_scale_inv".format, FLOATS))

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return method(config) == "fp8"


def _block(block: Any) -> Block:
    if not isinstance(block, list) or len(block) != 2 or not all(type(n) is int and 0 < n < WHOLE for n in block):
        raise InputError(
            f"The FP8 model's block size is {block!r}, and not two whole numbers. Use the original config."
        )
    return block[0], block[1]
