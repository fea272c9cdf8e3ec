"""A model's arrays as transformers holds them in memory. Trainers and PEFT save them under those names."""

import dataclasses
from collections.abc import Iterator

from reshard.checkpoint.checkpoint import Description
from reshard.families.family import Config, Family, Fused
from reshard.families.renames import Split, renamed
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.keys import entries

LAST_OF_EXPERTS = "down_proj"  # of the parameters of fused experts


def state_dict(model: Description) -> Iterator[Entry]:
    """The entries of transformers' state dict. It has no MTP layers, and a tied head is left out."""
    in_memory = model.family.in_memory
    splits = {split.module: split for split in in_memory.splits}
    for entry in entries(_as_loaded(model), dataclasses.replace(model.arch, mtp_layers=0)):
        loaded = entry._replace(key=renamed(entry.key, in_memory.renames))
        module = loaded.key.rpartition(".")[0].rpartition(".")[2]
        if module in splits:
            yield from _parts(loaded, splits[module], model.config)
        else:
            yield loaded


def _as_loaded(model: Description) -> Family:
    """The family with fused experts, and with the prefixes that transformers gives every model."""
    family = model.family
    names = dict(family.names)
    for spelling in (family.names, *family.other_names):
        down = spelling.get("experts.down")
        if isinstance(down, Fused) and down.key.endswith(f".{LAST_OF_EXPERTS}"):
            names |= spelling
            break
    names |= family.in_memory.names
    body = "model.language_model." if model.arch.vision else "model."
    prefixes = sorted(family.prefixes, key=lambda prefixes: prefixes.body != body)
    return dataclasses.replace(family, names=names, prefixes=prefixes)


def _parts(whole: Entry, split: Split, config: Config) -> Iterator[Entry]:
    parent, _, leaf = whole.key.rsplit(".", 2)
    all_rows, *rest = whole.shape
    rows = all_rows // len(split.parts)
    heads = split.heads(config)
    for number, part in enumerate(split.parts):
        entry = whole._replace(key=f"{parent}.{part}.{leaf}", shape=(rows, *rest), top=number * rows, split=True)
        if part not in split.rotated:
            yield entry
        elif rows % (2 * heads) == 0:  # transformers cannot load any other model
            yield entry._replace(halved_heads=heads)
