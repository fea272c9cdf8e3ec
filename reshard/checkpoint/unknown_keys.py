"""Say what the keys that a model has no place for look like, so that their refusal leads somewhere."""

import difflib
import itertools
import re
from collections.abc import Collection, Sequence

ADAPTER_KEY = re.compile(r"(^|\.)(lora_\w+|adapter\.linear_(in|out)|base_layer|modules_to_save|ia3_l)(\.|$)")
MTP_KEY = re.compile(r"(^|\.)mtp(_\w+)?\.")
_TRL_HEAD = re.compile(r"^v_head\.summary\.weight$")
_VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head|reward_head|score|classifier)\.")
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_NEAR = 0.8  # of difflib's ratio
_LONGEST = 300  # characters of a key that are compared


def likeness(unknown: Sequence[str], present: Collection[str], missing: Collection[str] = ()) -> str:
    """Sentences about the unknown keys. The model's own keys are either `present` or `missing`."""
    for pattern, kind in _KINDS:
        if key := next(filter(pattern.search, unknown), None):
            return f"{key!r:.300} looks like {kind}"
    known = {*present, *missing}
    first = unknown[0]
    if sentence := _by_prefix(first, missing, "lacks") or _by_prefix(first, present, "holds too"):
        return sentence
    if near := nearest(first, missing):
        return f"The nearest key to {first!r:.300} is {near!r}, which the model needs and the checkpoint lacks."
    if module := _surplus_module(first, unknown, known):
        return (
            f"{module!r:.300} is a whole layer or expert beyond those that the config counts. Use the config that "
            "belongs to these weights."
        )
    if all(map(MTP_KEY.search, unknown)):
        return "They look like MTP layers, and --mtp drop converts the model without those."
    sentences = []
    prefix = _common_module(unknown)
    if prefix and len(unknown) > 1:
        sentences.append(f"All of them lie under {prefix!r:.300}.")
    if near := nearest(first, known, least=0.6):
        sentences.append(f"The nearest known key to {first!r:.300} is {near!r}.")
    return " ".join(sentences) or "No key of the model is like that."


_KINDS = (
    (ADAPTER_KEY, "an adapter's. reshard merges one that is given as --adapter, into the base that it was trained on."),
    (
        _TRL_HEAD,
        "TRL's value head. To put it in the place of the output layer, give --like this model's config with "
        "num_labels 1, and with ...ForTokenClassification as its architectures.",
    ),
    (_VALUE_HEAD, "a value head's. reshard takes one as a classifier's `score`, in the place of the output layer."),
)


def nearest(key: str, known: Collection[str], least: float = _NEAR) -> str | None:
    """The known key that is spelt most like this one, if any is near."""
    # A large model has a hundred thousand keys and a few dozen patterns, so the pattern is chosen first.
    by_pattern: dict[str, list[str]] = {}
    for other in known:
        by_pattern.setdefault(_NUMBER.sub("0", other), []).append(other)
    patterns = difflib.get_close_matches(_NUMBER.sub("0", key[:_LONGEST]), by_pattern, 1, least)
    if not patterns:
        return None
    numbers = _NUMBER.findall(key)
    alike = by_pattern[patterns[0]]
    return next((other for other in alike if _NUMBER.findall(other) == numbers), min(alike))


def twin(key: str, known: Collection[str]) -> str | None:
    """The longest known key that is this one, but for a prefix."""
    twins = [other for other in known if key.endswith(f".{other}") or other.endswith(f".{key}")]
    return max(sorted(twins), key=len, default=None)


def _common_module(keys: Sequence[str]) -> str:
    levels = zip(*(key.split(".")[:-1] for key in keys), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return ".".join(names[0] for names in shared)


def _by_prefix(key: str, known: Collection[str], verb: str) -> str | None:
    other = twin(key, known)
    if other is None:
        return None
    if len(key) > len(other):
        change = f"Without the prefix {key.removesuffix(other)!r:.300}"
    else:
        change = f"With the prefix {other.removesuffix(key)!r}"
    return f"{change}, {key!r:.300} would be {other!r}, which the checkpoint {verb}."


def _surplus_module(key: str, unknown: Sequence[str], known: Collection[str]) -> str | None:
    """The numbered module that this key lies in, if it has all the keys that a known one beside it has."""
    for number in _NUMBER.finditer(key):
        module = key[: number.end() + 1]
        if any(other.startswith(module) for other in known):
            continue
        inside = {other.removeprefix(module) for other in unknown if other.startswith(module)}
        parent = key[: number.start()]
        siblings: dict[str, set[str]] = {}
        for other in known:
            if other.startswith(parent):
                sibling, _, rest = other.removeprefix(parent).partition(".")
                siblings.setdefault(sibling, set()).add(rest)
        return module.rstrip(".") if inside in siblings.values() else None
    return None
