"""Tell a difference from noise.

Noise is what the reference itself loses when it is run as the target was: in that dtype, with its weights rounded to
the target's precision and its inputs changed in the last bit.
"""

import math
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reshard.forward.modules import MODULES, PARTS, unknown
from reshard.forward.modules.kinds import FAR, REACH
from reshard.forward.records import EMBEDDING, FIRST_BLOCK, PROJECTOR, Errors, Mismatch, layer_of_step

# The frameworks order fp32 sums and compute rotary angles differently. See docs/contributing/forward-check.md.
FLOOR = 2e-5
NOISE_MULTIPLE = 4


class Measure(NamedTuple):
    """The error of one module or expert in one step, and the noise that it is held against."""

    step: int
    module: str
    expert: int | None
    error: float
    noise: float | None  # not measured where the error is below the floor
    detail: str

    @property
    def tolerance(self) -> float:
        if self.noise is None or not math.isfinite(self.noise):  # a reference that overflows excuses nothing
            return FLOOR
        return FLOOR + NOISE_MULTIPLE * self.noise

    @property
    def ok(self) -> bool:
        return math.isfinite(self.error) and self.error <= self.tolerance

    @property
    def name(self) -> str:
        """The module, told apart from the language model's where it is the tower's."""
        return f"vision_{self.module}" if self.step < PROJECTOR else self.module

    def layer(self, layers: int) -> int | None:
        """The number of its layer or its tower's block, if it is in one. `layers` is how many the decoder has."""
        if FIRST_BLOCK <= self.step < PROJECTOR:
            return self.step - FIRST_BLOCK
        if self.step <= EMBEDDING or self.step == layers:
            return None
        return layer_of_step(self.step, layers)

    def mismatch(self, layers: int) -> Mismatch:
        layer = self.layer(layers)
        name = self.module.replace("_", " ") if self.expert is None else f"expert {self.expert}"
        if layer is None:
            place = f"The {name}"
        elif self.step < 0:
            place = f"Vision layer {layer}, {name}"
        else:
            place = f"Layer {layer}, {name}"
        if math.isfinite(self.error):
            size = f"relative error {self.error:.2g}, against a tolerance of {self.tolerance:.2g}"
        else:
            size = "NaN or infinity in the output"
        return Mismatch(layer, self.name, self.expert, f"{place}: {size}. {self.detail}".strip())


def above_floor(errors: Errors) -> bool:
    """Whether a step's noise must be known before it can be judged."""
    return max([*errors.modules.values(), *errors.experts.values()]) > FLOOR


def measures(step: int, errors: Errors, noise: Errors) -> Iterator[Measure]:
    """Every error of a step with its noise, in the order in which a token meets the modules."""
    if strangers := errors.modules.keys() - MODULES:
        raise unknown(f"the module {min(strangers)!r}")
    has_failed = False
    for module in MODULES:
        # A probe runs the layer from its start, so after a fault it would only show the same one again.
        is_echo = has_failed and module in (REACH, FAR)
        if module in errors.modules and not is_echo:
            detail = errors.details.get(module, "")
            measure = Measure(step, module, None, errors.modules[module], noise.modules.get(module), detail)
            has_failed |= not measure.ok
            yield measure
        if module == "expert":
            yield from _expert_measures(step, errors, noise)


def _expert_measures(step: int, errors: Errors, noise: Errors) -> Iterator[Measure]:
    # A few probes say little about one expert's noise, so none is held to less than the layer's usual.
    usual = statistics.median(noise.experts.values()) if noise.experts else None
    for expert, error in sorted(errors.experts.items()):
        detail = f"It holds the reference's expert {errors.twins[expert]}." if expert in errors.twins else ""
        expert_noise = None if usual is None else max(usual, noise.experts[expert])
        yield Measure(step, "expert", expert, error, expert_noise, detail)


def too_noisy(measured: Iterable[Measure]) -> Iterator[str]:
    """A note on the modules whose tolerance would let an output of zeros pass, if there are any."""
    if names := dict.fromkeys(measure.name for measure in measured if measure.tolerance >= 1):
        yield f"{', '.join(names)} in some layers, where the target's precision allows an error of 100% or more"


def whole_model(measured: Iterable[Measure]) -> float:
    """The tolerance of the logits: the modules' errors are independent, and later layers may enlarge them."""
    return 2 * math.hypot(*(measure.tolerance for measure in measured if measure.module not in PARTS))
