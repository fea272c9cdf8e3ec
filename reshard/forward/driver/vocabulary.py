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
        copies = {side.side_files[name] for side in (reference, target) if name in side.side_files}
        copies |= {data for folder in RUN_FOLDERS if (data := reference.store.get(f"{folder}/{name}"))}
        for data in copies:
            try:
                largest = max([largest, *_ids(name, data)])
            except (InputError, AttributeError, KeyError, TypeError, ValueError):
                continue  # a file that no tokenizer could load names no token
    return largest + 1


def _ids(name: str, data: bytes) -> Iterator[int]:
    document = json_object(data, name)
    if name == "tokenizer.json":
        vocabulary = document["model"]["vocab"]  # Unigram's is a list, in order of id
        yield from map(int, vocabulary.values()) if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
        yield from (int(token["id"]) for token in document.get("added_tokens") or ())
    elif name == "tokenizer_config.json":
        yield from map(int, document.get("added_tokens_decoder") or ())
    else:
        yield from map(int, document.values())
