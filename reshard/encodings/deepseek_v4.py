"""DeepSeek-V4's release: block FP8, and experts in MXFP4. The scales of `X.weight` are `X.scale` in both."""

from dataclasses import dataclass
from typing import Any

from reshard.config import QUANTISATION
from reshard.encodings.base import Component, Config, method
from reshard.encodings.fp8 import CODES, BlockFp8
from reshard.encodings.scaled import Scaled
from reshard.model import Weight
from reshard.ops.rules import PowerAbove, ScaleRule

FAMILY = "deepseek_v4"
EXPERTS = "expert_dtype"


def _scale(key: str) -> str:
    return f"{key.removesuffix('.weight')}.scale"


@dataclass(frozen=True)
class Fp8(BlockFp8):
    families = (FAMILY,)
    components = (CODES, Component("#scales", _scale, ("e8m0", "fp32")))

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return super().declared_by(config) and config.get("model_type") == FAMILY

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        return super().to_config(plain_modules) | {EXPERTS: "fp8"}


@dataclass(frozen=True)
class Fp4(Scaled):
    name = "fp4"
    title = "MXFP4"
    form = "e2m1"
    ties = "down"
    families = (FAMILY,)
    components = (Component("#codes", str, ("int8",)), Component("#exponents", _scale, ("e8m0",)))
    config_keys = (QUANTISATION, EXPERTS)

    @property
    def rule(self) -> ScaleRule:
        return PowerAbove("e8m0", 6, 127)

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return method(config) == Fp8.name and config.get(EXPERTS) == cls.name

    def covers(self, weight: Weight, routed: bool) -> bool:
        return weight.quantisable and ".experts." in weight.name

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        return Fp8(powers=True).to_config(plain_modules) | {EXPERTS: self.name}
