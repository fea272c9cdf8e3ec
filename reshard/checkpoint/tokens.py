"""The ids that a tokenizer's files give out. The tokenizer itself is never built."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Ids = Iterator[tuple[str, Any]]
Readers = Sequence[tuple[str, Callable[[bytes], Ids]]]  # by a pattern of file names. A later one wins
SPECIAL = ("bos_token_id", "eos_token_id", "pad_token_id")
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
# These kinds often come with no settings beside them.
_USUAL = {
    "tekken.json": {"bos_token": "<s>", "eos_token": "</s>"},
    "tokenizer.model": {"bos_token": "<s>", "eos_token": "</s>"},
    "vocab.json": {"eos_token": "<|endoftext|>"},
}
# Side files travel as bytes. One that is not of the kind that its name suggests names no token.
_OTHER_KIND = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_LEVEL = {byte: 0x100 + place for place, byte in enumerate(_UNPRINTABLE)}


def token_count(files: Mapping[str, bytes]) -> int:
    """One more than the highest id, or 0 if there is no tokenizer that reshard can read."""
    return 1 + max((number for _, number in _tokens(files)), default=-1)


def token_ids(files: Mapping[str, bytes]) -> dict[str, int]:
    return dict(_tokens(files))


def tokens_by_id(files: Mapping[str, bytes]) -> dict[int, str]:
    """Spelled as tokenizer.json spells them, whichever file they come from."""
    return {number: token for token, number in _tokens(files)}


def lacking(files: Mapping[str, bytes], tokens: list[str]) -> list[str]:
    """Those that the tokenizer has no id for."""
    ids = token_ids(files) if tokens else {}
    return [token for token in dict.fromkeys(tokens) if token not in ids]


def special_ids(files: Mapping[str, bytes], vocab: int) -> dict[str, int | None]:
    """For a config. A token that the tokenizer lacks is null, since transformers would assume Llama's."""
    ids = token_ids(files)
    named: dict[str, Any] = {}
    for usual in (usual for name, usual in _USUAL.items() if name in files):
        named |= usual
    for name in (name for name in _SETTINGS if name in files):
        named |= dict(_read(lambda data: iter(json.loads(data).items()), files[name]))
    found: dict[str, int | None] = {}
    for key in SPECIAL:
        token = named.get(key.removesuffix("_id"))
        token = token.get("content") if isinstance(token, dict) else token
        found[key] = ids[token] if isinstance(token, str) and ids.get(token, vocab) < vocab else None
    return found if any(number is not None for number in found.values()) else {}


def _tokens(files: Mapping[str, bytes]) -> Iterator[tuple[str, int]]:
    for pattern, reader in _READERS:
        for token, number in (t for name in files if re.fullmatch(pattern, name) for t in _read(reader, files[name])):
            if isinstance(token, str) and type(number) is int and number >= 0:
                yield token, number


def _read(reader: Callable[[bytes], Ids], data: bytes) -> list[tuple[str, Any]]:
    try:
        return list(reader(data))
    except _OTHER_KIND:
        return []


def _by_token(data: bytes) -> Ids:
    yield from json.loads(data).items()


def _decoder(data: bytes) -> Ids:
    for number, token in json.loads(data).get("added_tokens_decoder", {}).items():
        yield token["content"], int(number)


def _tokenizers(data: bytes) -> Ids:
    document = json.loads(data)
    vocab = document.get("model", {}).get("vocab", {})
    yield from vocab.items() if isinstance(vocab, dict) else ((piece[0], i) for i, piece in enumerate(vocab))
    yield from ((token["content"], token["id"]) for token in document.get("added_tokens") or ())


def _tiktoken(data: bytes) -> Ids:
    """A line has a token in base64, and its rank. Special tokens are in tokenizer_config.json, or only in code."""
    for token, rank in map(bytes.split, filter(None, data.splitlines())):
        yield _byte_level(token), int(rank)


def _byte_level(encoded: str | bytes) -> str:
    return base64.b64decode(encoded).decode("latin-1").translate(_BYTE_LEVEL)


def _tekken(data: bytes) -> Ids:
    """Special tokens take the first ids, and the file lists more ranks than the model uses."""
    document = json.loads(data)
    config = document["config"]
    special = document.get("special_tokens")
    named = {token["token_str"]: token["rank"] for token in special} if special else {"<unk>": 0, "<s>": 1, "</s>": 2}
    first = config.get("default_num_special_tokens", len(named))
    size = config.get("default_vocab_size")
    used = document["vocab"][: size - first if size else None]
    yield from ((_byte_level(token["token_bytes"]), first + rank) for rank, token in enumerate(used))
    yield from named.items()


def _sentencepiece(data: bytes) -> Ids:
    """A protobuf whose first field repeats once for each piece, and starts with the piece's text."""
    at = 0
    number = 0
    while data[at : at + 1] == b"\n":
        size, at = _varint(data, at + 1)
        length, start = _varint(data, at + 1)
        yield data[start : start + length].decode(), number
        at = at + size
        number = number + 1


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for i in range(5):
        value |= (data[at + i] & 0x7F) << 7 * i
        if data[at + i] < 0x80:
            return value, at + i + 1
    raise ValueError("not a length")


_READERS: Readers = (
    (r"tokenizer\.model(\.v\w+)?|spiece\.model", _sentencepiece),
    (r"(tokenizer|tiktoken)\.model|[^/]*\.tiktoken", _tiktoken),
    (r"tekken\.json", _tekken),
    (r"vocab\.txt", lambda data: ((line.decode(), i) for i, line in enumerate(data.splitlines()))),
    (r"vocab\.json", _by_token),
    (r"added_tokens\.json", _by_token),
    (r"tokenizer_config\.json", _decoder),
    (r"tokenizer\.json", _tokenizers),
)
