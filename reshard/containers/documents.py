"""JSON and YAML from a checkpoint, as plain values of bounded depth and size."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from reshard.errors import InputError
from reshard.nesting import MAX_DEPTH, is_deeper
from reshard.storage import FileInfo, Reader

MAX_JSON_BYTES = 256 << 20
MAX_JSON_VALUES = 20_000_000
MAX_YAML_BYTES = 4 << 20
MAX_YAML_VALUES = 1_000_000  # with each alias written out


def refuse_pointer(head: bytes | bytearray, name: str) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file.")


def json_object(data: bytes | bytearray, name: str) -> dict[str, Any]:
    refuse_pointer(data, name)
    # Each value but the first follows one of these, and takes up to 70 bytes of memory for as few as 3 of text.
    if len(data) > MAX_JSON_VALUES and sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise _too_large(name, f"{MAX_JSON_VALUES:,} values")
    try:
        value = json.loads(data)
    except RecursionError as error:
        raise _too_deep(name) from error
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}). Correct it, or copy it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{name} does not hold a JSON object. Correct it, or copy it again.")
    if is_deeper(value, MAX_DEPTH):
        raise _too_deep(name)
    return value


def read_json(store: Reader, path: str, info: FileInfo) -> dict[str, Any]:
    """The object in a JSON file. One that is too large is refused unread."""
    if info.size > MAX_JSON_BYTES:
        raise _too_large(store.name(path), f"{MAX_JSON_BYTES >> 20} MiB")
    return json_object(store.read(path, 0, info.size, info.version), store.name(path))


def read_yaml(store: Reader, path: str, info: FileInfo) -> Any:
    """The value in a YAML file. Of one that is too large, only enough is read to show that."""
    size = min(info.size, MAX_YAML_BYTES + 1)
    return yaml_document(store.read(path, 0, size, info.version), store.name(path))


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def yaml_document(data: bytes | bytearray, name: str) -> Any:
    """A YAML file's value. A tag names a class to build. None is looked up: the plain data below it is read."""
    import yaml  # slow to import, and most checkpoints have none

    class UntaggedLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
        pass

    def untagged(loader: UntaggedLoader, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return loader.construct_sequence(node)
        return node.value or tag

    UntaggedLoader.add_multi_constructor("", untagged)
    if len(data) > MAX_YAML_BYTES:
        raise _too_large(name, f"{MAX_YAML_BYTES >> 20} MiB")
    try:
        _check_size(yaml.parse(bytes(data), UntaggedLoader), name)
        return yaml.load(bytes(data), UntaggedLoader)
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        if "nesting depth" in str(error):  # libyaml looks ahead, and meets its own limit first
            raise _too_deep(name) from error
        raise InputError(f"{name} is not valid YAML. Correct it, or copy it again.") from error


@dataclass
class _OpenCollection:
    anchor: str | None
    first: int  # the count of values at its start
    depth: int = 0  # of what it holds so far


def _check_size(events: Iterable[Any], name: str) -> None:
    """Before anything is built: a few aliases can stand for billions of values, and merge keys would write them out."""
    import yaml

    count = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and the depth of each
    opened = [_OpenCollection(None, 0)]
    for event in events:
        depth = 0
        if isinstance(event, yaml.ScalarEvent):
            count += 1
            anchors[event.anchor] = 1, 0
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append(_OpenCollection(event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = opened.pop()
            depth = closed.depth + 1
            anchors[closed.anchor] = count - closed.first, depth
        elif isinstance(event, yaml.AliasEvent):
            values, depth = anchors[event.anchor]  # one that is still open would contain itself
            count += values
        opened[-1].depth = max(opened[-1].depth, depth)
        if len(opened) - 1 + depth > MAX_DEPTH:
            raise _too_deep(name)
        if count > MAX_YAML_VALUES:
            raise _too_large(name, f"{MAX_YAML_VALUES:,} values, with its aliases written out")


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested more than {MAX_DEPTH} deep. Correct it, or copy it again.")


def _too_large(name: str, limit: str) -> InputError:
    return InputError(f"{name} is too large: the limit is {limit}. Remove what does not describe the model.")
