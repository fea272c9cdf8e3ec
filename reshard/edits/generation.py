"""The settings that generate() and the serving engines take from generation_config.json, and not from the config."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.config import ModelConfig
from reshard.edits.common import with_document
from reshard.errors import InputError

GENERATION = "generation_config.json"
IN_BOTH_FILES = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")
ID_LISTS = ("suppress_tokens", "begin_suppress_tokens")


class ValueRule(NamedTuple):
    allows: Callable[[Any], bool]
    wanted: str  # for the refusal


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


SWITCH = ValueRule(lambda value: type(value) is bool, "true or false")
COUNT = ValueRule(lambda value: type(value) is int and value >= 0, "a whole number from 0")
LENGTH = ValueRule(lambda value: type(value) is int and value >= 1, "a whole number from 1")
POSITIVE = ValueRule(lambda value: is_number(value) and 0 < value < 1e30, "a number above 0")
SHARE = ValueRule(lambda value: is_number(value) and 0 <= value <= 1, "a number from 0 to 1")
# Token ids apart, which the vocabulary bounds.
RULES = {
    **dict.fromkeys(("do_sample", "use_cache", "early_stopping", "remove_invalid_values"), SWITCH),
    **dict.fromkeys(("top_k", "min_length", "min_new_tokens", "no_repeat_ngram_size"), COUNT),
    **dict.fromkeys(("max_length", "max_new_tokens", "num_beams", "num_return_sequences"), LENGTH),
    **dict.fromkeys(("temperature", "repetition_penalty"), POSITIVE),
    **dict.fromkeys(("top_p", "min_p"), SHARE),
    "typical_p": ValueRule(lambda value: is_number(value) and 0 < value <= 1, "a number above 0, and at most 1"),
    "length_penalty": ValueRule(is_number, "a number"),
}
_FLOATS = ("temperature", "repetition_penalty", "top_p", "min_p", "typical_p", "length_penalty")
KEYS = (*RULES, *IN_BOTH_FILES, *ID_LISTS, "forced_bos_token_id", "forced_eos_token_id")


def is_token_key(key: str) -> bool:
    return key.endswith(("_token_id", "_token_index")) or key in ID_LISTS


def ids_in(value: Any) -> list[int]:
    """The token ids of a setting, which may hold one or a list."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if type(item) is int]


def with_generation(model: Description, settings: Mapping[str, Any]) -> Description:
    """Write these settings to generation_config.json, and make that file if the config alone would not do."""
    document = model.side_files.document(GENERATION)
    if document is None:
        if all(key in IN_BOTH_FILES for key in settings):
            return model
        # Once the file is there, the config's own values are no longer read.
        document = {}
        for part in (ModelConfig(model.config).language, model.config):
            document |= {key: part[key] for key in KEYS if part.get(key) is not None}
    edited = dict(document)
    for key, value in settings.items():
        edited[key] = float(value) if key in _FLOATS and value is not None else value
    if edited == document and GENERATION in model.side_files:
        return model
    problem = _conflict(edited)
    if problem and problem != _conflict(document):
        raise InputError(f"With --set {', '.join(settings)}, transformers would not generate: {problem}.")
    return with_document(model, GENERATION, edited)


def _conflict(document: Mapping[str, Any]) -> str | None:
    """Why settings that are each valid do not go together."""
    sequences = document.get("num_return_sequences")
    beams = document.get("num_beams") or 1
    only_samples = document.get("do_sample") and beams == 1
    if type(sequences) is int and type(beams) is int and sequences > beams and not only_samples:
        return "num_return_sequences is above num_beams"
    if document.get("do_sample") and document.get("temperature") == 0:
        return "sampling needs a temperature above 0"
    suppressed = set(ids_in(document.get("suppress_tokens")))
    for key in ("forced_bos_token_id", "forced_eos_token_id"):
        forced = set(ids_in(document.get(key)))
        if forced and forced <= suppressed:
            return f"{key} is among suppress_tokens"
    return None
