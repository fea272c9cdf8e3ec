"""How many token ids are in use, which may be more than a config says. Megatron trains those in its padding rows."""

from collections.abc import Iterator

from reshard.containers.documents import json_object
from reshard.errors import InputError
from reshard.forward.request import Side

FILES = ("tokenizer.json", "vocab.json", "added_tokens.json", "tokenizer_config.json")
RUN_FOLDERS = ("tokenizer", "huggingface")  # where a run saves its own, which --like does not overrule here


def ids_in_use(reference: Side, target: Side) -> int:
    """One more than the largest id of any tokenizer that goes with either side. 0 where no row could be spare."""
    if reference.format == "hf":
        return 0
    largest = -1
    for name in FILES:
        for data in _versions(name, reference, target):
            try:
                largest = max([largest, *_ids(name, data)])
            except (InputError, AttributeError, KeyError, TypeError, ValueError):
                continue  # a file that no tokenizer could load names no token
    return largest + 1


def _versions(name: str, reference: Side, target: Side) -> set[bytes]:
    """The different contents that a tokenizer's file has, in either side and in the reference's run."""
    versions = {side.side_files[name] for side in (reference, target) if name in side.side_files}
    for folder in RUN_FOLDERS:
        if data := reference.store.get(f"{folder}/{name}"):
            versions.add(data)
    return versions


def _ids(name: str, data: bytes) -> Iterator[int]:
    document = json_object(data, name)
    if name == "tokenizer.json":
        vocabulary = document["model"]["vocab"]
        if isinstance(vocabulary, dict):
            yield from map(int, vocabulary.values())
        else:  # Unigram's is a list, in order of id
            yield len(vocabulary) - 1
        yield from (int(token["id"]) for token in document.get("added_tokens") or ())
    elif name == "tokenizer_config.json":
        yield from map(int, document.get("added_tokens_decoder") or ())
    else:
        yield from map(int, document.values())
