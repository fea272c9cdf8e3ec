"""reshard.diff"""

from typing import Unpack

from reshard.api.options import parse
from reshard.api.results import Difference
from reshard.edits.fold import for_comparing
from reshard.options.table import DiffKeywords
from reshard.progress import Progress
from reshard.run.checks.compare import compare, differences, summary
from reshard.sources.locations import Location
from reshard.sources.pair import open_pair


def diff(a: Location, b: Location, **options: Unpack[DiffKeywords]) -> Difference:
    """Which tensors of two checkpoints differ in value, and by how much."""
    asked = parse("diff", a, options)
    one, other = open_pair(asked.source, asked.source.other(b, asked.dst_options))
    asked.require_rope_order_applies(one.format, other.format)
    pair = for_comparing(one, other), other
    with Progress(asked.progress, asked.on_progress) as progress, asked.scanner(*pair, progress) as scanner:
        compared = compare(*pair, scanner)
        different = differences(*pair, compared, scanner)
    first = next(iter(compared.mismatches + different), None)
    only = compared.only_in_a, compared.only_in_b
    return Difference(
        first is None, len(compared.shapes), *only, different, first, compared.warnings, summary(compared, different)
    )
