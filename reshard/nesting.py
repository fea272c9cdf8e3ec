"""How deep a JSON or YAML value may be. The code that copies and compares configs recurses into them."""

from typing import Any

MAX_DEPTH = 64


def is_deeper(value: object, depth: int) -> bool:
    """Whether lists and dicts nest more than this deep in a value."""
    level = _containers_in([[value]])
    for _ in range(depth):
        level = _containers_in(level)
    return bool(level) or depth < 0


def _containers_in(containers: list[Any]) -> list[Any]:
    inner = []
    for container in containers:
        items = container.values() if type(container) is dict else container
        inner += [item for item in items if type(item) in (dict, list)]
    return inner
