import gc

from reshard.gc import MANY, gc_paused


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
