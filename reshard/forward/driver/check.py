"""The forward check: which passes run, and in what order."""

import dataclasses
import time
from typing import Any

from reshard.dtypes import Values
from reshard.forward.driver import accepted, folding, layers, preflight, sizing, tolerance, unseen, vocabulary
from reshard.forward.driver.pacing import Log, seldom
from reshard.forward.driver.result import CheckResult, RunInfo
from reshard.forward.driver.saved import as_saved
from reshard.forward.driver.session import Session
from reshard.forward.group import Group
from reshard.forward.records import Logits, Mismatch, ModelShape, Precision, RunSpec
from reshard.forward.request import Side


def check(
    group: Group, a: Side, b: Side, dtype: str, prompt: str | None, log: Log, whole_model: bool = True
) -> dict[str, Any]:
    """Compare b, run in `dtype`, with a, run in fp32."""
    preflight.require_checkable(a, b.format, prompt)
    preflight.require_checkable(b, a.format, prompt)
    a, b, notes = _as_run(a, b)
    started = time.monotonic()
    capacity = group.capacity()
    runs = sizing.plan_pair(a, b, dtype, capacity)
    session = Session(group, max(run.all_ranks for run in runs), capacity.gpus > 0)

    result = CheckResult(session.device, session.backend, dtype, session.first("prompt", (a, b), prompt))
    result.versions = session.first("versions")
    result.left_out = list(b.accepted)
    result.warnings = session.warnings
    if session.warnings:
        result.unexercised.append("the Transformer Engine spec, since its import fails")
    result.unexercised += notes

    reference = _Contestant("reference", a, runs.reference)
    target = _Contestant("target", b, runs.target)
    passes = _Passes(session, reference, target, result, log)
    passes.compare_layers()
    if result.problems:
        result.whole_skipped = "the checkpoints did not load as the same model"
    elif whole_model:
        passes.compare_whole()
    if result.shape.vision_layers and result.shape.layers and not result.whole:
        result.unexercised.append("the image's way into the language model, which only the whole model takes")
    result.peak_rank_bytes = max(machine.peak for machine in session.everywhere("machine").values())
    result.seconds = round(time.monotonic() - started, 3)
    return result.as_dict()


def _as_run(reference: Side, target: Side) -> tuple[Side, Side, list[str]]:
    """Both sides with the settings that they run under, and notes on those that do not run as they were saved."""
    reference, target = accepted.shared(reference, target)
    # A run that is only cut anew goes back to the script that saved it.
    stock_modules = not reference.is_megatron and accepted.QUERY_RANK not in target.accepted
    target = dataclasses.replace(target, is_target=True, stock_modules=stock_modules)
    reference, reference_notes = as_saved(reference)
    target, target_notes = as_saved(target)
    notes = [f"{note} (reference)" for note in reference_notes]
    notes += [f"{note} (target)" for note in target_notes]
    return accepted.left_out(reference, target), accepted.left_out(target, reference), notes


@dataclasses.dataclass
class _Contestant:
    """One side of a comparison, and what is learnt about it on the way."""

    role: str  # "reference" or "target"
    side: Side
    run: RunSpec  # for the layer-by-layer passes
    precision: Precision = dataclasses.field(init=False)  # known once it has been opened, as are the next two
    whole_run: RunSpec = dataclasses.field(init=False)
    shortfall: str | None = None  # why it cannot be held whole


