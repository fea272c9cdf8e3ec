"""What the edits share."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from reshard.errors import InputError, some
from reshard.families.family import Family
from reshard.formats.checkpoint import Checkpoint, Description
from reshard.formats.describe import TEXT_PARTS
from reshard.formats.megatron.args.write import megatron_args
from reshard.formats.stored import Replica
from reshard.model import STORAGE_ONLY, Arch

Config = dict[str, Any]


def require_family(checkpoint: Checkpoint, flag: str) -> None:
    model = checkpoint.model
    if not (model.family_name and model.arch.layers) or model.arch.keyed:
        why = f" {model.formats.reason}" if model.formats else ""
        raise InputError(
            f"{flag} needs a language model whose tensors a family knows, and {checkpoint.store.url} is none.{why}"
        )


def restated(checkpoint: Checkpoint, model: Description, *warnings: str, reshaped: bool = True) -> Checkpoint:
    """The checkpoint as this model, with the arguments that Megatron saved brought into line."""
    settings, optimizer = checkpoint.settings, None if reshaped else checkpoint.optimizer
    if "num_layers" in settings and model.family_name:
        old, new = megatron_args(checkpoint.model.arch), megatron_args(model.arch)
        stale = {name for name in old | new if old.get(name) != new.get(name)}
        stale |= {"encoder_num_layers"} if "num_layers" in stale else set()
        settings = {
            name: new[name] if name in stale else value
            for name, value in settings.items()
            if name in new or name not in stale
        }
    if checkpoint.optimizer and not optimizer:
        warnings += ("The optimizer state belongs to the weights as they were saved, so it is dropped.",)
    notes = list(dict.fromkeys([*checkpoint.warnings, *warnings]))
    return dataclasses.replace(checkpoint, model=model, settings=settings, optimizer=optimizer, warnings=notes)


def renamed(checkpoint: Checkpoint, name_of: Callable[[str], str | None]) -> Checkpoint:
    """With each tensor under another name. None leaves it out."""

    def each(held: Mapping[str, Any]) -> dict[str, Any]:
        return {new: value for name, value in held.items() if (new := name_of(name)) is not None}

    replicas = [
        Replica(part._replace(piece=part.piece._replace(tensor=new)), *keys)
        for part, *keys in checkpoint.replicas
        if (new := part.piece.tensor and name_of(part.piece.tensor)) is not None
    ]
    overlays = {
        source: overlay._replace(tensors=set(each(dict.fromkeys(overlay.tensors))))
        for source, overlay in checkpoint.overlays.items()
    }
    return dataclasses.replace(
        checkpoint,
        tensors={name: tensor.named(name) for name, tensor in each(checkpoint.tensors).items()},
        encodings=each(checkpoint.encodings),
        updates=each(checkpoint.updates),
        replicas=replicas,
        overlays=overlays,
    )


def text_part(config: Config) -> Config:
    return next((config[key] for key in TEXT_PARTS if isinstance(config.get(key), dict)), config)


def differences(one: Arch, other: Arch, free: Iterable[str] = ()) -> list[str]:
    return [name for name in one.differences(other) if name not in (*STORAGE_ONLY, *free)]


def expressing(family: Family, config: Config, wanted: Arch, idle: Iterable[str] = ()) -> tuple[Config, str]:
    """The config with as few keys changed as will describe this architecture, and if it cannot, why not."""
    why, target = "", family.write(wanted)
    for attempt in range(3):
        try:
            read = family.read(config)
            if not (wrong := differences(wanted, read, ["mtp_layers", "rope_fraction", *idle])):
                return config, ""
            before, why = family.write(read), f"It would differ in {some(wrong)}."
        except InputError as error:
            before, why = {}, str(error).removesuffix(" Correct it.")
        # First the keys that should differ. Then all, since one that is left as it was may outrank those.
        for name, value in target.items() if attempt < 2 else ():
            if name not in ("architectures", "model_type") and (attempt or value != before.get(name)):
                part, _, key = name.rpartition(".")
                config = config | (
                    {part: config[part] | {key: value}} if isinstance(config.get(part), dict) else {key: value}
                )
    return config, why
