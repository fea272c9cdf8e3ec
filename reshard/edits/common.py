"""What the edits share."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.config import ModelConfig
from reshard.containers.documents import json_bytes
from reshard.errors import InputError, some
from reshard.families.family import Family
from reshard.formats.megatron.args.write import megatron_args
from reshard.gaps import Gap
from reshard.model import OUTRANK_A_CONFIG, STORAGE_ONLY, Arch

Config = dict[str, Any]


def require_family(checkpoint: Checkpoint, flag: str) -> None:
    model = checkpoint.model
    if not (model.family_name and model.arch.layers) or model.arch.keyed:
        why = f" {model.formats.reason}" if model.formats else ""
        raise InputError(
            f"{flag} needs a language model whose tensors a family knows, and {checkpoint.store.url} is none.{why}"
        )


def restated(checkpoint: Checkpoint, model: Description, *warnings: str) -> Checkpoint:
    """The checkpoint as this model, with the arguments that Megatron saved brought into line."""
    settings = checkpoint.saved_run.args
    if checkpoint.saved_run.has_architecture and model.family_name:
        old = megatron_args(checkpoint.model.arch)
        new = megatron_args(model.arch)
        stale = {name for name in old | new if old.get(name) != new.get(name)}
        stale |= {"encoder_num_layers"} if "num_layers" in stale else set()
        settings = {
            name: new[name] if name in stale else value
            for name, value in settings.items()
            if name in new or name not in stale
        }
    notes = list(dict.fromkeys([*checkpoint.warnings, *warnings]))
    saved_run = checkpoint.saved_run._replace(args=settings)
    return dataclasses.replace(checkpoint, model=model, saved_run=saved_run, warnings=notes)


def with_document(model: Description, name: str, document: Any) -> Description:
    """Replace one JSON side file. The files that describe the weights' quantisation still go with them."""
    carried = model.side_files.with_config(model.config)
    files = model.side_files.with_made({name: json_bytes(document)})
    return model._replace(side_files=files.vouched_by(files.only(carried)))


def foreign_gaps(source: Checkpoint, other: Checkpoint) -> list[Gap]:
    """What `other` was trained with and `source` was not. No target has it, since the source gives the settings."""
    ours = source.model.origin
    theirs = other.model.origin
    gaps = [gap for gap in theirs.gaps if gap not in ours.gaps]
    for name in theirs.unmapped:
        if name not in ours.unmapped or other.saved_run.args.get(name) != source.saved_run.args.get(name):
            sentence = f"The sources were not all saved with the same {name[:80]!r}, which may change the model."
            gaps.append(Gap(name[:80], sentence))
    return gaps


def differences(one: Arch, other: Arch, free: Iterable[str] = ()) -> list[str]:
    return [name for name in one.differences(other) if name not in (*STORAGE_ONLY, *free)]


def expressing(family: Family, config: Config, wanted: Arch, idle: Iterable[str] = ()) -> tuple[Config, str]:
    """The config with as few keys changed as will describe this architecture, and if it cannot, why not."""
    why = ""
    target = family.write(wanted)
    for attempt in range(3):
        try:
            read = family.read(config)
            if not (wrong := differences(wanted, read, [*OUTRANK_A_CONFIG, *idle])):
                return config, ""
            before = family.write(read)
            why = f"It would differ in {some(wrong)}."
        except InputError as error:
            before = {}
            why = str(error).removesuffix(" Correct it.")
        # First the keys that should differ. Then all, since one that is left as it was may outrank those.
        for name, value in target.items() if attempt < 2 else ():
            if name not in ("architectures", "model_type") and (attempt or value != before.get(name)):
                config = ModelConfig(config).with_written({name: value})
    return config, why
