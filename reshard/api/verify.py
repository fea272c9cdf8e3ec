"""reshard.verify"""

import dataclasses
import time
from typing import Unpack

from reshard.api.comparing import compare
from reshard.api.optimizer import settle_pair
from reshard.api.options import Location, StoreOptions, VerifyOptions, check, choice, layout_of
from reshard.api.reporting import Report
from reshard.api.results import Verification
from reshard.api.sides import forward_result, require_checkable, require_forward, running_layout
from reshard.api.sources import open_pair
from reshard.api.workers import budget_of, start_executor
from reshard.formats.megatron.parallel import checked_stages, rank_table
from reshard.progress import Progress
from reshard.run.digests import Digester
from reshard.run.mover.worker import Setup
from reshard.version import __version__


def verify(
    a: Location,
    b: Location,
    *,
    level: str = "bytes",
    verify_dtype: str = "fp32",
    prompt: str | None = None,
    report: Location | None = None,
    dst_options: StoreOptions = None,
    **options: Unpack[VerifyOptions],
) -> Verification:
    """Whether B holds A's weights ("bytes"), or computes what A computes ("forward"). Check `.ok`."""
    started = time.monotonic()
    check(options, VerifyOptions)
    page = Report.at(report, [(b, dst_options), (a, options.get("src_options"))])
    level, verify_dtype, budget = choice("level", level), choice("verify_dtype", verify_dtype), budget_of(options)
    if level == "forward":
        require_forward(options)
    first, second = open_pair(a, b, {**options, "dst_options": dst_options})
    first, second, warnings = settle_pair(first, second, options)
    ranks, layout = [], second.layout
    if second.format.startswith("megatron"):
        layout, arch = running_layout(second, layout_of(options)), second.model.arch
        ranks = rank_table(arch, layout, checked_stages(arch, layout), second.settings["padded_vocab_size"])
    with Progress(options.get("progress", False)) as progress:
        progress.record(f"reshard {__version__}: verify, level {level}")
        progress.record(f"A: {first.store.url} ({first.format})")
        progress.record(f"B: {second.store.url} ({second.format})")
        if level == "forward":
            require_checkable(
                first, second.format, prompt, layout=layout, options=options, dtype=verify_dtype, progress=progress
            )
        with start_executor(Setup((first.store, second.store), budget.memory), options, first.adapter) as executor:
            found = compare(first, second, Digester(executor, budget, progress))
        forward = None
        if level == "forward":
            forward = forward_result(first, second, layout_of(options), options, verify_dtype, prompt, progress)
    mismatch = found.mismatches[0] if found.mismatches else None
    result = Verification(
        ok=mismatch is None and (forward is None or forward["ok"]),
        level=level,
        source=first.store.url,
        target=second.store.url,
        format=second.format,
        family=second.model.family.model_type,
        layout=dataclasses.asdict(layout) if layout else None,
        first_mismatch=(forward and forward["first_mismatch"]) or mismatch,
        world_size=forward["world_size"] if forward else None,
        bytes={
            "ok": mismatch is None,
            "tensors": len(found.shapes),
            "converted": len(found.converted),
            "mismatches": len(found.mismatches),
            "first_mismatch": mismatch,
            "read_bytes": found.read_bytes,
        },
        forward=forward,
        seconds=round(time.monotonic() - started, 3),
        stages=progress.stages,
        ranks=ranks,
        warnings=warnings + found.warnings,
    )
    if page:
        page.write("verify", result)
    return result
