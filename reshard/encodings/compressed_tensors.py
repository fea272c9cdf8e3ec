"""compressed-tensors' config, and its packed and microscaling forms."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from reshard.config import QUANTISATION
from reshard.dtypes import PLAIN_FLOATS
from reshard.encodings.base import Component, Config, Encoding, Fused, UndecodableError, method, settings
from reshard.encodings.scaled import Scaled
from reshard.errors import InputError
from reshard.model import Shape, Weight, matrix
from reshard.ops.base import Copy, Literal, Op
from reshard.ops.dequantise import Block, Dequantise, TwoLevel
from reshard.ops.rules import OverOverall, PowerAbove, PowerNear, ScaleRule, Sevenths

METHOD = "compressed-tensors"
# The type and the bits of each format's weights.
FORMATS = {
    "pack-quantized": ("int", 4),
    "float-quantized": ("float", 8),
    "mxfp8-quantized": ("float", 8),
    "mxfp4-pack-quantized": ("float", 4),
    "nvfp4-pack-quantized": ("float", 4),
}
# These order the columns only while GPTQ calibrates, and store them as usual. The others need a g_idx.
_ORDERS_OF_CALIBRATION = ("static", "weight")
_PACKED = "{}_packed".format
_SCALE = "{}_scale".format


def schemes(config: Config) -> list[tuple[str, dict[str, Any]]]:
    """The format and the settings of each group of weights. Refuses what cannot be decoded."""
    if method(config) != METHOD:
        return []
    declared = settings(config)
    try:
        groups = [_group_scheme(group, declared) for group in declared["config_groups"].values() if group["weights"]]
        sparsities = [declared.get(key) or {} for key in ("sparsity_config", "moe_sparsity_config")]
        is_sparse = any(sparsity.get("format", "dense") != "dense" for sparsity in sparsities)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"The model's {QUANTISATION} is not as {METHOD} writes it. Use the original config.") from None
    faults = []
    if declared.get("transform_config"):
        faults.append("transforms")
    if is_sparse:
        faults.append("a sparse format")
    for format, weights in groups:
        faults += _undecodable(format, weights)
    if faults:
        raise UndecodableError(f"The model is quantised by {METHOD} with {' and '.join(dict.fromkeys(faults))}")
    return groups


def _group_scheme(group: Config, declared: Config) -> tuple[str, dict[str, Any]]:
    format = str(group.get("format") or declared["format"])
    if format == "naive-quantized":  # another name for the same arrays
        format = "float-quantized"
    return format, dict(group["weights"])


def _undecodable(format: str, weights: Config) -> list[str]:
    """A phrase for each thing in a scheme that reshard cannot decode."""
    faults = []
    kind = weights.get("type")
    bits = weights.get("num_bits")
    if FORMATS.get(format) != (kind, bits):
        faults.append(f"the format {format!r} with {bits}-bit {kind} weights")
    if weights.get("symmetric") is False:
        faults.append("zero points")
    order = weights.get("actorder")
    if order and str(order).lower() not in _ORDERS_OF_CALIBRATION:
        faults.append("activation order")
    return faults


def scheme(config: Config, format: str) -> dict[str, Any] | None:
    """The settings of the first group of weights in this format, if there is one."""
    return next((weights for name, weights in schemes(config) if name == format), None)


def declaration(
    format: str, weights: dict[str, Any], activations: dict[str, Any] | None, plain_modules: list[str]
) -> dict[str, Any]:
    """The config of a model whose weights have one scheme. Engines find the activations' scales as they run."""
    kind, bits = FORMATS[format]
    numbers = {"num_bits": bits, "type": kind, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": numbers | weights,
        "format": format,
        "input_activations": numbers | activations | {"dynamic": True} if activations else None,
        "output_activations": None,
    }
    return {
        QUANTISATION: {
            "quant_method": METHOD,
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": plain_modules,
            "kv_cache_scheme": None,
        }
    }


