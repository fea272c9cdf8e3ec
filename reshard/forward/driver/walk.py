"""Walk both sides through the model once, a step at a time, and judge each step.

The reference is one step ahead, so that both sides' ranks work at once. Each side carries its own state, which gives
the logits. All arrays stay on the group's shelf, and the driver holds only their labels.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from reshard.forward.driver import tolerance
from reshard.forward.driver.session import OpenSide
from reshard.forward.group import Call, Group, Label
from reshard.forward.logits import LogitSums
from reshard.forward.records import EMBEDDING, FORCED, Errors, Given, Passes, Precision, Replayed, Traced

OnStep = Callable[[int, int], None]  # is told how many steps are done, and of how many


class Noise(NamedTuple):
    """How the reference is run to see what it would lose in the target's place."""

    dtype: str
    rounding: Precision
    is_expected: bool  # the target is stored or run more coarsely than the reference


class _TracedStep(NamedTuple):
    given: Given
    following: Label
    noise: Errors | None


class Walk:
    """One pass through both sides. What it shows is in the public attributes."""

    def __init__(self, group: Group, reference: OpenSide, target: OpenSide, ids: list[int], noise: Noise) -> None:
        self._group = group
        self._reference = reference
        self._target = target
        self._shape = reference.survey.shape
        self._ids = ids
        self._noise = noise
        self._carried: Label | None = None  # the target's own state
        # While that state equals the reference's to within the floor, one pass through a layer shows everything.
        self._is_exact = not noise.is_expected
        self._wants_noise = noise.is_expected
        self._has_noisy = False  # whether the reference's ranks have built the model that measures noise
        self._has_failed = False
        self.measures: list[tolerance.Measure] = []
        self.rerouted = 0
        self.sums: LogitSums | None = None
        self.last_token: dict[str, Any] | None = None

    def run(self, progress: OnStep) -> None:
        steps = self._shape.steps
        for side in (self._reference, self._target):
            side.call("fetch_ahead")
        traced = self._traced(steps[0], None, self._group.run(self._tracing(steps[0], None)).values())
        for done, following in enumerate([*steps[1:], None], 1):
            given = traced.given
            passes = self._passes(given.step)
            replaying = self._replaying(given, passes)
            tracing = {} if following is None else self._tracing(following, traced.following)
            answers = self._group.run(replaying | tracing)
            self._judge(traced, passes, [answers[rank] for rank in replaying])
            self._forget(given.inputs, given.trace, *(slab.values for slab in given.slabs))
            if following is not None:
                traced = self._traced(following, traced.following, [answers[rank] for rank in tracing])
            progress(done, len(steps))
        self._forget(traced.following, self._carried)

    def _tracing(self, step: int, inputs: Label | None) -> dict[int, Call]:
        """The reference's calls for a step. Noise that will be wanted is measured while the weights are at hand."""
        with_noise = self._wants_noise and step not in (EMBEDDING, self._shape.layers)
        if with_noise:
            self._build_noisy()
        return self._reference.calls(step, "trace", step, self._ids, inputs, with_noise)

    def _build_noisy(self) -> None:
        """On all of the reference's ranks at once, since a step takes only some of them."""
        if not self._has_noisy:
            self._reference.call("build_noisy", self._noise.dtype, self._noise.rounding)
            self._has_noisy = True

    def _traced(self, step: int, inputs: Label | None, answers: Collection[Traced]) -> _TracedStep:
        speaker = next(answer for answer in answers if answer.trace is not None)
        slabs = sorted(itertools.chain(*(answer.slabs for answer in answers)), key=lambda slab: slab.rows.start)
        given = Given(step, self._ids, inputs, speaker.trace, slabs)
        return _TracedStep(given, speaker.following, speaker.noise)

    def _passes(self, step: int) -> Passes:
        if step > self._shape.layers >= 1:  # an MTP layer adds nothing to the logits
            return FORCED
        # The ends of the model take their input apart from the tables, so forcing it there costs nothing.
        is_an_end = step in (EMBEDDING, self._shape.layers)
        return Passes(forced=is_an_end or not self._is_exact, carried=True, steered=not self._has_failed)

    def _replaying(self, given: Given, passes: Passes) -> dict[int, Call]:
        return self._target.calls(given.step, "replay", given, self._carried, passes)

    def _replay(self, given: Given, passes: Passes) -> list[Replayed]:
        return list(self._group.run(self._replaying(given, passes)).values())

    def _judge(self, traced: _TracedStep, passes: Passes, answers: list[Replayed]) -> None:
        """Measure a step, with any further passes that it takes to place an error, and take the target's state on."""
        given = traced.given
        errors = _worst(answer.errors for answer in answers)
        if tolerance.above_floor(errors):
            self._is_exact = False
            if not passes.forced:  # the error may have come in with the state
                forced = self._replay(given, FORCED)
                errors = _worst(answer.errors for answer in forced)
        noise = Errors()
        if tolerance.above_floor(errors):
            noise = traced.noise or self._measure_noise(given)
        measures = list(tolerance.measures(given.step, errors, noise))
        self.measures += measures
        has_passed = all(measure.ok for measure in measures)
        self._wants_noise = self._noise.is_expected or (has_passed and tolerance.above_floor(errors))
        self._has_failed |= not has_passed
        if not passes.carried:
            return
        # Noise tips near ties between experts, which is no fault. But a fault must reach the logits as it is.
        if not has_passed and any(answer.rerouted for answer in answers):
            self._forget(*(answer.following for answer in answers))
            answers = self._replay(given, Passes(forced=False, carried=True, steered=False))
        self._take_on(answers)

    def _measure_noise(self, given: Given) -> Errors:
        self._build_noisy()
        calls = self._reference.calls(given.step, "noise", given)
        return _worst(self._group.run(calls).values())

    def _take_on(self, answers: list[Replayed]) -> None:
        speaker = next(answer for answer in answers if answer.following is not None)
        self._forget(self._carried)
        self._carried = speaker.following
        self.rerouted += speaker.rerouted
        if sums := [answer.sums for answer in answers if answer.sums]:
            self.sums = functools.reduce(LogitSums.merged, sums)
        if verdicts := [answer.last_token for answer in answers if answer.last_token]:  # one for each TP rank
            self.last_token = max(verdicts, key=lambda verdict: verdict["max_error"])

    def _forget(self, *labels: Label | None) -> None:
        self._group.forget(label for label in labels if label is not None)


def _worst(parts: Iterable[Errors]) -> Errors:
    """The largest error of any rank. TP ranks each answer for their own copy of a weight."""
    merged = Errors()
    for part in parts:
        for name, error in part.modules.items():
            if error > merged.modules.get(name, -1):
                merged.modules[name] = error
                merged.details[name] = part.details.get(name, "")
        for expert, error in part.experts.items():
            merged.experts[expert] = max(error, merged.experts.get(expert, 0))
        merged.twins |= part.twins
    return merged
