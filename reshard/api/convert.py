"""reshard.convert"""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Unpack, overload

from reshard import gap_names, gaps, kernels
from reshard.api.args import flags_for_report
from reshard.api.iterations import each_iteration, numbered
from reshard.api.options import Options, parse
from reshard.api.planning import accepted_plan
from reshard.api.results import Conversion, Iterations
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import InputError, MismatchError
from reshard.formats.format import Format
from reshard.options.keywords import ConvertKeywords
from reshard.options.row import Need
from reshard.planner.budget import LEAST_REMOTE
from reshard.planner.plan import Plan
from reshard.progress import Progress
from reshard.report.destination import Report
from reshard.report.job import Job
from reshard.run import manifest
from reshard.run.commit.overlap import refuse_overlap
from reshard.run.executor import Executor, Pool, default_workers
from reshard.run.identity import identify
from reshard.run.job.context import Context, Outcome
from reshard.run.job.start import look_at, run_job
from reshard.run.mover.worker import Setup
from reshard.sources.locations import Location, target_at
from reshard.sources.open import SourceSpec
from reshard.storage import Reader, Writer
from reshard.text import NAMELESS, duration_text, size_text
from reshard.version import __version__

if TYPE_CHECKING:
    from reshard.api._forward import ForwardCheck


@overload
def convert(
    src: Location, dst: Location, to: str, *, iteration: int | None = None, **options: Unpack[ConvertKeywords]
) -> Conversion: ...
@overload
def convert(
    src: Location,
    dst: Location,
    to: str,
    *,
    iteration: Literal["all"] | Sequence[int],
    **options: Unpack[ConvertKeywords],
) -> Iterations: ...
@overload
def convert(
    src: Location, dst: Location, to: str, *, iteration: str, **options: Unpack[ConvertKeywords]
) -> Conversion | Iterations: ...
def convert(
    src: Location,
    dst: Location,
    to: str,
    *,
    iteration: int | str | Sequence[int] | None = None,
    **options: Unpack[ConvertKeywords],
) -> Conversion | Iterations:
    """Write the checkpoint at `src` to `dst` in the format `to`. A failed check raises MismatchError."""
    asked = parse("convert", src, {"to": to, "iteration": iteration, **options})
    if not asked.has_several_iterations:
        return run(asked, dst)
    with contextlib.closing(Pool(asked.start)) as pool:
        # The forward check needs the room that the movers hold, so they are not kept between its jobs.
        start = asked.start if asked.verify == "forward" else pool.start
        return each_iteration(asked, lambda step: run(step, dst, start), dst, asked.report)


def run(
    asked: Options, dst: Location, start: Callable[[Setup], Executor] | None = None, check: "ForwardCheck | None" = None
) -> Conversion:
    """Convert one checkpoint. `start` gives the workers, and `check` the ranks, where several jobs share them."""
    started = time.monotonic()
    iteration = asked.source.reading.iteration
    words = asked.invocation.words(dst)
    dst = numbered(dst, iteration)
    report = asked.report and numbered(asked.report, iteration)
    format = asked.target_format()
    if asked.verify == "forward":
        from reshard.api import _forward  # slow to import, for a job that does not run it

        _forward.require_forward(asked)
    else:
        asked.refuse_those_that_need(Need.FORWARD, level_flag="--verify")
    target = _open_target(asked, dst)
    page = Report.at(report, asked.source, target=(dst, asked.dst_options))
    with look_at(target) as look, contextlib.ExitStack() as opened:
        if asked.family:
            check = opened.enter_context(_forward_check(asked))
            asked = _with_family(asked, check)
        source = asked.source.open()
        if source.model.family.guess:
            from reshard.api import _guess

            check = check or opened.enter_context(_forward_check(asked))
            asked = _guess.settled(asked, source, format, check)
        plan = _plan_for_target(asked, source, format, target)
        asked = dataclasses.replace(asked, request=plan.request)  # the forward check leaves out what is accepted
        progress = opened.enter_context(Progress(asked.progress, asked.on_progress))
        for line in _opening(plan, target, asked):
            progress.record(line)
        for warning in plan.warnings:
            progress.note(f"warning: {warning}")
        forward = None
        if asked.verify == "forward":
            check = check or opened.enter_context(_forward_check(asked))
            check.options = asked
            check.log = progress.note
            start = None  # a guess may have brought in the check, which needs the room that kept movers would hold
            check.require_checkable(plan.opened, format.name, plan.request.writing.layout, converting=True)
            forward = functools.partial(check.run, source)
        job = Context(
            plan=plan,
            target=target,
            identity=identify(plan),
            start=start or asked.start,
            progress=progress,
            verify=asked.verify != "none",
            forward=forward,
            again=not asked.one_of_several,
        )
        outcome = run_job(job, look, asked.overwrite)
    result = _result(asked, source, job, time.monotonic() - started)
    if result.kernels == kernels.NUMPY:
        logging.getLogger("reshard").warning(
            "The kernels ran in numpy, which gives the same bytes at a fraction of the speed. For the C kernels, "
            "install reshard with pip on every node, where there is a C compiler."
        )
    if page:
        flags = flags_for_report(asked, SourceSpec(dst, asked.dst_options), format.name) if outcome.published else ""
        page.write("convert", result.to_dict(), Job(words, flags))
    progress.record(_closing(result, outcome.published))
    if _has_failed(result):
        raise _forward_failure(result, outcome.published, is_guessed=source.model.family.guess is not None)
    return result


