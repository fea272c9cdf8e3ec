"""gpt-oss's MXFP4: two 4-bit codes a byte, the low half first, and a power of two for each 32 along a row."""

from dataclasses import dataclass
from typing import Any

from reshard.config import QUANTISATION
from reshard.encodings.base import Component, Config, method, settings
from reshard.encodings.scaled import Scaled
from reshard.model import Shape, Weight
from reshard.ops.rules import PowerAbove, ScaleRule


@dataclass(frozen=True)
class Mxfp4(Scaled):
    name = "mxfp4"
    title = "MXFP4"
    form = "e2m1"
    ties = "up"
    families = ("gpt_oss",)
    components = (
        Component("#codes", "{}_blocks".format, ("uint8",), 16),
        Component("#exponents", "{}_scales".format, ("uint8",)),
    )
    upright = True

    @property
    def rule(self) -> ScaleRule:
        return PowerAbove("uint8", 6, 0)

    def covers(self, weight: Weight, routed: bool) -> bool:
        return weight.quantisable and ".experts." in weight.name

    def weight_of(self, key: str, shape: Shape) -> None:
        """Only a family knows which way round the plain weight is."""

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        return {QUANTISATION: {"quant_method": self.name, "modules_to_not_convert": plain_modules}}


@dataclass(frozen=True)
class StoredMxfp4(Scaled):
    """The same codes under the weight's own key: MiMo-V2.6's experts, in a model that is otherwise block FP8."""

    name = "mxfp4-in-fp8"
    title = "MXFP4"
    form = "e2m1"
    writable = False
    families = ("mimo_v2",)
    components = (Component("#codes", str, ("uint8",)), Component("#exponents", "{}_scale".format, ("uint8",)))

    @property
    def rule(self) -> ScaleRule:
        return PowerAbove("uint8", 6, 0)

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return method(config) == "fp8" and settings(config).get("store_dtype") == Mxfp4.name

    def covers(self, weight: Weight, routed: bool) -> bool:
        return weight.quantisable and ".experts." in weight.name
