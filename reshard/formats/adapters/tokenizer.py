"""An adapter's tokenizer and chat template, in place of its base's.

Copying them over the base's is not enough: a file that only the base has can outrank the adapter's. transformers
prefers chat_template.jinja to the template in tokenizer_config.json, and tokenizer.json to any other vocabulary.
"""

import re
from collections.abc import Iterable
from typing import Any

from reshard.containers.documents import json_bytes
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.formats.checkpoint import Description
from reshard.formats.left_behind import REPLACED
from reshard.formats.side_files import SideFiles
from reshard.formats.tokens import special_ids, token_count

_VOCABULARY = re.compile(
    r"tokenizer(\.[0-9.]+)?\.json|tokenizer\.model(\.v\w+)?|(tiktoken|spiece)\.model|[^/]*\.tiktoken|tekken\.json"
    r"|vocab\.(json|txt)"
)
_OF_THE_VOCABULARY = re.compile(rf"{_VOCABULARY.pattern}|merges\.txt|added_tokens\.json")
_TEMPLATES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]*\.jinja")
_SETTINGS, _SPECIAL, _GENERATION = "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"
_TEMPLATE, _PROCESSORS_TEMPLATE = "chat_template.jinja", "chat_template.json"
_TAKEN = re.compile(
    rf"{_OF_THE_VOCABULARY.pattern}|{_TEMPLATES.pattern}|tokenization_\w+\.py|special_tokens_map\.json"
    r"|(tokenizer|generation|processor|preprocessor|video_preprocessor)_config\.json"
)


def taken(files: SideFiles) -> SideFiles:
    """Those of an adapter's files that belong to the merged model. Its README and its run's state do not."""
    return files.only(filter(_TAKEN.fullmatch, files))


def with_tokenizer(model: Description, own: SideFiles, where: str) -> tuple[Description, list[str]]:
    """The merged model's description, and what its user should know."""
    base = model.side_files
    if not own:
        return model, []
    if (tokens := token_count(own)) > model.arch.vocab and tokens > token_count(base):
        raise InputError(
            f"The tokenizer in {where} has {tokens} tokens, but the base has only {model.arch.vocab} rows. Give the "
            "base as training resized it, or move the tokenizer's files out of the adapter to keep the base's."
        )
    templated = _has_template(own)
    files = base.without(_outdated(base, own, templated), REPLACED) | own
    if _TEMPLATE not in files:  # a tokenizer reads no chat_template.json, and a processor no tokenizer_config.json
        if not templated:
            made = _embedded(base, _SETTINGS) if _SETTINGS in own else {}
        elif inside := _embedded(own, _SETTINGS):
            made = inside if model.arch.vision and _PROCESSORS_TEMPLATE not in own else {}
        else:
            made = _embedded(own, _PROCESSORS_TEMPLATE)
        files = files.with_made(made)
    return _with_end(model._replace(side_files=files), base)


def _outdated(base: SideFiles, own: SideFiles, templated: bool) -> Iterable[str]:
    groups = [_TEMPLATES] * templated + [_OF_THE_VOCABULARY] * any(map(_VOCABULARY.fullmatch, own))
    for name in base:
        if name not in own and (any(g.fullmatch(name) for g in groups) or (name == _SPECIAL and _SETTINGS in own)):
            yield name


def _has_template(files: SideFiles) -> bool:
    return bool(_embedded(files, _SETTINGS)) or any(map(_TEMPLATES.fullmatch, files))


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


def _with_end(model: Description, base: SideFiles) -> tuple[Description, list[str]]:
    """Generation stops at the ids in the configs, whatever the tokenizer says. So a new end of text joins them."""
    key, files = "eos_token_id", model.side_files
    end = special_ids(files, model.arch.vocab).get(key)
    if end is None or end == special_ids(base, model.arch.vocab).get(key):
        return model, []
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
    return model, [f"The adapter's tokenizer ends a text with token {end}, so that was added to {key} in {name}."]
