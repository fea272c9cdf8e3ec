"""The forward check: open both sides, walk through them, and give the verdict."""

import dataclasses
import time
from typing import Any

from reshard.forward.driver import accepted, folding, long_context, preflight, sizing, tolerance, unseen, vocabulary
from reshard.forward.driver.pacing import Log, seldom
from reshard.forward.driver.result import CheckResult, RunInfo
from reshard.forward.driver.saved import as_saved
from reshard.forward.driver.session import Assignment, OpenSide, Session
from reshard.forward.driver.walk import Noise, Walk
from reshard.forward.group import Group
from reshard.forward.records import LongContext, Mismatch, ModelShape, Precision, Prompt, RankSurvey
from reshard.forward.request import Side


def check(group: Group, a: Side, b: Side, dtype: str, prompt: str | None, log: Log) -> dict[str, Any]:
    """Compare b, run in `dtype`, with a, run in fp32."""
    preflight.require_checkable(a, b.format, prompt)
    preflight.require_checkable(b, a.format, prompt)
    a, b, notes = _as_run(a, b)
    started = time.monotonic()
    capacity = group.capacity()
    runs = sizing.plan_pair(a, b, dtype, capacity)
    session = Session(group, runs.ranks, runs.gpus(capacity))

    result = CheckResult(session.device, session.backend, dtype, session.first("prompt", (a, b), prompt))
    result.versions = session.first("versions")
    result.left_out = list(b.accepted)
    result.warnings = session.warnings
    if session.warnings:
        result.unexercised.append("the Transformer Engine spec, since its import fails")
    result.unexercised += notes

    reference, target = _open(session, a, b, runs)
    sides = {"reference": reference, "target": target}
    result.prompt = _with_room_for_the_image(result.prompt, reference.survey, target.survey)
    probes = long_context.plan(*(long_context.Built(opened.side, opened.survey.settings) for opened in sides.values()))
    for role, opened in sides.items():
        opened.call("set_probes", probes)
        _describe(result, role, opened, probes)
        log(f"{role.capitalize()}: {result.ran[role]}, on {session.device}")
    result.shape = reference.survey.shape
    result.unexercised += unseen.between(reference.survey, target.survey)
    if not result.problems:
        result.problems += _shape_mismatches(result.shape, target.survey.shape)
    if not result.problems:
        walk = Walk(group, reference, target, result.prompt.ids, _noise(reference, target))
        paced = seldom(log)
        walk.run(lambda done, total: paced(f"Forward check: {done} of {total} steps"))
        result.measures = walk.measures
        result.unexercised += tolerance.too_noisy(walk.measures)
        for role, opened in sides.items():
            _collect_remarks(result, role, opened)
        if not result.problems:
            result.whole = _whole_model(walk, result)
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


def _open(session: Session, a: Side, b: Side, runs: sizing.RunPair) -> list[OpenSide]:
    """Have the first ranks build the reference, and the rest the target."""
    ids_in_use = vocabulary.ids_in_use(a, b)
    reference_run = runs.reference._replace(ids_in_use=ids_in_use)
    target_run = runs.target._replace(ids_in_use=ids_in_use)
    if folding.folded_export(a, b):
        reference_run = folding.watched(reference_run, a)
        target_run = folding.watched(target_run, a)
    target = Assignment(b, target_run, first=reference_run.all_ranks)
    if a.adapter or a.edits.resized:
        # The reference stores what it merges or adds as the target does, so that no small change is hidden.
        (opened,) = session.open(target)
        reference_run = reference_run._replace(merged=opened.survey.precision.plain)
    return session.open(Assignment(a, reference_run), target)


