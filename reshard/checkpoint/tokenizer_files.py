"""One folder's tokenizer and chat template, in place of another's.

Copying them over is not enough: a file that only the other has can outrank them. transformers prefers
chat_template.jinja to the template in tokenizer_config.json, and tokenizer.json to any other vocabulary.
"""

import re
from collections.abc import Iterable
from typing import Any

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.side_files import REPLACED, SideFiles
from reshard.checkpoint.tokens import special_ids, tokens_by_id
from reshard.containers.documents import json_bytes
from reshard.containers.unpickle import fields

_VOCABULARY = re.compile(
    r"tokenizer(\.[0-9.]+)?\.json|tokenizer\.model(\.v\w+)?|(tiktoken|spiece)\.model|[^/]*\.tiktoken|tekken\.json"
    r"|vocab\.(json|txt)"
)
_OF_THE_VOCABULARY = re.compile(rf"{_VOCABULARY.pattern}|merges\.txt|added_tokens\.json")
_TEMPLATES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]*\.jinja")
_SETTINGS = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"
_GENERATION = "generation_config.json"
_TEMPLATE = "chat_template.jinja"
_PROCESSORS_TEMPLATE = "chat_template.json"
_OF_A_TOKENIZER = re.compile(
    rf"{_OF_THE_VOCABULARY.pattern}|{_TEMPLATES.pattern}|tokenization_\w+\.py|special_tokens_map\.json"
    r"|tokenizer_config\.json"
)


def tokenizer_of(files: SideFiles) -> SideFiles:
    return files.only(filter(_OF_A_TOKENIZER.fullmatch, files))


def templates_of(files: SideFiles) -> SideFiles:
    """As files of their own."""
    return SideFiles(read=_embedded(files, _SETTINGS)) | files.only(filter(_TEMPLATES.fullmatch, files))


def overlaid(base: SideFiles, own: SideFiles, processor: bool = False) -> SideFiles:
    """The files of both, with `own` winning. `processor` says that the model has one, which needs the template too."""
    if not tokenizer_of(own) or not (processor or tokenizer_of(base)):
        return base | own
    templated = bool(templates_of(own))
    files = base.without(_outdated(base, own, templated), REPLACED) | own
    if _TEMPLATE in files:
        return files
    # A tokenizer reads no chat_template.json, and a processor no tokenizer_config.json.
    if not templated:
        made = _embedded(base, _SETTINGS) if _SETTINGS in own else {}
    elif inside := _embedded(own, _SETTINGS):
        made = inside if (processor or _PROCESSORS_TEMPLATE in base) and _PROCESSORS_TEMPLATE not in own else {}
    else:
        made = _embedded(own, _PROCESSORS_TEMPLATE)
    return files.with_made(made)


def first_disagreement(a: SideFiles, b: SideFiles) -> str | None:
    """A phrase for the lowest id that two tokenizers use differently. One that only has more tokens agrees."""
    ours = tokens_by_id(a)
    theirs = tokens_by_id(b)
    if ours == theirs:
        return None
    their_ids = {token: number for number, token in theirs.items()}
    for number, token in sorted(ours.items()):
        if number in theirs:
            if not _is_same_token(token, theirs[number]):
                return f"id {number} is {token[:40]!r} in one and {theirs[number][:40]!r} in the other"
        elif token in their_ids and ours.get(their_ids[token]) != token:
            return f"{token[:40]!r} is id {number} in one and id {their_ids[token]} in the other"
    return None


def _is_same_token(a: str, b: str) -> bool:
    """transformers respells SentencePiece's byte for a tab when it converts Gemma's vocabulary."""
    return a == b or {a, b} == {"<0x09>", "\t"}


def lacks_tokens(before: SideFiles, after: SideFiles, vocab: int) -> bool:
    """Whether the second tokenizer has no token for a row that the first has one for."""
    missing = tokens_by_id(before).keys() - tokens_by_id(after).keys()
    return any(number < vocab for number in missing)


def has_other_template(before: SideFiles, after: SideFiles) -> bool:
    old, new = (templates_of(files).get(_TEMPLATE, b"").strip() for files in (before, after))
    return bool(old and new) and old != new


def stated_end(files: SideFiles, vocab: int) -> int | None:
    """The end of text, unless it is only what a vocabulary of that kind usually has."""
    return end_of_text(files, vocab) if _SETTINGS in files else None


def end_of_text(files: SideFiles, vocab: int) -> int | None:
    return special_ids(files, vocab).get("eos_token_id")


def with_end(model: Description, base: SideFiles, whose: str) -> tuple[Description, list[str]]:
    """Generation stops at the ids in the configs, whatever the tokenizer says. So a new end of text joins them."""
    end = end_of_text(model.side_files, model.arch.vocab)
    if end is None or end == end_of_text(base, model.arch.vocab):
        return model, []
    return stopping_at(model, end, whose)


def stopping_at(model: Description, end: int, whose: str) -> tuple[Description, list[str]]:
    """The description whose generation stops at this token too, and a note if that is new."""
    key = "eos_token_id"
    files = model.side_files
    nested = next((name for name in ("text_config", "llm_config") if key in fields(model.config.get(name))), None)
    generation = files.document(_GENERATION)
    stated = generation if generation is not None else model.config[nested] if nested else model.config
    ends = stated[key] if isinstance(stated.get(key), list) else [stated.get(key)]
    if end in ends:
        return model, []
    stated = stated | {key: [end, *(number for number in ends if number is not None)]}
    if generation is not None:
        model = model._replace(side_files=files.with_made({_GENERATION: json_bytes(stated)}))
    else:
        model = model._replace(config=model.config | ({nested: stated} if nested else stated))
    name = _GENERATION if generation is not None else "config.json"
    return model, [f"The {whose} tokenizer ends a text with token {end}, so that was added to {key} in {name}."]


def _outdated(base: SideFiles, own: SideFiles, templated: bool) -> Iterable[str]:
    groups = [_TEMPLATES] * templated + [_OF_THE_VOCABULARY] * any(map(_VOCABULARY.fullmatch, own))
    for name in base:
        if name not in own and (any(g.fullmatch(name) for g in groups) or (name == _SPECIAL and _SETTINGS in own)):
            yield name


def _embedded(files: SideFiles, name: str) -> dict[str, bytes]:
    """The templates inside a JSON file, as the files that transformers would save them in."""
    held: Any = (files.document(name) or {}).get("chat_template")
    if isinstance(held, list):
        held = {str(fields(item).get("name")): fields(item).get("template") for item in held}
    return {
        _TEMPLATE if key == "default" else f"additional_chat_templates/{key}.jinja": text.encode(errors="replace")
        for key, text in (held if isinstance(held, dict) else {"default": held}).items()
        if text and isinstance(text, str) and re.fullmatch(r"[\w-]{1,100}", key)
    }
