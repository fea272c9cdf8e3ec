"""What a folder's tokenizer files say. The tokenizer itself is never built, and each vocabulary is parsed once."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokenizer.files import SETTINGS, SPECIAL_TOKENS, TEMPLATE, template_files, tokenizer_files
from reshard.checkpoint.tokenizer.vocabularies import OTHER_KIND, tokens_in

END_ID = "eos_token_id"
SPECIAL_IDS = ("bos_token_id", END_ID, "pad_token_id")
# These kinds of vocabulary often come with no settings beside them.
_USUAL_SPECIALS = {
    "tekken.json": {"bos_token": "<s>", "eos_token": "</s>"},
    "tokenizer.model": {"bos_token": "<s>", "eos_token": "</s>"},
    "vocab.json": {"eos_token": "<|endoftext|>"},
}


class Tokenizer:
    """The tokenizer among some side files. It is false if they have none.

    One is cheap to make: it reads nothing until it is asked, and what has been parsed stays with the files.
    """

    def __init__(self, side_files: SideFiles) -> None:
        self.files = tokenizer_files(side_files)

    def __bool__(self) -> bool:
        return bool(self.files)

    @functools.cached_property
    def count(self) -> int:
        """One more than the highest id, or 0 if there is no vocabulary that reshard can read."""
        return 1 + max((number for _, number in tokens_in(self.files)), default=-1)

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        """By token. Tokens are spelled as tokenizer.json spells them, whichever file they come from."""
        return dict(tokens_in(self.files))

    @functools.cached_property
    def tokens(self) -> dict[int, str]:
        """By id."""
        return {number: token for token, number in tokens_in(self.files)}

    @property
    def chat_template(self) -> bytes:
        """The default one, or nothing."""
        return template_files(self.files).get(TEMPLATE, b"").strip()

    def lacking(self, tokens: Sequence[str]) -> list[str]:
        """Those that it has no id for."""
        return [token for token in dict.fromkeys(tokens) if token not in self.ids]

    def special_ids(self, vocab: int) -> dict[str, int | None]:
        """The keys for a config with this many rows, or none if no special token has a row.

        A token that the tokenizer lacks is null, since transformers would assume Llama's.
        """
        settings = self._settings()
        ids = {key: self._row_of(settings.get(key.removesuffix("_id")), vocab) for key in SPECIAL_IDS}
        if all(number is None for number in ids.values()):
            return {}
        return ids

    def end_of_text(self, vocab: int) -> int | None:
        return self.special_ids(vocab).get(END_ID)

    def stated_end_of_text(self, vocab: int) -> int | None:
        """The end of text, unless it is only what a vocabulary of that kind usually has."""
        return self.end_of_text(vocab) if SETTINGS in self.files else None

    def covers(self, other: "Tokenizer", vocab: int) -> bool:
        """Whether it has a token for each of this many rows that the other has one for."""
        missing = other.tokens.keys() - self.tokens.keys()
        return all(number >= vocab for number in missing)

    def first_disagreement(self, other: "Tokenizer") -> str | None:
        """A phrase for the lowest id that the two use differently. One that only has more tokens agrees."""
        if self.tokens == other.tokens:
            return None
        other_ids = {token: number for number, token in other.tokens.items()}
        for number, token in sorted(self.tokens.items()):
            if number in other.tokens:
                if not _is_same_token(token, other.tokens[number]):
                    return f"id {number} is {token[:40]!r} in one and {other.tokens[number][:40]!r} in the other"
            elif token in other_ids and self.tokens.get(other_ids[token]) != token:
                return f"{token[:40]!r} is id {number} in one and id {other_ids[token]} in the other"
        return None

    def _settings(self) -> dict[str, Any]:
        """What names the special tokens. A later file wins."""
        settings: dict[str, Any] = {}
        for name, specials in _USUAL_SPECIALS.items():
            if name in self.files:
                settings |= specials
        for name in (SPECIAL_TOKENS, SETTINGS):
            if name in self.files:
                settings |= self.files.parsed(name, _object_or_empty)
        return settings

    def _row_of(self, token: object, vocab: int) -> int | None:
        """The id of a token that the settings name, by its text or as an object, if the model has a row for it."""
        if isinstance(token, dict):
            token = token.get("content")
        if not isinstance(token, str):
            return None
        number = self.ids.get(token, vocab)
        return number if number < vocab else None


def _object_or_empty(data: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(data).items())
    except OTHER_KIND:
        return {}


def _is_same_token(one: str, other: str) -> bool:
    """transformers respells SentencePiece's byte for a tab when it converts Gemma's vocabulary."""
    return one == other or {one, other} == {"<0x09>", "\t"}
