"""The ids that a tokenizer's files give out. The tokenizer itself is never built."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Ids = Iterator[tuple[str, Any]]
SPECIAL = ("bos_token_id", "eos_token_id", "pad_token_id")
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
# Megatron saves these two kinds with no settings beside them.
_USUAL = {
    "tokenizer.model": {"bos_token": "<s>", "eos_token": "</s>"},
    "vocab.json": {"eos_token": "<|endoftext|>"},
}
# Side files travel as bytes. One that is not of the kind that its name suggests names no token.
_OTHER_KIND = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def token_count(files: Mapping[str, bytes]) -> int:
    """One more than the highest id, or 0 if there is no tokenizer that reshard can read."""
    return 1 + max((number for _, number in _tokens(files)), default=-1)


def lacking(files: Mapping[str, bytes], tokens: list[str]) -> list[str]:
    """Those that the tokenizer has no id for."""
    ids = dict(_tokens(files)) if tokens else {}
    return [token for token in dict.fromkeys(tokens) if token not in ids]


def special_ids(files: Mapping[str, bytes], vocab: int) -> dict[str, int | None]:
    """For a config. A token that the tokenizer lacks is null, since transformers would assume Llama's."""
    ids = dict(_tokens(files))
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
    for name, reader in _READERS.items():
        for token, number in _read(reader, files[name]) if name in files else ():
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


def _sentencepiece(data: bytes) -> Ids:
    """A protobuf whose first field repeats once for each piece, and starts with the piece's text."""
    at, number = 0, 0
    while data[at : at + 1] == b"\n":
        size, at = _varint(data, at + 1)
        length, start = _varint(data, at + 1)
        yield data[start : start + length].decode(), number
        at, number = at + size, number + 1


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for i in range(5):
        value |= (data[at + i] & 0x7F) << 7 * i
        if data[at + i] < 0x80:
            return value, at + i + 1
    raise ValueError("not a length")


_READERS: dict[str, Callable[[bytes], Ids]] = {
    "tokenizer.model": _sentencepiece,
    "vocab.txt": lambda data: ((line.decode(), i) for i, line in enumerate(data.splitlines())),
    "vocab.json": _by_token,
    "added_tokens.json": _by_token,
    "tokenizer_config.json": _decoder,
    "tokenizer.json": _tokenizers,
}
