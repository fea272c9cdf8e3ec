"""ModelOpt's config, and its NVFP4. Its FP8 is `fp8.ScaledFp8`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from reshard.config import QUANTISATION
from reshard.encodings.base import Component, Config, UndecodableError, method, settings
from reshard.encodings.scaled import Scaled
from reshard.model import Shape
from reshard.ops.base import Copy, Op
from reshard.ops.dequantise import Block, Dequantise, TwoLevel
from reshard.ops.rules import ScaleRule, TimesOverall

SIDE_FILE = "hf_quant_config.json"
WEIGHTS_ONLY = "W4A16_NVFP4"
FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "MIXED_PRECISION")
NVFP4 = ("NVFP4", WEIGHTS_ONLY, "MIXED_PRECISION")


def algorithm(config: Config) -> str | None:
    """The config's quant_algo, or None if ModelOpt did not write it. Refuses one that cannot be decoded."""
    if not str(method(config)).startswith("modelopt"):
        return None
    name = settings(config).get("quant_algo")
    if name not in (*FP8, *NVFP4):
        raise UndecodableError(f"The model is quantised by ModelOpt with {name!r}")
    return str(name)


@dataclass(frozen=True)
class Nvfp4(Scaled):
    block: Block = (1, 16)
    axes: int = 0  # of the tensor's own scale
    name = "nvfp4"
    title = "NVFP4"
    form = "e2m1"
    components = (
        Component("#codes", str, ("uint8",)),
        Component("#scales", "{}_scale".format, ("fp8",)),
        Component("#overall", "{}_scale_2".format, ("fp32",)),
    )

    @property
    def rule(self) -> ScaleRule:
        return TimesOverall("fp8")

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        codes, block_scales, overall = stored
        scales = TwoLevel(block_scales, overall, False)
        return Dequantise(codes, scales, self.block, dtype or "bf16", "e2m1 with one zero")  # it reads -0 as 0

    def shapes(self, shape: Shape) -> list[Shape]:
        return [*super().shapes(shape), (1,) * self.axes]

    def as_stored(self, shape: Shape, headers: Sequence[tuple[str, Shape]]) -> Self:
        _, overall_shape = headers[2]
        return dataclasses.replace(self, axes=min(len(overall_shape), 1))

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return algorithm(config) in NVFP4

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": self.block[1]}
        declared = {"quant_method": "modelopt", "quant_algo": WEIGHTS_ONLY, "group_size": self.block[1]}
        groups = {"group_0": {"weights": weights, "targets": ["Linear"]}}
        return {QUANTISATION: declared | {"config_groups": groups, "ignore": plain_modules}}

    def side_files(self, plain_modules: list[str]) -> dict[str, Any]:
        declared = {"quant_algo": WEIGHTS_ONLY, "kv_cache_quant_algo": None, "group_size": self.block[1]}
        return {SIDE_FILE: {"quantization": declared | {"exclude_modules": plain_modules}}}
