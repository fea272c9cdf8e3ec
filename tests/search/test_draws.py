"""A few draws on each release. `python -m tests.search` runs hundreds."""

import pytest

from reshard.blocks.gqa import megatron as gqa
from reshard.forward.driver.local import LocalGroup
from reshard.sharding import joined
from tests.search.draws import draw
from tests.search.judge import assert_forward_check_passes, judge
from tests.search.megatrons import Newest, Oldest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    with Newest(tmp_path_factory.mktemp("newest")) as megatron:
        yield megatron


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    with Oldest(tmp_path_factory.mktemp("oldest")) as megatron:
        yield megatron


@pytest.mark.parametrize("seed", [2, 5, 48, 144, 156])
@pytest.mark.sample("144", "156")
def test_megatron_lm_loads_what_it_saved_at_another_layout(seed, newest, tmp_path):
    assert judge(draw(seed, True), newest, tmp_path) is None


@pytest.mark.parametrize("seed", [0, 2, 5, 6])
@pytest.mark.sample("6")
def test_the_oldest_megatron_core_does_and_the_forward_check_agrees(seed, oldest, group, tmp_path):
    assert judge(draw(seed, False), oldest, tmp_path) is None
    assert_forward_check_passes(group, tmp_path)


@pytest.fixture(scope="module")
def group():
    with LocalGroup("cpu") as ranks:
        yield ranks


def test_a_wrong_cut_fails_the_search(oldest, monkeypatch, tmp_path):
    """Here each rank would hold its share of the queries, of the keys and of the values, and not whole groups."""

    def by_kind(module, sections, *args):
        (fused,) = sections
        return column_parallel(module, [joined([s[:3]]) for s in fused.strips], *args)

    column_parallel = gqa.column_parallel
    monkeypatch.setattr(gqa, "column_parallel", by_kind)
    with pytest.raises(AssertionError, match="linear_qkv"):
        judge(
            draw(6, False)._replace(before={"tp": 2, "pp": 1}, after={"tp": 1, "pp": 1}, saved_as="torch"),
            oldest,
            tmp_path,
        )
