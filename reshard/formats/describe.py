"""Settle a checkpoint's family and architecture, from its own config or from --like."""

import dataclasses
from typing import Any

from reshard.errors import InputError
from reshard.families.fields import CLASSIFIER, MTP_KEY
from reshard.families.registry import family_expressing, family_of
from reshard.formats.checkpoint import Description
from reshard.formats.side_files import SideFiles
from reshard.model import Arch

_FREE_TO_DIFFER = ("max_positions", "mtp_layers")


def describe(own: SideFiles, like: SideFiles | None) -> Description | None:
    """None if neither has a config. Files of --like replace the checkpoint's own, if the two configs agree."""
    files = own if like is None else own | like
    config = files.config()
    if config is None:
        return None
    family = family_of(config)
    arch = family.read(config)
    if like is not None and (first := own.config()) is not None:
        saved = family_of(first).read(first)
        ignored = {name: getattr(arch, name) for name in _FREE_TO_DIFFER}
        if (saved := dataclasses.replace(saved, **ignored)) != arch:
            theirs, ours = family.write(arch), family_of(first).write(saved)
            differing = [f"{k} is {theirs.get(k)!r}, not {v!r}" for k, v in ours.items() if theirs.get(k) != v]
            raise InputError(
                f"The config of --like is not this checkpoint's: {'; '.join(differing)}. "
                "Leave --like out, or give the model that these weights belong to."
            )
    return Description(family, arch, config, files)


def describe_arch(arch: Arch, side_files: SideFiles, where: str) -> Description:
    """For a checkpoint that states its architecture, but has no config."""
    family = family_expressing(arch)
    if family is None:
        raise InputError(
            f"No family that reshard knows has the architecture saved in {where}. Give the Hugging Face model "
            "that it came from with --like, which will also name any setting that differs."
        )
    config = family.write(arch)
    return Description(family, family.read(config), config, side_files)


def with_mtp(model: Description, count: int) -> Description:
    """The description for this many MTP layers: the tensors outrank the config."""
    if count == model.arch.mtp_layers:
        return model
    return model._replace(
        arch=dataclasses.replace(model.arch, mtp_layers=count), config=model.config | {MTP_KEY: count}
    )


def as_classifier(model: Description, labels: int) -> Description:
    names = {str(label): f"LABEL_{label}" for label in range(labels)}
    changes = {"id2label": names, "label2id": {name: int(label) for label, name in names.items()}}
    architecture = model.family.architecture.rpartition("For")[0] + CLASSIFIER
    return with_config(model, model.config | changes | {"architectures": [architecture]})


def with_config(model: Description, config: dict[str, Any]) -> Description:
    arch = dataclasses.replace(model.family.read(config), mtp_layers=model.arch.mtp_layers)
    return model._replace(arch=arch, config=config)
