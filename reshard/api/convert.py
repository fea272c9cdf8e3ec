"""reshard.convert"""

import dataclasses
import os
import time
from typing import Any, Unpack

from reshard.api import narration, planning, sizes
from reshard.api.options import ConvertOptions, Location, StoreOptions, check, choice
from reshard.api.reporting import Report
from reshard.api.results import Conversion
from reshard.api.sides import forward_result, require_checkable, require_forward
from reshard.api.sources import open_source, store_at
from reshard.api.workers import budget_of, executor_name, start_executor
from reshard.errors import InputError, MismatchError
from reshard.formats.checkpoint import ReadOptions
from reshard.formats.open import open_checkpoint
from reshard.gc import gc_paused
from reshard.planner.budget import LEAST_REMOTE
from reshard.progress import Progress
from reshard.run import manifest
from reshard.run.context import Context
from reshard.run.identity import identify
from reshard.run.job import run_job
from reshard.storage import Store


def convert(
    src: Location,
    dst: Location,
    to: str,
    *,
    verify: str = "bytes",
    verify_dtype: str = "fp32",
    prompt: str | None = None,
    overwrite: bool = False,
    report: Location | None = None,
    **options: Unpack[ConvertOptions],
) -> Conversion:
    """Write the checkpoint at `src` to `dst` in the format `to`. A failed check raises MismatchError."""
    started = time.monotonic()
    check(options, ConvertOptions)
    to, level = planning.target_format(to), choice("verify", verify)
    verify_dtype = choice("verify_dtype", verify_dtype)
    if level == "forward":
        require_forward(options)
    target = store_at(dst, options.get("dst_options"), "target")
    _check_apart(store_at(src, options.get("src_options"), "source"), target, options)
    budget = budget_of(options, target.equal_parts)
    if target.remote and budget.memory < LEAST_REMOTE:
        raise InputError("An object store's parts are 5 MiB or more. Give --memory-per-worker 128MiB or more.")
    page = Report.at(report, [(src, options.get("src_options"))], options.get("dst_options"), dst)
    writing = planning.writing_of(to, options, budget)
    source = open_source(src, options)
    plan = planning.plan_for(source, to, writing, options, budget)
    with Progress(options.get("progress", False)) as progress:
        for line in narration.opening(plan, target, writing.layout, options):
            progress.record(line)
        if level == "forward":
            require_checkable(
                source,
                to,
                prompt,
                layout=writing.layout,
                options=options,
                dtype=verify_dtype,
                progress=progress,
                converting=True,
            )

        def forward(store: Store) -> dict[str, Any]:
            progress.record("Forward check: starting")
            with gc_paused():
                written = open_checkpoint(store, ReadOptions())
            return forward_result(source, written, None, options, verify_dtype, prompt, progress)

        run = Context(
            plan,
            target,
            identify(plan, planning.deciding_options(to, writing, options, budget), planning.reading_options(options)),
            lambda setup: start_executor(setup, options, source.adapter),
            progress,
            verify=level != "none",
            forward=forward if level == "forward" else None,
        )
        outcome = run_job(run, overwrite)
    proof = manifest.proof(outcome.checks)
    result = Conversion(
        source=source.store.url,
        target=target.url,
        format=to,
        family=source.model.family.model_type,
        layout=dataclasses.asdict(writing.layout),
        read_bytes=outcome.read_bytes,
        write_bytes=outcome.write_bytes,
        resumed_bytes=outcome.resumed_bytes,
        files=len(plan.paths()) + 1,
        requests=outcome.requests,
        seconds=round(time.monotonic() - started, 3),
        executor=executor_name(options),
        workers=outcome.workers,
        verify=proof,
        world_size=proof.get("world_size"),
        stages=progress.stages,
        ranks=plan.target.ranks,
        dropped=sizes.dropped_counts(plan.source),
        warnings=plan.source.warnings + plan.target.warnings + outcome.warnings,
    )
    if page:
        page.write("convert", result)
    progress.record(narration.closing(result, outcome.published))
    if proof.get("ok") is False:
        fate = (
            "An earlier run published it, and it stays so."
            if outcome.published
            else "It is not published. Its data stays: the same command with --verify bytes publishes it all the same."
        )
        message = proof["first_mismatch"]["message"]
        raise MismatchError(f"The forward check of {target.url} failed: {message} {fate}", result)
    return result


def _check_apart(source: Store, target: Store, options: ConvertOptions) -> None:
    """The source is never written to."""
    if source.remote or target.remote:
        first, second = source.url, target.url
        if _endpoint(options.get("src_options")) != _endpoint(options.get("dst_options")):
            return
    else:
        first, second = os.path.realpath(source.url), os.path.realpath(target.url)
    if f"{second}/".startswith(f"{first.rstrip('/')}/") or f"{first}/".startswith(f"{second.rstrip('/')}/"):
        raise InputError(
            f"The target {target.url} is the source {source.url}, or one is inside the other. "
            "Choose a target beside the source."
        )


def _endpoint(options: StoreOptions) -> str:
    given = [str(value) for key, value in (options or {}).items() if "endpoint" in key or "account" in key]
    return (given or [os.environ.get("AWS_ENDPOINT_URL", "")])[0].rstrip("/")