@dataclass(frozen=True)
class _Grouped(Scaled):
    """A form with one scale for each group of values along a row."""

    format: ClassVar[str]
    extra: ClassVar[dict[str, Any]] = {"scale_dtype": "torch.uint8"}
    activations_too: ClassVar[bool] = False  # engines take it only where the activations are quantised alike

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return scheme(config, cls.format) is not None

    @classmethod
    def from_config(cls, config: Config) -> Self:
        sizes: list[Any] = [weights.get("group_size") for name, weights in schemes(config) if name == cls.format]
        if not sizes or any(type(size) is not int or size != sizes[0] or not 0 < size < 2**31 for size in sizes):
            raise UndecodableError(f"The model's weights are {cls.title} without one group_size in its config")
        return cls((1, sizes[0]))

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        weights = {"strategy": "group", "group_size": self.block[1], "dynamic": False} | self.extra
        return declaration(self.format, weights, weights if self.activations_too else None, plain_modules)


@dataclass(frozen=True)
class Int4(_Grouped):
    """Eight codes an int32, lowest first. A weight is its code minus 8, times the scale."""

    name = "int4"
    title = "packed INT4"
    format = "pack-quantized"
    form = "int4"
    extra: ClassVar[dict[str, Any]] = {}
    components = (
        Component("#codes", _PACKED, ("int32",)),
        Component("#scales", _SCALE, PLAIN_FLOATS),
        Component("#shape", "{}_shape".format, ("int32", "int64")),
    )

    @property
    def rule(self) -> ScaleRule:
        return Sevenths(self.dtype(1))

    def encode(self, values: Op, shape: Shape, dtype: str, fused: Fused) -> list[Op]:
        size = Literal(np.array(matrix(shape), self.dtype(2)).tobytes(), 1, self.dtype(2))
        return [*super().encode(values, shape, dtype, fused), size]

    def shapes(self, shape: Shape) -> list[Shape]:
        return [*super().shapes(shape), (2,)]

    def covers(self, weight: Weight, routed: bool) -> bool:
        return weight.quantisable and (".experts." in weight.name or not routed)


@dataclass(frozen=True)
class CompressedMxfp4(_Grouped):
    name = "mxfp4"
    title = "MXFP4"
    format = "mxfp4-pack-quantized"
    form = "e2m1"
    components = (Component("#codes", _PACKED, ("uint8",)), Component("#exponents", _SCALE, ("uint8",)))

    @property
    def rule(self) -> ScaleRule:
        return PowerNear("uint8", 2)


@dataclass(frozen=True)
class CompressedMxfp8(_Grouped):
    rounds_up: bool = False  # ModelOpt's rule for the scales, which clips no value. Reading does not rely on it
    name = "mxfp8"
    title = "MXFP8"
    format = "mxfp8-quantized"
    activations_too = True
    components = (Component("", str, ("fp8",)), Component("#scales", _SCALE, ("uint8",)))

    @property
    def rule(self) -> ScaleRule:
        return PowerAbove("uint8", 448, 0) if self.rounds_up else PowerNear("uint8", 8)

    def variants(self) -> list[Encoding]:
        return [dataclasses.replace(self, rounds_up=not self.rounds_up)]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls()  # ModelOpt has the same names, and the group is the standard's


@dataclass(frozen=True)
class CompressedNvfp4(_Grouped):
    block: Block = (1, 16)
    name = "nvfp4"
    title = "NVFP4"
    format = "nvfp4-pack-quantized"
    form = "e2m1"
    extra: ClassVar[dict[str, Any]] = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    components = (
        Component("#codes", _PACKED, ("uint8",)),
        Component("#scales", _SCALE, ("fp8",)),
        Component("#overall", "{}_global_scale".format, ("fp32",)),
    )

    @property
    def rule(self) -> ScaleRule:
        return OverOverall("fp8")

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        codes, scales, overall = stored
        return Dequantise(codes, TwoLevel(scales, overall, True), self.block, dtype or "bf16", self.form)

    def shapes(self, shape: Shape) -> list[Shape]:
        return [*super().shapes(shape), (1,)]
