"""reshard.verify"""

import dataclasses
import time
from typing import Unpack

from reshard.api._audit import audit
from reshard.api._forward import ForwardCheck, require_forward
from reshard.api.args import flags_for_report
from reshard.api.options import Options, parse
from reshard.api.results import Verification
from reshard.edits.fold import for_comparing
from reshard.errors import InputError
from reshard.formats.registry import FORMATS, running_layout
from reshard.options.keywords import VerifyKeywords
from reshard.options.row import Need
from reshard.planner.request import both_with_optimizer
from reshard.progress import Progress
from reshard.report.destination import Report
from reshard.report.job import Job
from reshard.run.checks.compare import compare
from reshard.sources.locations import Location
from reshard.sources.open import SourceSpec
from reshard.sources.pair import open_pair
from reshard.version import __version__


def verify(a: Location, b: Location | None = None, **options: Unpack[VerifyKeywords]) -> Verification:
    """Whether B holds A's weights ("bytes"), or computes what A computes ("forward"). Check `.ok`.

    With no B: whether A is free of damage, and is what its own reshard.json records.
    """
    asked = parse("verify", a, options)
    if b is None:
        asked.refuse_those_that_need(Need.B)
        page = Report.at(asked.report, asked.source)
        result = audit(asked)
        checked = asked.source
        words = asked.invocation.words()
    else:
        checked = asked.source.other(b, asked.dst_options)
        page = Report.at(asked.report, checked, asked.source)
        result = _compare(asked, checked)
        words = asked.invocation.words(b)
    if page:
        flags = flags_for_report(asked, checked, result.format, asked.layout)
        page.write("verify", result.to_dict(), Job(words, flags))
    return result


def _compare(asked: Options, other: SourceSpec) -> Verification:
    started = time.monotonic()
    level = asked.level
    if level == "forward":
        require_forward(asked)
    else:
        asked.refuse_those_that_need(Need.FORWARD, level_flag="--level")
        if asked.request.accept:
            raise InputError("Equal bytes need no --accept. Add --level forward, or leave it out.")
    first, second = open_pair(asked.source, other)
    first, second, warnings = both_with_optimizer(first, second, asked.request)
    asked.require_rope_order_applies(first.format, second.format)
    ranks = []
    layout = second.layout
    if loading := FORMATS[second.format].ranks:
        layout = running_layout(second, asked.layout)
        ranks = loading.table(second, layout)
    with (
        Progress(asked.progress, asked.on_progress) as progress,
        ForwardCheck(asked, asked.verify_dtype, asked.prompt, progress.note) as check,
    ):
        progress.record(f"reshard {__version__}: verify, level {level}")
        progress.record(f"A: {first.store.url} ({first.format})")
        progress.record(f"B: {second.store.url} ({second.format})")
        if level == "forward":
            check.require_checkable(first, second.format, layout, target=second)
        with asked.scanner(first, second, progress) as scanner:
            compared = compare(for_comparing(first, second), second, scanner)
        forward = check.run(first, second, asked.layout) if level == "forward" else None
    mismatch = compared.mismatches[0] if compared.mismatches else None
    forward_mismatch = forward["first_mismatch"] if forward else None
    return Verification(
        ok=mismatch is None and (forward is None or forward["ok"]),
        level=level,
        source=first.store.url,
        target=second.store.url,
        format=second.format,
        family=second.model.family_name,
        layout=dataclasses.asdict(layout) if layout else None,
        first_mismatch=forward_mismatch or mismatch,
        world_size=forward["world_size"] if forward else None,
        bytes={
            "ok": mismatch is None,
            "tensors": len(compared.shapes),
            "converted": len(compared.converted),
            "mismatches": len(compared.mismatches),
            "first_mismatch": mismatch,
            "read_bytes": scanner.traffic.bytes,
        },
        forward=forward,
        seconds=round(time.monotonic() - started, 3),
        stages=progress.stages,
        ranks=ranks,
        warnings=warnings + compared.warnings,
    )
