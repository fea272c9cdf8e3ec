"""Describe the model of a Megatron checkpoint that has no config, from its saved settings and its tensors."""

from collections.abc import Mapping
from typing import Any

from reshard.blocks.megatron import kinds
from reshard.blocks.saved_args import SavedArgs
from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.describe import describe_arch
from reshard.checkpoint.saved_run import SavedRun, Saver
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokenizer import Tokenizer
from reshard.errors import InputError
from reshard.families.registry import family_expressing, family_of
from reshard.formats.megatron import familyless
from reshard.formats.megatron.agreement import agreeing_with
from reshard.formats.megatron.args import bridge, mup
from reshard.formats.megatron.args.read import read_arch
from reshard.formats.megatron.args.refused import refuse_unsupported
from reshard.formats.megatron.args.table import saved_name
from reshard.formats.megatron.evidence import Evidence
from reshard.formats.megatron.keys import fields_in_keys
from reshard.formats.megatron.towers.internvit import guess_vit
from reshard.model import Arch


def from_settings(run: SavedRun, evidence: Evidence, side_files: SideFiles, where: str) -> Description | None:
    """The model that was saved in the folder `where`, or None if nothing there records it."""
    if any(kind.chosen_by(SavedArgs(run.args)) for kind in kinds() if not kind.SUPPORT.from_settings):
        return None
    try:
        model = _of_a_family(run, evidence, side_files, where)
    except InputError:
        model = None if evidence.tower else familyless.describe(run.args, evidence, side_files, where)
        if model is None:
            refuse_unsupported(SavedArgs(run.args), mrope=bool(evidence.tower))  # which says more
            raise
    return model or _tower_alone(run, evidence, side_files, where)


def _of_a_family(run: SavedRun, evidence: Evidence, side_files: SideFiles, where: str) -> Description | None:
    if evidence.tower and run.saver is not Saver.BRIDGE:  # no other tool records a tower
        return None
    arch = read_arch(run.args, Tokenizer(side_files).count)
    if arch is None:
        return None
    arch = arch.replace(fields_in_keys(evidence.keys) | {"mtp_layers": evidence.mtp_layers})
    if config := bridge.saved_config(run, arch):
        family = family_of(config)
        return Description(family, family.read(config), config, side_files)
    if evidence.tower:
        return None
    arch = _with_run_factors(arch, run.args)
    if not family_expressing(arch):
        arch = arch.replace({"norm.zero_centered": False})
    return agreeing_with(describe_arch(arch, side_files, where, saved_name), run.args, "that its settings give")


def _with_run_factors(arch: Arch, args: Mapping[str, Any]) -> Arch:
    """With muP's factors as multipliers where a family has those, and else without: an export then folds them."""
    if not args.get(mup.ON):
        return arch
    plain = mup.without(arch)
    multiplied = mup.as_multipliers(plain, args)
    return multiplied if family_expressing(multiplied) else plain


def _tower_alone(run: SavedRun, evidence: Evidence, side_files: SideFiles, where: str) -> Description | None:
    """Megatron's vision converter saves no args, but a tower's shapes can tell which it is."""
    if not evidence.tower or run.has_architecture or evidence.vocab_rows:
        return None
    arch = guess_vit(evidence.tower, evidence.tp)
    if arch is None:
        return None
    return describe_arch(arch, side_files, where, saved_name)
