"""DeepSeek-V4's release: block FP8, and experts in MXFP4. The scales of `X.weight` are `X.scale` in both."""

from collections.abc import Callable
from dataclasses import dataclass

from reshard.encodings.base import QUANTISATION, Component, Config, method
from reshard.encodings.fp8 import BlockFp8
from reshard.encodings.mxfp4 import Mxfp4


def _scale(key: str) -> str:
    return f"{key.removesuffix('.weight')}.scale"


@dataclass(frozen=True)
class Fp8(BlockFp8):
    components = (Component("", str, ("fp8",)), Component("#scales", _scale, ("e8m0", "fp32")))
    writable = False

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return super().declared_by(config) and config.get("model_type") == "deepseek_v4"

    @classmethod
    def holds(cls, key: str, dtype_of: Callable[[str], str | None]) -> bool:
        return dtype_of(key) == "fp8" and dtype_of(_scale(key)) is not None


@dataclass(frozen=True)
class Fp4(Mxfp4):
    name = "fp4"
    components = (Component("#codes", str, ("int8",)), Component("#exponents", _scale, ("e8m0",)))
    config_keys = (QUANTISATION, "expert_dtype")

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return method(config) == Fp8.name and config.get("expert_dtype") == cls.name

    @classmethod
    def holds(cls, key: str, dtype_of: Callable[[str], str | None]) -> bool:
        return dtype_of(key) == "int8" and dtype_of(_scale(key)) is not None
