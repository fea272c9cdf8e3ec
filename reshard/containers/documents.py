"""JSON and YAML from a checkpoint, as plain values of bounded depth and size."""

import json
from typing import Any

from reshard.errors import InputError

MAX_DEPTH = 64
MAX_YAML_BYTES = 4 << 20
MAX_YAML_VALUES = 1_000_000  # with each alias written out


def json_object(data: bytes | bytearray, name: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}). Correct it, or copy it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{name} does not hold a JSON object. Correct it, or copy it again.")
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (item for held in level for item in (held.values() if type(held) is dict else held))
        level = [item for item in inside if type(item) in (dict, list)]
    if level:
        raise InputError(f"{name} is nested more than {MAX_DEPTH} deep. Correct it, or copy it again.")
    return value


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def yaml_document(data: bytes | bytearray, name: str) -> Any:
    """A tag names a class to build. None is looked up: the node is read as the plain data below it."""
    import yaml  # slow to import, and most checkpoints have none

    class Loader(yaml.SafeLoader):
        pass

    def untagged(loader: Loader, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node)
        return loader.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else node.value or tag

    Loader.add_multi_constructor("", untagged)
    try:
        if len(data) > MAX_YAML_BYTES:
            raise ValueError
        loader = Loader(bytes(data))
        root = loader.get_single_node()
        _check_size(root)
        return root and loader.construct_document(root)
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{name} is not valid YAML, or is too large. Correct it, or copy it again.") from error


def _check_size(root: Any) -> None:
    """A few aliases can stand for billions of values, and merge keys would write them out."""
    level, count = [root] if root else [], 0
    for _ in range(MAX_DEPTH):
        lists = [node.value for node in level if isinstance(node.value, list)]
        if (count := count + sum(map(len, lists))) > MAX_YAML_VALUES:
            break
        level = [node for items in lists for item in items for node in (item if type(item) is tuple else [item])]
    if level:
        raise ValueError
