"""Take weights out of a quantisation, together with those that the serving engines join them with."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from reshard.checkpoint.checkpoint import Description
from reshard.encodings.base import Encoding
from reshard.errors import InputError, some
from reshard.expressions import Expressions
from reshard.formats.hf import engine_limits, ignore_list
from reshard.formats.hf.entry import Entry

MAX_GLOB = 1000  # characters. fnmatch can take time in their square
_EXPERTS = ".experts."
_STACKED = (".experts.gate_up_proj", ".experts.down_proj", ".experts.up_proj")  # parameters of the module `experts`


def is_expert(name: str) -> bool:
    return _EXPERTS in name


def leave(encodings: dict[str, Encoding], names: Iterable[str], model: Description) -> set[str]:
    """Take these out of `encodings`, and return all that had to go. A layer's experts are one module to an engine."""
    names = [name for name in names if name in encodings]
    plain = set()
    for name in names:
        plain.update(engine_limits.joined_with(model, name))
    layers = {name.partition(_EXPERTS)[0] for name in names if is_expert(name)}
    if layers:
        plain.update(name for name in encodings if name.partition(_EXPERTS)[0] in layers)
    plain = {name for name in plain if name in encodings}
    for name in plain:
        del encodings[name]
    return plain


def leave_matching(
    encodings: dict[str, Encoding], entries: list[Entry], model: Description, patterns: Sequence[str]
) -> list[str]:
    """Take out what --keep-plain names. Returns a warning, if more had to go with that."""
    named: set[str] = set()
    for pattern in patterns:
        matches = _matcher(pattern)
        matching = [entry for entry in entries if any(map(matches, ignore_list.names_of(entry.key, model)))]
        if not matching:
            example = _example(encodings, entries)
            raise InputError(f"--keep-plain {pattern!r} matches no module. They have names such as {example!r}.")
        for entry in matching:
            named.update(*entry.members)
    others = leave(encodings, named, model) - named
    if not others:
        return []
    return [f"{some(modules_of(entries, others))} stayed plain too: engines join them with those of --keep-plain."]


def _example(encodings: Collection[str], entries: list[Entry]) -> str:
    quantised = (entry for entry in entries if entry.first_tensor in encodings)
    return next(quantised, entries[0]).key.removesuffix(".weight")


def _matcher(pattern: str) -> Callable[[str], object]:
    """A glob matches whole dotted parts of a name. After `re:` comes a regular expression, as in an ignore list."""
    if pattern.startswith("re:"):
        return Expressions([pattern.removeprefix("re:")], "--keep-plain").matches
    if len(pattern) > MAX_GLOB:
        raise InputError(f"--keep-plain {pattern[:80]!r} is past the limit of {MAX_GLOB:,} characters. Shorten it.")
    glob = re.compile(fnmatch.translate(f"*.{pattern.removesuffix('.weight')}.*"))
    return lambda module: glob.match(f".{module}.")


def modules_of(entries: list[Entry], names: Collection[str]) -> list[str]:
    """The modules that hold these logical tensors, as Hugging Face names them."""
    if not names:
        return []
    modules = []
    for entry in entries:
        if entry.first_tensor not in names:
            continue
        module = entry.key.removesuffix(".weight")
        if module.endswith(_STACKED):
            module = module.rpartition(".")[0]
        modules.append(module)
    return list(dict.fromkeys(modules))
