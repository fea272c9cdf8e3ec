"""Tell a difference from noise.

Noise is what the reference itself loses when it is run as the target was: in that dtype, with its weights rounded to
the target's precision and its inputs changed in the last bit.
"""

import math
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reshard.forward.modules import MODULES, PARTS, unknown
from reshard.forward.records import EMBEDDING, FIRST_BLOCK, PROJECTOR, Errors, Finding

FLOOR = 2e-5  # the frameworks order fp32 sums and compute rotary angles differently; see docs/forward-check.md
NOISE_MULTIPLE = 4


class Measure(NamedTuple):
    step: int
    module: str
    expert: int | None
    error: float
    noise: float | None  # not measured where the error is below the floor
    detail: str

    @property
    def tolerance(self) -> float:
        return FLOOR + NOISE_MULTIPLE * (self.noise or 0)

    @property
    def ok(self) -> bool:
        return math.isfinite(self.error) and self.error <= self.tolerance

    @property
    def name(self) -> str:
        """The module, told apart from the language model's where it is the tower's."""
        return "vision_" * (self.step < PROJECTOR) + self.module

    def layer(self, layers: int) -> int | None:
        if FIRST_BLOCK <= self.step < PROJECTOR:
            return self.step - FIRST_BLOCK
        return self.step - (self.step > layers) if EMBEDDING < self.step != layers else None

    def finding(self, layers: int) -> Finding:
        layer = self.layer(layers)
        name = self.module.replace("_", " ") if self.expert is None else f"expert {self.expert}"
        where = f"The {name}" if layer is None else f"{'Vision layer' if self.step < 0 else 'Layer'} {layer}, {name}"
        size = f"relative error {self.error:.2g}, against a tolerance of {self.tolerance:.2g}"
        if not math.isfinite(self.error):
            size = "NaN or infinity in the output"
        return Finding(layer, self.name, self.expert, f"{where}: {size}. {self.detail}".strip())


def above_floor(errors: dict[int, Errors]) -> set[int]:
    """The steps whose noise must be known before they can be judged."""
    return {step for step, e in errors.items() if max((*e.modules.values(), *e.experts.values())) > FLOOR}


def measures(errors: dict[int, Errors], noises: dict[int, Errors]) -> Iterator[Measure]:
    for step, found in errors.items():
        noise = noises.get(step, Errors())
        # A few probes say little about one expert's noise, so none is held to less than the layer's usual.
        usual = statistics.median(noise.experts.values()) if noise.experts else None
        for module in sorted(found.modules.keys() - MODULES):
            raise unknown(f"the module {module!r}")
        for module in MODULES:
            if module in found.modules:
                detail = found.details.get(module, "")
                yield Measure(step, module, None, found.modules[module], noise.modules.get(module), detail)
            for expert, error in sorted(found.experts.items()) if module == "expert" else ():
                twin = f"It holds the reference's expert {found.twins[expert]}." if expert in found.twins else ""
                own = None if usual is None else max(usual, noise.experts[expert])
                yield Measure(step, module, expert, error, own, twin)


def whole_model(measured: Iterable[Measure]) -> float:
    """The tolerance of the logits: the modules' errors are independent, and later layers may enlarge them."""
    return 2 * math.hypot(*(measure.tolerance for measure in measured if measure.module not in PARTS))
