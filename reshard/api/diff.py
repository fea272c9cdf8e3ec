"""reshard.diff"""

from typing import Unpack

from reshard.api.options import parse
from reshard.api.results import Difference
from reshard.edits.fold import for_comparing
from reshard.options.keywords import DiffKeywords
from reshard.progress import Progress
from reshard.run.checks.compare import compare, differences, summary
from reshard.sources.locations import Location
from reshard.sources.pair import open_pair


def diff(a: Location, b: Location, **options: Unpack[DiffKeywords]) -> Difference:
    """Which tensors of two checkpoints differ in value, and by how much."""
    asked = parse("diff", a, options)
    first, second = open_pair(asked.source, asked.source.other(b, asked.dst_options))
    asked.require_rope_order_applies(first.format, second.format)
    first = for_comparing(first, second)
    with Progress(asked.progress, asked.on_progress) as progress, asked.scanner(first, second, progress) as scanner:
        compared = compare(first, second, scanner, with_distances=True)
        different = differences(first, second, compared, scanner)
    mismatches = compared.mismatches + different
    return Difference(
        ok=not mismatches,
        tensors=len(compared.shapes),
        only_in_a=compared.only_in_a,
        only_in_b=compared.only_in_b,
        different=different,
        first_mismatch=mismatches[0] if mismatches else None,
        warnings=compared.warnings,
        summary=summary(compared, different),
    )
