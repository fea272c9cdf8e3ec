"""reshard.diff"""

from typing import Unpack

from reshard.api.options import DiffOptions, parse
from reshard.api.results import Difference
from reshard.edits.fold import for_comparing
from reshard.progress import Progress
from reshard.run.checks.compare import compare, differences, summary
from reshard.sources.open import Location, StoreOptions, open_pair


def diff(a: Location, b: Location, *, dst_options: StoreOptions = None, **options: Unpack[DiffOptions]) -> Difference:
    """Which tensors of two checkpoints differ in value, and by how much."""
    asked = parse(a, options, DiffOptions)
    one, other = open_pair(asked.source, asked.source.other(b, dst_options))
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
