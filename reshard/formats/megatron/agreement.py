"""Hold a model's config against the args that its checkpoint was saved with."""

from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.describe import with_warning
from reshard.errors import InputError
from reshard.families.family import Family
from reshard.formats.megatron.args import mup
from reshard.formats.megatron.args.conflicts import conflicts, contradicted
from reshard.formats.megatron.args.table import config_name
from reshard.model import Arch


def agreeing_with(model: Description, args: Mapping[str, Any], whose: str) -> Description:
    """The model, or a refusal of a config that the args contradict. `whose` says where that config is from."""
    arch = model.arch
    family = model.family
    mup.require_same(arch, args, whose)
    saved_values = contradicted(arch, args)
    if not saved_values:
        return model
    if saved_values.get("norm.zero_centered") and family.in_core and _knows_its_norms(arch):
        stored_minus_one = arch.replace({"norm.minus_one": True})  # the same model, stored another way
        return agreeing_with(model._replace(arch=stored_minus_one), args, whose)
    as_saved = arch.replace(saved_values)
    # No shape depends on the fraction, so a Megatron target can keep one that the family's configs cannot say.
    if list(saved_values) == ["rope_fraction"] and family.write(as_saved) == family.write(arch):
        return with_warning(
            model._replace(arch=as_saved),
            f"The checkpoint was saved with rotary_percent {saved_values['rope_fraction']}, but transformers' "
            f"{family.model_type} rotates the whole head, whatever partial_rotary_factor says. Only Megatron computes "
            "this model.",
        )
    raise InputError(
        f"The config {whose} disagrees with the settings that the checkpoint was saved with: "
        f"{'; '.join(conflicts(arch, args))}. {_remedy(family, as_saved, saved_values)}"
    )


def _knows_its_norms(arch: Arch) -> bool:
    """Whether each norm is marked as following the model's switch. For any other, adding one would be a guess."""
    if arch.vision:
        return False
    for block in arch.blocks:
        for weight in block.weights():
            if weight.name.endswith("norm") and not weight.norm:
                return False
    return True


def _remedy(family: Family, as_saved: Arch, saved_values: Mapping[str, Any]) -> str:
    """Another config will do, unless no config of the family can hold the saved values."""
    try:
        nearest = family.read(family.write(as_saved))
    except InputError:
        nearest = as_saved
    fixed = [name for name, value in saved_values.items() if name != "rope_scaling" and nearest.get(name) != value]
    if not fixed:
        return "Give --like a config with the checkpoint's values."
    return (
        f"No {family.model_type} config can change {' or '.join(map(config_name, fixed))}: give --like a "
        "model of the right family, or leave it out."
    )
