"""The forward check: which passes run, and in what order."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from reshard.dtypes import Values
from reshard.errors import InputError
from reshard.forward.driver import accepted, folding, layers, preflight, sizing, tolerance, unseen, vocabulary
from reshard.forward.driver.result import Result, RunInfo
from reshard.forward.driver.saved import as_saved
from reshard.forward.driver.session import Session
from reshard.forward.group import Group
from reshard.forward.records import Finding, Logits, Precision, Run
from reshard.forward.request import MEGATRON, Side

DTYPES = ("fp32", "bf16")
LOG_SECONDS = 10


def check(
    group: Group, a: Side, b: Side, dtype: str, prompt: str | None, log: Callable[[str], None], whole_model: bool = True
) -> dict[str, Any]:
    """Compare b, run in `dtype`, with a, run in fp32."""
    preflight.require_checkable(a, b.format, prompt)
    preflight.require_checkable(b, a.format, prompt)
    a, b = accepted.shared(a, b)
    # A run that is only cut anew goes back to the script that saved it.
    stock_modules = a.format not in MEGATRON and accepted.QUERY_RANK not in b.accepted
    b = dataclasses.replace(b, is_target=True, stock_modules=stock_modules)
    (a, a_notes) = as_saved(a)
    (b, b_notes) = as_saved(b)
    a, b = accepted.left_out(a, b), accepted.left_out(b, a)
    started = time.monotonic()
    capacity = group.capacity()
    runs = sizing.plan_pair(a, b, dtype, capacity)
    session = Session(group, max(run.ranks * run.teams for run in runs), capacity.gpus > 0)
    out = Result(session.device, session.backend, dtype, session.first("prompt", (a, b), prompt))
    out.versions = session.first("versions")
    out.left_out = list(b.accepted)
    out.warnings = session.warnings
    if session.warnings:
        out.unexercised.append("the Transformer Engine spec, since its import fails")
    out.unexercised += [f"{note} (reference)" for note in a_notes] + [f"{note} (target)" for note in b_notes]
    checker = _Checker(session, (a, b), runs, out, log)
    if not checker.compare_layers() or out.problems:
        out.whole_skipped = "the checkpoints did not load as the same model"
    elif whole_model:
        checker.compare_whole()
    if out.outline.vision_layers and out.outline.layers and not out.whole:
        out.unexercised.append("the image's way into the language model, which only the whole model takes")
    out.peak_rank_bytes = max(machine.peak for machine in session.everywhere("machine").values())
    out.seconds = round(time.monotonic() - started, 3)
    return out.as_dict()


def require_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"A model cannot be run in {dtype!r}. Use {' or '.join(DTYPES)}.")


class _Checker:
    def __init__(
        self,
        session: Session,
        sides: tuple[Side, Side],
        runs: tuple[Run, Run],
        out: Result,
        log: Callable[[str], None],
    ) -> None:
        self._session = session
        self._out = out
        self._log = log
        used = vocabulary.ids_in_use(*sides)
        planned = [run._replace(ids_in_use=used) for run in runs]
        self._folded = folding.is_folded(*sides)
        if self._folded:
            planned = [folding.watched(run, sides[0]) for run in planned]
        self._sides = dict(zip(("reference", "target"), zip(sides, planned, strict=True), strict=True))
        self._whole_runs: dict[str, Run] = {}
        self._shortfall: str | None = None

    def compare_layers(self) -> bool:
        session = self._session
        out = self._out
        a, run = self._sides["reference"]
        if a.adapter or a.edits.resized:  # made as the target is stored, so that rounding hides no small change
            session.open(*self._sides["target"])
            run = run._replace(merged=session.surveys[0].precision.plain)
            self._sides["reference"] = a, run
        if not self._open("reference"):
            return False
        ours = session.surveys[0]
        out.outline = ours.outline
        tape = layers.trace(session, out.prompt.ids, a.format not in MEGATRON, self._progress("Reference"))
        self._collect("reference")
        if not self._open("target"):
            return False
        theirs = session.surveys[0]
        out.unexercised += unseen.between(ours, theirs)
        for name, want, got in zip(ours.outline._fields, ours.outline, theirs.outline, strict=True):
            if want != got:
                message = (
                    f"The models differ in {name.replace('_', ' ')}: {want} in the reference, {got} in the target."
                )
                out.problems.append(Finding(None, "architecture", None, message))
                return False
        errors = layers.replay(session, tape, ours.outline.steps, False, self._progress("Target"))
        self._collect("target")
        noises = {}
        if doubtful := tolerance.above_floor(errors):
            rounding = theirs.precision if a.adapter else _rounding(ours.precision, theirs.precision)
            if self._folded:
                rounding = folding.rounding(rounding, theirs.precision if a.format in MEGATRON else ours.precision)
            session.open(a, run._replace(dtype=out.dtype, rounding=rounding))
            noises = layers.replay(session, tape, doubtful, True, self._progress("Noise"))
        out.measures = list(tolerance.measures(errors, noises))
        return True

    def compare_whole(self) -> None:
        out = self._out
        if self._shortfall:
            out.whole_skipped = self._shortfall
            out.unexercised.append("the frameworks' own loaders and the whole model, for lack of memory")
            return
        self._log("Running both models whole")
        want = self._run_whole("reference", {})
        if want is None:
            return
        # Noise tips near ties between experts, and the logits would then differ for no fault. Routers that have
        # passed their own check follow the reference on those tokens.
        sound = all(measure.ok for measure in out.measures)
        got = self._run_whole("target", want.routing if sound else {})
        if got is None:
            return
        errors = self._session.first("compare_logits", got.values, want.values, out.prompt, bool(out.outline.labels))
        out.whole = errors | {
            "tolerance": tolerance.whole_model(out.measures),
            "rerouted": sum(got.rerouted.values()),
        }

    def _open(self, role: str) -> bool:
        side, run = self._sides[role]
        problems = self._session.open(side, run)
        surveys = self._session.surveys.values()
        spec = max((survey.spec for survey in surveys), key=len) + ", with the adapter merged" * bool(side.adapter)
        self._out.ran[role] = ran = RunInfo(side.format, spec, run.layout, side.layout, run.ranks, run.teams)
        self._log(f"{role.capitalize()}: {ran}, on {self._session.device}")
        self._out.unexercised += [f"{note} ({role})" for survey in surveys for note in survey.unexercised]
        self._out.unexercised += unseen.in_side(side, self._session.surveys[0], len(self._out.prompt.ids))
        if side.format in MEGATRON and run.layout != side.layout:
            remedy = "; --device cpu may run it" * (self._session.device == "GPU")
            self._out.unexercised.append(f"the layout {side.layout} ({role}){remedy}")
        self._report(role, problems)
        self._plan_whole(role)
        return not problems

    def _plan_whole(self, role: str) -> None:
        """transformers runs a model on one rank: on its GPU if that has room, and else on its host."""
        side, run = self._sides[role]
        run = run._replace(ids_in_use=0, mtp_layers=0, teams=1)
        if side.format in MEGATRON:
            shortfall = self._session.shortfall(run.ranks)
        else:
            run = run._replace(ranks=1, on_host=bool(self._session.shortfall(ranks=1)))
            shortfall = self._session.shortfall(ranks=1, on_host=True)
        self._whole_runs[role], self._shortfall = run, self._shortfall or shortfall

    def _collect(self, role: str) -> None:
        for problems, flags, unexercised in self._session.call("remarks").values():
            self._out.unexercised += [f"{note} ({role})" for note in unexercised]
            self._report(role, problems)
            self._out.flags.update(dict.fromkeys((role, flag) for flag in flags))

    def _report(self, role: str, problems: list[Finding]) -> None:
        self._out.problems += [p._replace(message=f"The {role} does not load. {p.message}") for p in problems]

    def _run_whole(self, role: str, routing: dict[int, Values]) -> Logits | None:
        run = self._whole_runs[role]
        if run.on_host:
            self._log(f"The {role} is too large for a GPU, and runs whole on the host")
        self._session.open(self._sides[role][0], run)
        if problems := [problem for problem in self._session.call("load_whole").values() if problem]:
            self._report(role, problems[:1])
            self._out.whole_skipped = f"the {role} did not load"
            return None
        parts = self._session.call("logits", self._out.prompt.ids, routing).values()
        return Logits(
            next(part.values for part in parts if part.values is not None),
            {layer: weights for part in parts for layer, weights in part.routing.items()},
            {layer: count for part in parts for layer, count in part.rerouted.items()},
        )

    def _progress(self, label: str) -> Callable[[int, int], None]:
        last = time.monotonic()

        def report(done: int, total: int) -> None:
            nonlocal last
            if time.monotonic() - last > LOG_SECONDS:
                last = time.monotonic()
                self._log(f"{label}: {done} of {total} steps")

        return report


def _rounding(reference: Precision, target: Precision) -> Precision:
    """Two checkpoints that are quantised alike should hold the same values, so that buys no tolerance."""
    return Precision(target.plain) if target.form == reference.form else target
