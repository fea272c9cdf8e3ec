"""Which files make up a tokenizer and its chat templates, and how one folder's take the place of another's.

Copying them over is not enough: a file that only the other has can outrank them. transformers prefers
chat_template.jinja to the template in tokenizer_config.json, and tokenizer.json to any other vocabulary.
"""

import re
from collections.abc import Iterator
from typing import Any

from reshard.checkpoint.side_files import REPLACED, SideFiles
from reshard.containers.unpickle import fields

SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
_PROCESSORS_TEMPLATE = "chat_template.json"
_VOCABULARY = re.compile(
    r"tokenizer(\.[0-9.]+)?\.json|tokenizer\.model(\.v\w+)?|(tiktoken|spiece)\.model|[^/]*\.tiktoken|tekken\.json"
    r"|vocab\.(json|txt)"
)
_OF_THE_VOCABULARY = re.compile(rf"{_VOCABULARY.pattern}|merges\.txt|added_tokens\.json")
_TEMPLATES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]*\.jinja")
_OF_A_TOKENIZER = re.compile(
    rf"{_OF_THE_VOCABULARY.pattern}|{_TEMPLATES.pattern}|tokenization_\w+\.py|special_tokens_map\.json"
    r"|tokenizer_config\.json"
)
_OF_A_MERGED_MODEL = re.compile(
    r"(generation|processor|preprocessor|video_preprocessor)_config\.json"
    r"|modules\.json|(sentence_bert_config|config_sentence_transformers)\.json|\d+_\w+/.*"  # an embedder's
)


def tokenizer_files(files: SideFiles) -> SideFiles:
    return files.only(filter(_OF_A_TOKENIZER.fullmatch, files))


def template_files(files: SideFiles) -> SideFiles:
    """The chat templates, each as a file of its own."""
    embedded = SideFiles(made=_embedded_templates(files, SETTINGS))
    return embedded | files.only(filter(_TEMPLATES.fullmatch, files))


def merged_model_files(adapter: SideFiles) -> SideFiles:
    """Those of an adapter's files that belong to the merged model. Its README and its run's state do not."""
    configs = adapter.only(filter(_OF_A_MERGED_MODEL.fullmatch, adapter))
    return tokenizer_files(adapter) | configs | SideFiles(unsorted=adapter.unsorted)


def overlaid(under: SideFiles, over: SideFiles, has_processor: bool = False) -> SideFiles:
    """The files of both, with `over` winning. A model that has a processor needs the chat template for that too."""
    if not tokenizer_files(over):
        return under | over
    if not has_processor and not tokenizer_files(under):
        return under | over
    files = under.without(_outranking(under, over), REPLACED) | over
    if TEMPLATE in files:
        return files
    return files.with_made(_templates_to_write(under, over, has_processor))


def _outranking(under: SideFiles, over: SideFiles) -> Iterator[str]:
    """The files that only `under` has, and that a loader would read in place of those of `over`."""
    new_templates = bool(template_files(over))
    new_vocabulary = any(map(_VOCABULARY.fullmatch, over))
    for name in under:
        if name in over:
            continue
        if new_templates and _TEMPLATES.fullmatch(name):
            yield name
        if new_vocabulary and _OF_THE_VOCABULARY.fullmatch(name):
            yield name
        if SETTINGS in over and name == SPECIAL_TOKENS:
            yield name


def _templates_to_write(under: SideFiles, over: SideFiles, has_processor: bool) -> dict[str, bytes]:
    """The templates that need a file of their own, so that every loader finds them.

    A tokenizer reads no chat_template.json, and a processor no tokenizer_config.json.
    """
    if not template_files(over):
        # The template goes on, though the file that it lies in is replaced.
        return _embedded_templates(under, SETTINGS) if SETTINGS in over else {}
    in_settings = _embedded_templates(over, SETTINGS)
    if not in_settings:
        return _embedded_templates(over, _PROCESSORS_TEMPLATE)
    if _PROCESSORS_TEMPLATE in over:
        return {}
    if has_processor or _PROCESSORS_TEMPLATE in under:
        return in_settings
    return {}


def _embedded_templates(files: SideFiles, name: str) -> dict[str, bytes]:
    """The templates inside a JSON file, as the files that transformers would save them in."""
    document = files.document(name) or {}
    templates = {}
    for title, text in _by_title(document.get("chat_template")).items():
        if text and isinstance(text, str) and re.fullmatch(r"[\w-]{1,100}", title):
            path = TEMPLATE if title == "default" else f"additional_chat_templates/{title}.jinja"
            templates[path] = text.encode(errors="replace")
    return templates


def _by_title(chat_template: Any) -> dict[str, Any]:
    """The key holds one template, or several: as an object, or as a list of objects."""
    if isinstance(chat_template, list):
        return {str(fields(item).get("name")): fields(item).get("template") for item in chat_template}
    if isinstance(chat_template, dict):
        return chat_template
    return {"default": chat_template}
