"""Read many headers at once, where each costs a round trip."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from reshard.storage import Store

T = TypeVar("T")
THREADS = 16


def for_each(store: Store, function: Callable[[str], T], paths: Iterable[str]) -> Iterator[T]:
    if not store.remote:
        yield from map(function, paths)
        return
    with ThreadPoolExecutor(THREADS) as threads:
        yield from threads.map(function, paths)
