"""Make many requests at once, where each costs a round trip."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

from reshard.storage.base import Reader

T = TypeVar("T")
U = TypeVar("U")
AT_ONCE = 16  # of small requests


def overlapped(function: Callable[[T], U], items: Collection[T], at_once: int = AT_ONCE) -> list[U]:
    if at_once <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(at_once, len(items))) as threads:
        return list(threads.map(function, items))


def for_each(store: Reader, function: Callable[[T], U], items: Collection[T]) -> list[U]:
    """Overlapped only if the store is remote."""
    return overlapped(function, items, AT_ONCE if store.remote else 1)


def together(*calls: Callable[[], object]) -> None:
    """Make these requests at once. If several fail, the first one's error is raised."""
    overlapped(lambda call: call(), calls)


class Errand(Generic[T]):
    """Requests that are made while the caller goes on. On a disk they are made when their result is asked for.

    Leaving it as a context ends those that are still open, and any others to that store.
    """

    def __init__(self, store: Reader, call: Callable[[], T]) -> None:
        self._store = store
        self._call = call
        self._outcome = Future[T]()
        self._thread = threading.Thread(target=self._run, daemon=True)  # a silent store must not keep a process alive

    def start(self) -> Self:
        if self._store.remote and self._thread.ident is None:
            self._thread.start()
        return self

    def wait(self) -> None:
        """Return once its requests have ended, however they did."""
        while self._thread.is_alive():
            self._thread.join(0.5)  # without a timeout, Python can miss a Ctrl-C

    def result(self) -> T:
        if self._thread.ident is None and not self._outcome.done():
            self._run()
        self.wait()
        return self._outcome.result()

    def _run(self) -> None:
        try:
            self._outcome.set_result(self._call())
        except Exception as error:
            self._outcome.set_exception(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._thread.is_alive():
            with self._store.stopping():
                self.wait()
