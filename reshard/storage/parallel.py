"""Make many requests at once, where each costs a round trip."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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