def _with_room_for_the_image(prompt: Prompt, *surveys: RankSurvey) -> Prompt:
    """The prompt, cut where an image's tokens would take it beyond a side's context."""
    for survey in surveys:
        room = (survey.settings.get("max_position_embeddings") or 0) - survey.shape.image_tokens
        if survey.shape.image_tokens and 0 < room < len(prompt.ids):
            answer = prompt.answer if prompt.answer and prompt.answer < room else None
            prompt = prompt._replace(ids=prompt.ids[:room], answer=answer)
    return prompt


def _describe(result: CheckResult, role: str, opened: OpenSide, probes: LongContext) -> None:
    """Note how a side runs, what it leaves idle, and how its checkpoint does not fit."""
    side = opened.side
    run = opened.run
    spec = max((survey.spec for survey in opened.surveys.values()), key=len)
    if side.adapter:
        spec += ", with the adapter merged"
    result.ran[role] = RunInfo(side.format, spec, run.layout, side.layout, run.ranks, run.teams)
    for survey in opened.surveys.values():
        result.unexercised += [f"{note} ({role})" for note in survey.unexercised]
    result.unexercised += unseen.in_side(side, opened.survey, len(result.prompt.ids), probes)
    if side.is_megatron and run.layout != side.layout:
        remedy = "; --device cpu may run it" if result.device == "GPU" else ""
        result.unexercised.append(f"the layout {side.layout} ({role}){remedy}")
    _report(result, role, opened.problems, side)


def _collect_remarks(result: CheckResult, role: str, opened: OpenSide) -> None:
    for remarks in opened.call("remarks").values():
        result.unexercised += [f"{note} ({role})" for note in remarks.unexercised]
        _report(result, role, remarks.problems, opened.side)
        for flag in remarks.flags:
            result.flags[role, flag] = None


def _report(result: CheckResult, role: str, problems: list[Mismatch], side: Side) -> None:
    for problem in problems:
        if side.is_guessed and problem.module != "load":  # it loads, and its class does what no family does
            result.problems.append(problem)
        else:
            result.problems.append(problem._replace(message=f"The {role} does not load. {problem.message}"))


def _noise(reference: OpenSide, target: OpenSide) -> Noise:
    """How the reference's weights are rounded while its noise is measured, and whether that is likely to be needed."""
    stored = target.survey.precision
    rounding = stored
    if not reference.side.adapter and stored.form == reference.survey.precision.form:
        # Two checkpoints that are quantised alike should hold the same values, so that buys no tolerance.
        rounding = Precision(stored.plain)
    folded_export = folding.folded_export(reference.side, target.side)
    if folded_export:  # a product is rounded anew, even where both sides are stored alike
        export = target if folded_export is target.side else reference
        rounding = rounding._replace(products=export.survey.precision.plain)
    holds_the_same_values = stored in (reference.survey.precision, Precision("fp32")) and not folded_export
    is_exact = holds_the_same_values and target.run.dtype == "fp32"
    return Noise(target.run.dtype, rounding, is_expected=not is_exact)


def _whole_model(walk: Walk, result: CheckResult) -> dict[str, Any]:
    """The figures for the model's output: over all tokens, and over the answer or at the last token."""
    assert walk.sums is not None
    prompt = result.prompt
    answer = None
    if prompt.answer and not result.shape.labels:
        image_tokens = walk.sums.tokens - len(prompt.ids)  # they come before the answer
        answer = walk.sums.figures(slice(image_tokens + prompt.answer - 1, -1))  # the rows that predict its tokens
    return {
        "all": walk.sums.figures(),
        "answer": answer,
        "last_token": walk.last_token,
        "tolerance": tolerance.whole_model(walk.measures),
        "rerouted": walk.rerouted,
    }


def _shape_mismatches(reference: ModelShape, target: ModelShape) -> list[Mismatch]:
    """The first way in which the models differ, if there is one."""
    for name, want, got in zip(ModelShape._fields, reference, target, strict=True):
        if want != got:
            message = f"The models differ in {name.replace('_', ' ')}: {want} in the reference, {got} in the target."
            return [Mismatch(None, "architecture", None, message)]
    return []