class _Passes:
    """Runs the passes on a session, and writes what they show into the result."""

    def __init__(
        self, session: Session, reference: _Contestant, target: _Contestant, result: CheckResult, log: Log
    ) -> None:
        self._session = session
        self._reference = reference
        self._target = target
        self._result = result
        self._log = log
        self._folded_export = folding.folded_export(reference.side, target.side)
        ids_in_use = vocabulary.ids_in_use(reference.side, target.side)
        for contestant in (reference, target):
            contestant.run = contestant.run._replace(ids_in_use=ids_in_use)
            if self._folded_export:
                contestant.run = folding.watched(contestant.run, reference.side)

    def compare_layers(self) -> None:
        """Trace the reference, replay the target on that trace, and measure the noise of any step in doubt."""
        session = self._session
        result = self._result
        reference = self._reference
        if reference.side.adapter or reference.side.edits.resized:
            self._round_new_weights_as_the_target()
        if not self._open(reference):
            return
        reference_survey = session.survey
        result.shape = reference_survey.shape
        any_rank = not reference.side.is_megatron
        tape = layers.trace(session, result.prompt.ids, any_rank, self._progress("Reference"))
        self._collect_remarks(reference)

        if not self._open(self._target):
            return
        result.unexercised += unseen.between(reference_survey, session.survey)
        if mismatch := _shape_mismatch(result.shape, session.survey.shape):
            result.problems.append(mismatch)
            return
        errors = layers.replay(session, tape, result.shape.steps, jitter=False, progress=self._progress("Target"))
        self._collect_remarks(self._target)

        noises = {}
        if doubtful := tolerance.above_floor(errors):
            session.open(reference.side, reference.run._replace(dtype=result.dtype, rounding=self._rounding()))
            noises = layers.replay(session, tape, doubtful, jitter=True, progress=self._progress("Noise"))
        result.measures = list(tolerance.measures(errors, noises))

    def compare_whole(self) -> None:
        """Load each model with its framework's own loader, and compare their logits."""
        result = self._result
        if shortfall := self._reference.shortfall or self._target.shortfall:
            result.whole_skipped = shortfall
            result.unexercised.append("the frameworks' own loaders and the whole model, for lack of memory")
            return
        self._log("Running both models whole")
        want = self._run_whole(self._reference, {})
        if want is None:
            return
        # Noise tips near ties between experts, and the logits would then differ for no fault. Routers that have
        # passed their own check follow the reference on those tokens.
        layers_passed = all(measure.ok for measure in result.measures)
        got = self._run_whole(self._target, want.routing if layers_passed else {})
        if got is None:
            return
        is_classifier = bool(result.shape.labels)
        whole = self._session.first("compare_logits", got.values, want.values, result.prompt, is_classifier)
        whole["tolerance"] = tolerance.whole_model(result.measures)
        whole["rerouted"] = sum(got.rerouted.values())
        result.whole = whole

    def _round_new_weights_as_the_target(self) -> None:
        """Have the reference store what it merges or adds as the target does, so that no small change is hidden."""
        self._session.open(self._target.side, self._target.run)
        self._reference.run = self._reference.run._replace(merged=self._session.survey.precision.plain)

    def _rounding(self) -> Precision:
        """How the reference's weights are rounded while its noise is measured."""
        reference = self._reference
        target = self._target
        rounding = target.precision
        if not reference.side.adapter and target.precision.form == reference.precision.form:
            # Two checkpoints that are quantised alike should hold the same values, so that buys no tolerance.
            rounding = Precision(target.precision.plain)
        if self._folded_export:  # a product is rounded anew, even where both sides are stored alike
            export = target if self._folded_export is target.side else reference
            rounding = rounding._replace(products=export.precision.plain)
        return rounding

    def _open(self, contestant: _Contestant) -> bool:
        """Have the ranks build a side, and note how it runs. Returns whether its checkpoint fits the model."""
        session = self._session
        side = contestant.side
        run = contestant.run
        problems = session.open(side, run)
        contestant.precision = session.survey.precision
        spec = max((survey.spec for survey in session.surveys.values()), key=len)
        if side.adapter:
            spec += ", with the adapter merged"
        ran = RunInfo(side.format, spec, run.layout, side.layout, run.ranks, run.teams)
        self._result.ran[contestant.role] = ran
        self._log(f"{contestant.role.capitalize()}: {ran}, on {session.device}")
        self._note_unexercised(contestant)
        self._report(contestant, problems)
        self._plan_whole(contestant)
        return not problems

    def _note_unexercised(self, contestant: _Contestant) -> None:
        session = self._session
        side = contestant.side
        unexercised = self._result.unexercised
        for survey in session.surveys.values():
            unexercised += [f"{note} ({contestant.role})" for note in survey.unexercised]
        unexercised += unseen.in_side(side, session.survey, len(self._result.prompt.ids))
        if side.is_megatron and contestant.run.layout != side.layout:
            remedy = "; --device cpu may run it" if session.device == "GPU" else ""
            unexercised.append(f"the layout {side.layout} ({contestant.role}){remedy}")

    def _plan_whole(self, contestant: _Contestant) -> None:
        """Decide how the open side runs whole. transformers takes one rank: its GPU if that has room, or its host."""
        run = contestant.run._replace(ids_in_use=0, mtp_layers=0, teams=1)
        if contestant.side.is_megatron:
            contestant.whole_run = run
            contestant.shortfall = self._session.shortfall(run.ranks)
        else:
            contestant.whole_run = run._replace(ranks=1, on_host=bool(self._session.shortfall(ranks=1)))
            contestant.shortfall = self._session.shortfall(ranks=1, on_host=True)

    def _collect_remarks(self, contestant: _Contestant) -> None:
        for remarks in self._session.call("remarks").values():
            self._result.unexercised += [f"{note} ({contestant.role})" for note in remarks.unexercised]
            self._report(contestant, remarks.problems)
            for flag in remarks.flags:
                self._result.flags[contestant.role, flag] = None

    def _report(self, contestant: _Contestant, problems: list[Mismatch]) -> None:
        for problem in problems:
            message = f"The {contestant.role} does not load. {problem.message}"
            self._result.problems.append(problem._replace(message=message))

    def _run_whole(self, contestant: _Contestant, routing: dict[int, Values]) -> Logits | None:
        """The side's logits and routing, from all of its ranks. None if its own loader refuses it."""
        if contestant.whole_run.on_host:
            self._log(f"The {contestant.role} is too large for a GPU, and runs whole on the host")
        self._session.open(contestant.side, contestant.whole_run)
        if problem := self._session.load_whole():
            self._report(contestant, [problem])
            self._result.whole_skipped = f"the {contestant.role} did not load"
            return None
        parts = self._session.call("logits", self._result.prompt.ids, routing).values()
        values = next(part.values for part in parts if part.values is not None)
        logits = Logits(values, routing={}, rerouted={})
        for part in parts:
            logits.routing.update(part.routing)
            logits.rerouted.update(part.rerouted)
        return logits

    def _progress(self, label: str) -> layers.OnStep:
        log = seldom(self._log)
        return lambda done, total: log(f"{label}: {done} of {total} steps")


def _shape_mismatch(reference: ModelShape, target: ModelShape) -> Mismatch | None:
    for name, want, got in zip(ModelShape._fields, reference, target, strict=True):
        if want != got:
            message = f"The models differ in {name.replace('_', ' ')}: {want} in the reference, {got} in the target."
            return Mismatch(None, "architecture", None, message)
    return None
