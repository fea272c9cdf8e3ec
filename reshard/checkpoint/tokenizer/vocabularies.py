"""Read the tokens and their ids from each kind of vocabulary file."""

import base64
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from reshard.checkpoint.side_files import SideFiles

Token = tuple[str, int]  # its text, as tokenizer.json spells it, and its id
_Unchecked = Iterator[tuple[Any, Any]]

# Side files travel as bytes. One that is not of the kind that its name suggests raises one of these.
OTHER_KIND = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_LEVEL = {byte: 0x100 + place for place, byte in enumerate(_UNPRINTABLE)}
_OLD_TEKKEN_SPECIALS = {"<unk>": 0, "<s>": 1, "</s>": 2}


def tokens_in(files: SideFiles) -> Iterator[Token]:
    """Every token of every vocabulary file. Where two disagree, the later one holds."""
    for kind in _KINDS:
        for name in filter(kind.names.fullmatch, files):
            yield from files.parsed(name, kind.parse)


class _VocabularyKind:
    """A kind of file that lists tokens."""

    def __init__(self, names: str, read: Callable[[bytes], _Unchecked]) -> None:
        self.names = re.compile(names)
        self._read = read

    def parse(self, data: bytes) -> list[Token]:
        """A file of another kind has no tokens."""
        try:
            return [(text, number) for text, number in self._read(data) if _is_token(text, number)]
        except OTHER_KIND:
            return []


def _is_token(text: object, number: object) -> bool:
    return isinstance(text, str) and type(number) is int and number >= 0


def _one_a_line(data: bytes) -> _Unchecked:
    for number, line in enumerate(data.splitlines()):
        yield line.decode(), number


def _ids_by_token(data: bytes) -> _Unchecked:
    yield from json.loads(data).items()


def _added_tokens_decoder(data: bytes) -> _Unchecked:
    for number, token in json.loads(data).get("added_tokens_decoder", {}).items():
        yield token["content"], int(number)


def _tokenizer_json(data: bytes) -> _Unchecked:
    document = json.loads(data)
    vocab = document.get("model", {}).get("vocab", {})
    if isinstance(vocab, dict):
        yield from vocab.items()
    else:  # a unigram model lists each piece with its score
        for number, piece in enumerate(vocab):
            yield piece[0], number
    for token in document.get("added_tokens") or ():
        yield token["content"], token["id"]


def _tiktoken(data: bytes) -> _Unchecked:
    """A line has a token in base64, and its rank. Special tokens are in tokenizer_config.json, or only in code."""
    for line in data.splitlines():
        if line:
            token, rank = line.split()
            yield _byte_level(token), int(rank)


def _byte_level(encoded: str | bytes) -> str:
    return base64.b64decode(encoded).decode("latin-1").translate(_BYTE_LEVEL)


def _tekken(data: bytes) -> _Unchecked:
    """Special tokens take the first ids, and the file lists more ranks than the model uses."""
    document = json.loads(data)
    config = document["config"]
    specials = {token["token_str"]: token["rank"] for token in document.get("special_tokens") or ()}
    specials = specials or _OLD_TEKKEN_SPECIALS
    first_id = config.get("default_num_special_tokens", len(specials))
    ranked = document["vocab"]
    if size := config.get("default_vocab_size"):
        ranked = ranked[: size - first_id]
    for rank, token in enumerate(ranked):
        yield _byte_level(token["token_bytes"]), first_id + rank
    yield from specials.items()


def _sentencepiece(data: bytes) -> _Unchecked:
    """A protobuf whose first field repeats once for each piece, and starts with the piece's text."""
    position = 0
    number = 0
    while data[position : position + 1] == b"\n":
        piece_size, piece_start = _varint(data, position + 1)
        text_size, text_start = _varint(data, piece_start + 1)
        yield data[text_start : text_start + text_size].decode(), number
        position = piece_start + piece_size
        number += 1


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    value = 0
    for i in range(5):
        value |= (data[start + i] & 0x7F) << 7 * i
        if data[start + i] < 0x80:
            return value, start + i + 1
    raise ValueError("not a length")


_KINDS = (
    _VocabularyKind(r"tokenizer\.model(\.v\w+)?|spiece\.model", _sentencepiece),
    _VocabularyKind(r"(tokenizer|tiktoken)\.model|[^/]*\.tiktoken", _tiktoken),
    _VocabularyKind(r"tekken\.json", _tekken),
    _VocabularyKind(r"vocab\.txt", _one_a_line),
    _VocabularyKind(r"vocab\.json", _ids_by_token),
    _VocabularyKind(r"added_tokens\.json", _ids_by_token),
    _VocabularyKind(r"tokenizer_config\.json", _added_tokens_decoder),
    _VocabularyKind(r"tokenizer\.json", _tokenizer_json),
)
