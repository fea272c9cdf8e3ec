"""--sample: run only some cases of the large matrices. tests/sample.py says which."""

from collections import Counter, defaultdict

import pytest

STALE = pytest.StashKey[list]()


def each(*names):
    """Few cases, among which every value of these parameters occurs. The other parameters vary as far as they can."""

    def choose(cases):
        if unknown := set(names) - cases[0].callspec.params.keys():
            raise LookupError(f"has no parameter {min(unknown)!r}")
        values = {case: [(name, repr(value)) for name, value in case.callspec.params.items()] for case in cases}
        used, chosen = Counter(), []

        def gain(case):
            return sum(name in names and not used[name, value] for name, value in values[case])

        while gain(best := max(cases, key=lambda case: (gain(case), -sum(used[pair] for pair in values[case])))):
            chosen.append(best)
            used.update(values[best])
        return chosen

    return choose


def only(*ids):
    """The cases with these ids, as pytest prints them in brackets."""

    def choose(cases):
        by_id = {case.callspec.id: case for case in cases}
        if unknown := set(ids) - by_id.keys():
            raise LookupError(f"has no case {min(unknown)!r}")
        return [by_id[id] for id in ids]

    return choose


def left_out(items, sample):
    """The items that the sample skips, and a line for each entry that matches nothing in a file that was collected."""
    files = defaultdict(lambda: defaultdict(list))
    for item in items:
        cases = files[item.nodeid.partition("::")[0]][item.originalname]
        cases += [item] * hasattr(item, "callspec")
    skipped, stale = set(), []
    for file, tests in sample.items():
        for test, choose in tests.items() if file in files else ():
            try:
                if not (cases := files[file][test]):
                    raise LookupError("is not a parametrised test")
                skipped |= set(cases) - set(choose(cases))
            except LookupError as error:
                stale.append(f"{file}::{test} {error}")
    return skipped, stale
