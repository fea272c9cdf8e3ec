import itertools
from types import SimpleNamespace

from tests.sample import SAMPLE
from tests.sampling import STALE, each, left_out, only
from tests.support.offline import ROOT


class Case:
    originalname = "test_a"

    def __init__(self, family, fault):
        self.callspec = SimpleNamespace(id=f"{family}-{fault}", params={"family": family, "fault": fault})
        self.nodeid = f"a.py::test_a[{self.callspec.id}]"


CASES = [Case(*values) for values in itertools.product("abc", range(4))]


def kept(choose):
    skipped, stale = left_out(CASES, {"a.py": {"test_a": choose}})
    return [case.callspec.id for case in CASES if case not in skipped], stale


def test_every_entry_matches_a_test(request):
    assert [file for file in SAMPLE if not (ROOT / file).is_file()] == []
    assert request.config.stash[STALE] == []


def test_each_value_occurs_and_the_other_parameters_vary():
    assert kept(each("fault")) == (["a-0", "a-3", "b-1", "c-2"], [])
    assert kept(each("family")) == (["a-0", "b-1", "c-2"], [])
    assert kept(only("b-3", "a-1")) == (["a-1", "b-3"], [])


def test_an_entry_that_matches_nothing_is_named_and_skips_nothing():
    everything = [case.callspec.id for case in CASES]
    assert kept(only("a-0", "d-0")) == (everything, ["a.py::test_a has no case 'd-0'"])
    assert kept(each("layout")) == (everything, ["a.py::test_a has no parameter 'layout'"])
    assert left_out(CASES, {"a.py": {"test_b": each("fault")}}) == (set(), ["a.py::test_b is not a parametrised test"])
