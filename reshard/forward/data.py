"""Read the data for eval: plain text, or JSON Lines of text or of token ids."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from reshard.errors import InputError
from reshard.forward.records import IGNORED, Sample

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FORMS = 'Write each line as {"text": "..."} or {"input_ids": [...]}, with optional "labels" of the same length.'


class Document(NamedTuple):
    where: str
    text: str | None = None
    ids: list[int] | None = None
    labels: list[int] | None = None


def parse(data: bytes, name: str) -> list[Document]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}, is not UTF-8. Give uncompressed text or JSON Lines.") from None
    if not text.strip():
        raise InputError(f"{name} is empty. Give a file of text or JSON Lines.")
    if not name.endswith(JSON_SUFFIXES) and (name.endswith(".txt") or not text.lstrip().startswith("{")):
        return [Document(name, text)]
    lines = enumerate(text.split("\n"), 1)  # splitlines would also cut at separators that JSON allows in a string
    return [_document(line, f"{name}, line {number},") for number, line in lines if line.strip()]


def samples(documents: Iterable[Document], vocabulary: int, length: int) -> Iterator[Sample]:
    """Windows of at most `length` inputs, in which every token but a document's first is predicted once."""
    for document in documents:
        ids = document.ids or []
        labels = ids if document.labels is None else document.labels
        for value in (*ids, *(label for label in labels if label != IGNORED)):
            if not 0 <= value < vocabulary:
                raise InputError(
                    f"{document.where} has the token id {value}, outside the model's vocabulary of {vocabulary}. "
                    "Tokenize the data with this model's tokenizer."
                )
        for start in range(0, len(ids) - 1, length):
            wanted = labels[start + 1 : start + 1 + length]
            if any(label != IGNORED for label in wanted):
                yield Sample(ids[start : start + len(wanted)], wanted)


def _document(line: str, where: str) -> Document:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON ({getattr(error, 'msg', 'it is too large')}). {_FORMS}") from None
    if not isinstance(record, dict):
        raise InputError(f"{where} is not a JSON object. {_FORMS}")
    ids, labels = record.get("input_ids"), record.get("labels")
    if ids is None:
        if not isinstance(record.get("text"), str):
            raise InputError(f"{where} has neither input_ids nor a string of text. {_FORMS}")
        if labels is not None:
            raise InputError(f"{where} has labels but no input_ids. {_FORMS}")
        return Document(where, record["text"])
    for field, values in (("input_ids", ids), ("labels", ids if labels is None else labels)):
        if not _integers(values):
            raise InputError(f"{where} has {field} that are not a list of whole numbers. {_FORMS}")
    if labels is not None and len(labels) != len(ids):
        raise InputError(f"{where} has {len(ids)} input_ids and {len(labels)} labels. {_FORMS}")
    return Document(where, None, ids, labels)


def _integers(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int for value in values)
