"""S3's limits hold by plan, from a few megabytes to a single file of 200 GB. The sources are sparse."""

from collections import defaultdict

import pytest

from reshard.api.options import parse
from reshard.planner.budget import Budget
from reshard.planner.plan import make_plan
from tests.support import plain_model

MIB = 1 << 20
TARGETS = [("hf", {"max_shard_size": "1TB"}), ("megatron-legacy", {"tp": 4}), ("megatron", {"max_shard_size": "1TB"})]


@pytest.mark.parametrize("equal_parts", [False, True])
@pytest.mark.parametrize(("to", "options"), TARGETS)
@pytest.mark.parametrize(
    ("hidden", "ffn", "layers", "memory"), [(256, 4100, 5, 128), (1024, 8192, 9, 128), (8192, 131072, 30, 1024)]
)
def test_parts_are_within_the_limits(hidden, ffn, layers, memory, to, options, equal_parts, tmp_path):
    asked = parse("convert", plain_model.save(tmp_path, hidden, ffn, layers, filled=1), options | {"to": to})
    plan = make_plan(asked.source.open(), asked.target_format(), asked.request, Budget(memory * MIB, equal_parts))
    files = defaultdict(dict)
    for output in (output for unit in plan.units for output in unit.outputs):
        for place in output.places:
            files[place.path][place.part] = output.size
    for parts in files.values():
        *most, last = (size for _, size in sorted(parts.items()))
        assert list(parts) == [0] or sorted(parts) == list(range(1, len(parts) + 1))
        assert len(parts) <= 10_000
        assert all(5 * MIB <= size <= 5 << 30 for size in most)
        assert last <= 5 << 30
        assert not (equal_parts and most) or (len(set(most)) == 1 and last <= most[0])
