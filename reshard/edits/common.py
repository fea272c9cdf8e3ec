"""What the edits share."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.config import ModelConfig
from reshard.containers.documents import json_bytes
from reshard.errors import ConfigValueError, InputError, some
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
    run = checkpoint.saved_run
    if run.has_architecture and model.family_name:
        run = run._replace(args=_restated_args(run.args, checkpoint.model.arch, model.arch))
    every_warning = list(dict.fromkeys([*checkpoint.warnings, *warnings]))
    return dataclasses.replace(checkpoint, model=model, saved_run=run, warnings=every_warning)


def _restated_args(saved: Mapping[str, Any], before: Arch, after: Arch) -> dict[str, Any]:
    old = megatron_args(before)
    new = megatron_args(after)
    stale = {name for name in old | new if old.get(name) != new.get(name)}
    if "num_layers" in stale:
        stale.add("encoder_num_layers")
    args = {}
    for name, value in saved.items():
        if name not in stale:
            args[name] = value
        elif name in new:
            args[name] = new[name]
    return args


def with_document(model: Description, name: str, document: Any) -> Description:
    """Replace one JSON side file. The files that describe the weights' quantisation still go with them."""
    carried = model.side_files.with_config(model.config)
    files = model.side_files.with_made({name: json_bytes(document)})
    return model._replace(side_files=files.vouched_by(files.only(carried)))


def foreign_gaps(source: Checkpoint, other: Checkpoint) -> list[Gap]:
    """What `other` was trained with and `source` was not. No target has it, since the source gives the settings."""
    of_source = source.model.origin
    of_other = other.model.origin
    gaps = [gap for gap in of_other.gaps if gap not in of_source.gaps]
    for name in of_other.unmapped:
        if name not in of_source.unmapped or other.saved_run.args.get(name) != source.saved_run.args.get(name):
            sentence = f"The sources were not all saved with the same {name[:80]!r}, which may change the model."
            gaps.append(Gap(gap_names.of_setting(name), sentence))
    return gaps


def differences(one: Arch, other: Arch, free: Iterable[str] = ()) -> list[str]:
    return [name for name in one.differences(other) if name not in (*STORAGE_ONLY, *free)]


def expressing(family: Family, config: Config, wanted: Arch, idle: Iterable[str] = ()) -> tuple[Config, str]:
    """The config with as few keys changed as will describe this architecture, and if it cannot, why not."""
    free = [*OUTRANK_A_CONFIG, *idle]
    keys = {name: value for name, value in family.write(wanted).items() if name not in ("architectures", "model_type")}
    why, described = _mismatch(family, config, wanted, free)
    if why:  # first the keys that should differ
        differing = {name: value for name, value in keys.items() if value != described.get(name)}
        config = ModelConfig(config).with_written(differing)
        why, _ = _mismatch(family, config, wanted, free)
    if why:  # then all, since one that is left as it was may outrank those
        config = ModelConfig(config).with_written(keys)
        why, _ = _mismatch(family, config, wanted, free)
    return config, why


def _mismatch(family: Family, config: Config, wanted: Arch, free: list[str]) -> tuple[str, Config]:
    """Why a config does not describe this architecture, if it does not, and the family's keys for what it describes."""
    try:
        described = family.read(config)
        wrong = differences(wanted, described, free)
        if not wrong:
            return "", {}
        return f"It would differ in {some(wrong)}.", family.write(described)
    except ConfigValueError as error:  # the user did not write this config, so its remedy does not apply
        return error.problem, {}
    except InputError as error:
        return str(error), {}
