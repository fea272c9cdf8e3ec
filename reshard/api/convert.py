"""reshard.convert"""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Unpack, overload

from reshard import gaps, kernels
from reshard.api._forward import ForwardCheck, require_forward
from reshard.api.iterations import each_iteration, numbered
from reshard.api.options import Options, parse
from reshard.api.planning import planned, require_applicable
from reshard.api.results import Conversion, Iterations
from reshard.errors import InputError, MismatchError
from reshard.options.row import Need
from reshard.options.table import ConvertKeywords
from reshard.planner.budget import LEAST_REMOTE
from reshard.planner.plan import Plan
from reshard.progress import Progress
from reshard.report.destination import Report
from reshard.run import manifest
from reshard.run.commit.overlap import refuse_overlap
from reshard.run.executor import Executor, Pool, default_workers
from reshard.run.identity import identify
from reshard.run.job.context import Context
from reshard.run.job.start import run_job
from reshard.run.mover.worker import Setup
from reshard.sources.locations import Location, target_at
from reshard.storage import Reader
from reshard.text import NAMELESS, duration_text, size_text
from reshard.version import __version__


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


def run(asked: Options, dst: Location, start: Callable[[Setup], Executor] | None = None) -> Conversion:
    """Convert one checkpoint. `start` gives the workers, where several jobs share them."""
    started = time.monotonic()
    dst = numbered(dst, asked.source.reading.iteration)
    report = asked.report and numbered(asked.report, asked.source.reading.iteration)
    format = asked.target_format()
    level = asked.verify
    if level == "forward":
        require_forward(asked)
    else:
        asked.refuse_those_that_need(Need.FORWARD, level_flag="--verify")
    target = target_at(dst, asked.dst_options)
    for spec in (
        asked.source,
        *(asked.source.other(one, asked.source.options_for(one)) for one in asked.source.others),
    ):
        refuse_overlap(spec.store, target, spec.store_options, asked.dst_options)
    if target.remote and asked.budget.memory < LEAST_REMOTE:
        raise InputError("An object store's parts are 5 MiB or more. Give --memory-per-worker 128MiB or more.")
    page = Report.at(report, asked.source, target=(dst, asked.dst_options))
    source = asked.source.open()
    layout = asked.request.writing.layout
    plan = planned(source, format, asked, dataclasses.replace(asked.budget, equal_parts=target.equal_parts))
    if plan.target.undecided:
        raise InputError(plan.target.undecided)
    gaps.require_accepted(plan.gaps, plan.request.accept)
    require_applicable(asked, plan)
    asked = dataclasses.replace(asked, request=plan.request)  # the forward check leaves out what is accepted
    with (
        Progress(asked.progress, asked.on_progress) as progress,
        ForwardCheck(asked, asked.verify_dtype, asked.prompt, progress.note) as check,
    ):
        for line in _opening(plan, target, asked):
            progress.record(line)
        for warning in plan.warnings:
            progress.note(f"warning: {warning}")
        forward = None
        if level == "forward":
            check.require_checkable(plan.opened, format.name, layout, converting=True)
            forward = functools.partial(check.run, source)
        start = start or asked.start
        checked = level != "none"
        outcome = run_job(
            Context(plan, target, identify(plan), start, progress, checked, forward, not asked.one_of_several),
            asked.overwrite,
        )
    proof = manifest.proof(outcome.checks)
    used = outcome.kernels or {kernels.NAME}
    if kernels.NUMPY in used:
        logging.getLogger("reshard").warning(
            "The kernels ran in numpy, which gives the same bytes at a fraction of the speed. For the C kernels, "
            "install reshard with pip on every node, where there is a C compiler."
        )
    result = Conversion(
        source=source.store.url,
        target=target.url,
        format=format.name,
        family=source.model.family_name,
        layout=dataclasses.asdict(layout),
        read_bytes=outcome.read_bytes,
        write_bytes=outcome.write_bytes,
        resumed_bytes=outcome.resumed_bytes,
        files=len(plan.paths()) + 1,
        requests=outcome.requests,
        seconds=round(time.monotonic() - started, 3),
        executor=asked.executor,
        workers=outcome.workers,
        verify=proof,
        world_size=proof.get("world_size"),
        stages=progress.stages,
        quantisation=outcome.quantisation,
        kernels=kernels.NUMPY if kernels.NUMPY in used else "native",
        filled=source.filled,
        folded=plan.source.folded,
        ranks=plan.target.ranks,
        dropped=plan.source.dropped_counts,
        warnings=plan.warnings + outcome.warnings,
        differences=gaps.rows(plan.gaps + outcome.gaps, asked.request.accept),
        accepted=gaps.names(plan.gaps + outcome.gaps),
        **plan.target.choices,
    )
    if page:
        page.write("convert", result.to_dict())
    progress.record(_closing(result, outcome.published))
    if proof.get("ok") is False:
        fate = (
            "An earlier run published it, and it stays so."
            if outcome.published
            else "It is not published, and its data stays. To publish it all the same, run the same command with "
            f"--verify bytes and {gaps.accept_flags([gaps.FAILED_FORWARD_CHECK])}."
        )
        message = proof["first_mismatch"]["message"]
        raise MismatchError(f"The forward check of {target.url} failed: {message} {fate}", result)
    return result


def _opening(plan: Plan, target: Reader, asked: Options) -> Iterator[str]:
    on_ray = f"up to {asked.workers}" if asked.workers else "one for each free CPU"  # the cluster has its say later
    workers = (asked.workers or default_workers()) if asked.executor == "local" else on_ray
    what = "an adapter" if plan.format.holds_adapter else plan.model.family_name or NAMELESS
    yield f"reshard {__version__}: convert {what}"
    yield f"Source: {plan.source.store.url} ({plan.source.format})"
    yield f"Target: {target.url} ({plan.format.name})"
    yield f"Layout: {plan.request.writing.layout}"
    yield f"Bytes: {size_text(plan.source.nbytes)} of weights, {size_text(plan.write_bytes)} to write"
    yield f"Workers: {workers}, of {plan.budget.memory >> 20} MiB, on the {asked.executor} executor"
    yield f"Kernels: {kernels.NAME}"


def _closing(result: Conversion, published: bool) -> str:
    verdicts = {True: "passed", False: "FAILED", None: "not run"}
    checks = [f"{level} check {verdicts[result.verify.get(level, {}).get('ok')]}" for level in ("bytes", "forward")]
    amounts = {"read": result.read_bytes, "written": result.write_bytes, "kept": result.resumed_bytes}
    return (
        f"{'Failed' if result.verify.get('ok') is False else 'Done'} in {duration_text(result.seconds)} with "
        f"{result.workers} workers: {', '.join(f'{size_text(size)} {what}' for what, size in amounts.items())}; "
        f"{', '.join(checks)}; {result.target} is {'published' if published else 'not published'}"
    )
