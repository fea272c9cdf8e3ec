"""Read the data for eval: plain text, or JSON Lines of text or of token ids."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from reshard.errors import InputError
from reshard.forward.records import IGNORED, Sample

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON and a command line can hold one, and UTF-8 cannot
_FORMS = 'Write each line as {"text": "..."} or {"input_ids": [...]}, with optional "labels" of the same length.'
_ATTENTION = "attention_mask"
_POSITIONS = "position_ids"
_SCORED = ("completion_mask", "assistant_masks")  # TRL's and transformers' marks for the tokens that count
_PER_TOKEN = ("labels", _ATTENTION, _POSITIONS, *_SCORED)
# Trainers mask, weigh, shift or pack by such keys, and do not agree on how. Any other key is taken for metadata.
_STEERS_THE_LOSS = re.compile(
    r"(.*_)?(masks?|weights?|labels|position_ids|seq_?lens|seq_lengths|embeds)|cu_seq.*|loss_scale|seq_idx|positions"
    r"|(segment|sequence|document|token_type|label|target)_ids|pixel_values.*"
)


class Document(NamedTuple):
    """One text, or one sequence of tokens."""

    where: str  # its file and line, for a message
    text: str | None = None
    ids: list[int] | None = None
    labels: list[int] | None = None


def parse(data: bytes, name: str) -> list[Document]:
    """The documents in a file of this name."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}, is not UTF-8. Give uncompressed text or JSON Lines.") from None
    if not text.strip():
        raise InputError(f"{name} is empty. Give a file of text or JSON Lines.")
    if not _is_json_lines(text, name):
        return [Document(name, text)]
    lines = enumerate(text.split("\n"), 1)  # splitlines would also cut at separators that JSON allows in a string
    return [_document(line, f"{name}, line {number},") for number, line in lines if line.strip()]


def samples(documents: Iterable[Document], vocabulary: int, length: int) -> Iterator[Sample]:
    """Windows of at most `length` inputs, in which every token but a document's first is predicted once."""
    for document in documents:
        ids = document.ids or []
        labels = ids if document.labels is None else document.labels
        scored = [label for label in labels if label != IGNORED]
        for value in ids + scored:
            if not 0 <= value < vocabulary:
                raise InputError(
                    f"{document.where} has the token id {value}, outside the model's vocabulary of {vocabulary}. "
                    "Tokenize the data with this model's tokenizer."
                )
        for start in range(0, len(ids) - 1, length):
            wanted = labels[start + 1 : start + 1 + length]
            if any(label != IGNORED for label in wanted):
                yield Sample(ids[start : start + len(wanted)], wanted)


def _is_json_lines(text: str, name: str) -> bool:
    if name.endswith(JSON_SUFFIXES):
        return True
    return not name.endswith(".txt") and text.lstrip().startswith("{")


def _document(line: str, where: str) -> Document:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON ({getattr(error, 'msg', 'it is too large')}). {_FORMS}") from None
    if not isinstance(record, dict):
        raise InputError(f"{where} is not a JSON object. {_FORMS}")
    record = {key: value for key, value in record.items() if value is not None}  # a table's empty cells
    _refuse_other_keys(record, where)
    if "input_ids" in record:
        return _tokenised(record, where)
    if not isinstance(record.get("text"), str):
        raise InputError(f"{where} has neither input_ids nor a string of text. {_FORMS}")
    for key in _PER_TOKEN:
        if key in record:
            raise InputError(f"{where} has {key} but no input_ids. {_FORMS}")
    if half := SURROGATE.search(record["text"]):
        raise InputError(
            f"{where} has half of a character, \\u{ord(half[0]):04x}, which no tokenizer takes. Remove it."
        )
    return Document(where, record["text"])


def _refuse_other_keys(record: dict[str, Any], where: str) -> None:
    for key, value in record.items():
        if key in _PER_TOKEN or key == "special_tokens_mask" or not _STEERS_THE_LOSS.fullmatch(key):
            continue
        if key == "token_type_ids" and _is_integers(value) and not any(value):  # as many tokenizers write it
            continue
        if isinstance(value, list | int | float):
            raise InputError(
                f"{where} has {key[:60]!r}, which would change the loss, and which eval does not apply. Remove it. "
                f"To leave a token out of the loss, give it the label {IGNORED}."
            )


def _tokenised(record: dict[str, Any], where: str) -> Document:
    """The line without its padding. What is left is one sequence, so its positions start at 0 and have no holes."""
    ids = _column(record, "input_ids", where)
    labels = _column(record, "labels", where) if "labels" in record else ids
    for key in _SCORED:
        marks = _mask(record, key, where)
        labels = [label if counts else IGNORED for label, counts in zip(labels, marks, strict=True)]
    kept = [place for place, real in enumerate(_mask(record, _ATTENTION, where)) if real]
    if _POSITIONS in record:
        positions = _column(record, _POSITIONS, where)
        if [positions[place] for place in kept] != list(range(len(kept))):
            raise InputError(
                f"{where} has {_POSITIONS} that do not count its tokens up from 0, and eval applies no others. "
                "Put each packed document on a line of its own, or remove them."
            )
    return Document(where, None, [ids[place] for place in kept], [labels[place] for place in kept])


def _column(record: dict[str, Any], key: str, where: str) -> list[int]:
    """The line's value for this key, which must be a whole number for each token."""
    values: list[int] = record[key]
    if not _is_integers(values):
        raise InputError(f"{where} has {key} that are not a list of whole numbers. {_FORMS}")
    if len(values) != len(record["input_ids"]):
        raise InputError(f"{where} has {len(record['input_ids'])} input_ids and {len(values)} {key}. {_FORMS}")
    return values


def _mask(record: dict[str, Any], key: str, where: str) -> list[int]:
    """The line's value for this key, which must be a 0 or a 1 for each token. With none, every token counts."""
    length = len(record["input_ids"])
    marks = record.get(key, [1] * length)
    if not isinstance(marks, list) or len(marks) != length or any(mark not in (0, 1) for mark in marks):
        raise InputError(
            f"{where} has {key}, and that is not a 0 or a 1 for each of its {length} input_ids. Correct it, and put "
            "each packed document on a line of its own."
        )
    return marks


def _is_integers(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int for value in values)
