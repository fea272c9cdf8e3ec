"""reshard.convert"""

import dataclasses
import os
import time
from typing import Any, Unpack

from reshard.api import planning, sizes
from reshard.api.options import ConvertOptions, Location, StoreOptions, check, choice
from reshard.api.reporting import check_report, write_report
from reshard.api.results import Conversion
from reshard.api.sides import forward_result, require_checkable, require_forward
from reshard.api.sources import open_source, store_at
from reshard.api.workers import budget_of, executor_name, start_executor
from reshard.errors import InputError, MismatchError
from reshard.planner.budget import LEAST_REMOTE
from reshard.progress import Progress
from reshard.run import manifest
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
    check_report(report, src)
    to, level = planning.target_format(to), choice("verify", verify)
    verify_dtype = choice("verify_dtype", verify_dtype)
    if level == "forward":
        require_forward(options)
    target = store_at(dst, options.get("dst_options"), "target")
    _check_apart(store_at(src, options.get("src_options"), "source"), target, options)
    budget = budget_of(options, target.equal_parts)
    if target.remote and budget.memory < LEAST_REMOTE:
        raise InputError("An object store's parts are 5 MiB or more. Give --memory-per-worker 128MiB or more.")
    writing = planning.writing_of(to, options, budget)
    source = open_source(src, options)
    plan = planning.plan_for(source, to, writing, options, budget)
    with Progress(options.get("progress", False)) as progress:
        if level == "forward":
            require_checkable(
                source, to, prompt, layout=writing.layout, options=options, dtype=verify_dtype, progress=progress
            )
        outcome = run_job(
            plan,
            target,
            planning.deciding_options(to, writing, options, budget),
            lambda setup: start_executor(setup, options, source.adapter),
            progress,
            verify=level != "none",
            overwrite=overwrite,
        )
        proof: dict[str, Any] = outcome.manifest["verify"]
        if level == "forward":
            written = open_source(dst, {"src_options": options.get("dst_options")})
            forward = forward_result(source, written, None, options, verify_dtype, prompt, progress)
            proof = proof | {key: forward[key] for key in ("ok", "first_mismatch", "world_size")}
            proof |= {"level": "forward", "forward": forward}
            manifest.write(target, outcome.manifest | {"verify": proof})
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
        warnings=plan.source.warnings + plan.target.warnings,
    )
    write_report(report, "convert", result)
    if proof.get("ok") is False:
        raise MismatchError(f"The forward check of {target.url} failed: {proof['first_mismatch']['message']}", result)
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
