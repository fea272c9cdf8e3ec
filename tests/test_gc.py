import gc

import pytest

from reshard.gc import MANY, SELDOM, gc_paused, gc_seldom


def many():
    with gc_paused():
        assert not gc.isenabled()
        return [[] for _ in range(2 * MANY)]


def test_a_large_plan_is_not_scanned():
    gc.unfreeze()  # the command line freezes, and other tests run it
    scanned = []
    gc.callbacks.append(lambda phase, info: scanned.append(len(gc.get_objects(0))))
    try:
        made = many()
        made.extend([] for _ in range(2 * gc.get_threshold()[0]))  # enough to start a collection
    finally:
        gc.callbacks.pop()
    assert scanned and max(scanned) < MANY
    assert gc.isenabled() and not gc.get_freeze_count()


def test_what_the_caller_froze_stays_frozen():
    gc.freeze()
    try:
        many()
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()


@pytest.mark.parametrize(("callers", "within"), [(700, SELDOM), (0, 0), (2 * SELDOM, 2 * SELDOM)])
def test_the_callers_threshold_is_never_lowered_and_comes_back(callers, within):
    usual = gc.get_threshold()
    gc.set_threshold(callers, 7, 9)
    try:
        with gc_seldom():
            assert gc.get_threshold() == (within, 7, 9)
        assert gc.get_threshold() == (callers, 7, 9)
    finally:
        gc.set_threshold(*usual)