def _forward_check(asked: Options) -> "ForwardCheck":
    from reshard.api._forward import ForwardCheck

    return ForwardCheck(asked, asked.verify_dtype, asked.prompt, Progress(asked.progress).note)


def _with_family(asked: Options, check: "ForwardCheck") -> Options:
    """The options, once --family has become the source's guess."""
    from reshard.api import _guess, _trial

    candidates = _guess.candidates(asked, check)
    asked = dataclasses.replace(asked, family=None)
    shared = check if asked.executor == "local" else None  # a trial runs on this machine
    source = _trial.chosen(asked, candidates, functools.partial(run, check=shared), check.log)
    return dataclasses.replace(asked, source=source)


def _open_target(asked: Options, dst: Location) -> Writer:
    target = target_at(dst, asked.dst_options)
    first = asked.source
    others = [first.other(location, first.options_for(location)) for location in first.others]
    for source in (first, *others):
        refuse_overlap(source.store, target, source.store_options, asked.dst_options)
    if target.remote and asked.budget.memory < LEAST_REMOTE:
        raise InputError("An object store's parts are 5 MiB or more. Give --memory-per-worker 128MiB or more.")
    return target


def _plan_for_target(asked: Options, source: Checkpoint, format: Format, target: Writer) -> Plan:
    budget = dataclasses.replace(asked.budget, equal_parts=target.equal_parts, copies_parts=target.copies_parts)
    return accepted_plan(asked, source, format, budget)


def _result(asked: Options, source: Checkpoint, job: Context, seconds: float) -> Conversion:
    plan = job.plan
    outcome = job.outcome
    proof = manifest.proof(outcome.checks)
    return Conversion(
        source=source.store.url,
        target=job.target.url,
        format=plan.format.name,
        family=source.model.family_name,
        layout=dataclasses.asdict(plan.request.writing.layout),
        read_bytes=outcome.read_bytes,
        write_bytes=outcome.write_bytes,
        resumed_bytes=outcome.resumed_bytes,
        files=len(plan.paths()) + 1,
        requests=outcome.requests,
        seconds=round(seconds, 3),
        executor=asked.executor,
        workers=outcome.workers,
        verify=proof,
        world_size=proof.get("world_size"),
        stages=job.progress.stages,
        quantisation=outcome.quantisation,
        kernels=_kernels(outcome),
        filled=source.filled,
        folded=plan.source.folded,
        not_crossed=plan.source.not_crossed,
        ranks=plan.target.ranks,
        dropped=plan.source.dropped_counts,
        warnings=plan.warnings + outcome.warnings,
        differences=gaps.rows(plan.gaps + outcome.gaps, asked.request.accept),
        accepted=gaps.names(plan.gaps + outcome.gaps),
        **plan.target.choices,
    )


def _kernels(outcome: Outcome) -> str:
    """The slowest kind that a mover ran, or this process's if nothing was moved."""
    used = outcome.kernels or {kernels.NAME}
    return kernels.NUMPY if kernels.NUMPY in used else "native"


def _has_failed(result: Conversion) -> bool:
    return result.verify.get("ok") is False


def _forward_failure(result: Conversion, published: bool, is_guessed: bool) -> MismatchError:
    if published:
        fate = "An earlier run published it, and it stays so."
    elif is_guessed:
        fate = f"It is not published, and cannot be: the family {result.family} does not compute this model."
    else:
        fate = (
            "It is not published, and its data stays. To publish it all the same, run the same command with "
            f"--verify bytes and {gaps.accept_flags([gap_names.FAILED_FORWARD_CHECK])}."
        )
    message = result.verify["first_mismatch"]["message"]
    return MismatchError(f"The forward check of {result.target} failed: {message} {fate}", result)


def _opening(plan: Plan, target: Reader, asked: Options) -> Iterator[str]:
    """The lines that a log opens with."""
    what = "an adapter" if plan.format.holds_adapter else plan.model.family_name or NAMELESS
    yield f"reshard {__version__}: convert {what}"
    yield f"Source: {plan.source.store.url} ({plan.source.format})"
    yield f"Target: {target.url} ({plan.format.name})"
    yield f"Layout: {plan.request.writing.layout}"
    yield f"Bytes: {size_text(plan.source.nbytes)} of weights, {size_text(plan.write_bytes)} to write"
    yield f"Workers: {_workers_text(asked)}, of {plan.budget.memory >> 20} MiB, on the {asked.executor} executor"
    yield f"Kernels: {kernels.NAME}"


def _workers_text(asked: Options) -> str:
    if asked.executor == "local":
        return str(asked.workers or default_workers())
    if asked.workers:
        return f"up to {asked.workers}"  # the cluster has its say later
    return "one for each free CPU"


def _closing(result: Conversion, published: bool) -> str:
    """The line that a log ends with."""
    verdicts = {True: "passed", False: "FAILED", None: "not run"}
    checks = []
    for level in manifest.LEVELS:
        ok = result.verify.get(level, {}).get("ok")
        checks.append(f"{level} check {verdicts[ok]}")
    ending = "Failed" if _has_failed(result) else "Done"
    state = "published" if published else "not published"
    return (
        f"{ending} in {duration_text(result.seconds)} with {result.workers} workers: "
        f"{size_text(result.read_bytes)} read, {size_text(result.write_bytes)} written, "
        f"{size_text(result.resumed_bytes)} kept; {', '.join(checks)}; {result.target} is {state}"
    )
