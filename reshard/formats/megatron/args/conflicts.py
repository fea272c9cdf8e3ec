"""Where a checkpoint's saved arguments contradict a config's architecture."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard.blocks import yarn
from reshard.blocks.megatron import When, block_gaps
from reshard.blocks.saved_args import SavedArgs
from reshard.formats.megatron.args import mup, read, table
from reshard.formats.megatron.args.refused import refuse_unsupported
from reshard.formats.megatron.args.write import megatron_args
from reshard.model import Arch


class FieldComparison(NamedTuple):
    """One value of an architecture, by the config and by the run."""

    field: str
    in_config: Any
    in_run: Any
    key: str = ""  # within the field, if that is a RoPE scaling

    @property
    def agrees(self) -> bool:
        if isinstance(self.in_config, float) and isinstance(self.in_run, float):
            return math.isclose(self.in_config, self.in_run, rel_tol=1e-6)
        return bool(self.in_config == self.in_run)

    @property
    def phrase(self) -> str:
        name = table.config_name(self.field)
        if self.key:
            name += f"'s {self.key}"
        return (
            f"{name} is {self.in_config!r} in the config but {self.in_run!r} in the checkpoint "
            f"(Megatron's {table.saved_name(self.field)})"
        )


def conflicts(arch: Arch, args: Mapping[str, Any]) -> list[str]:
    """One phrase for each setting in which the saved arguments contradict the architecture."""
    return [comparison.phrase for comparison in _disagreements(arch, SavedArgs(args))]


def contradicted(arch: Arch, args: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of those conflicts, with the saved values."""
    saved = SavedArgs(args)
    disagreements = _disagreements(arch, saved)
    values = read.saved_fields(saved)
    values["image_settings"] = {**arch.image_settings, "mrope_section": _mrope_sections(saved)}
    return {comparison.field: values[comparison.field] for comparison in disagreements}


def _disagreements(arch: Arch, saved: SavedArgs) -> list[FieldComparison]:
    written = SavedArgs(megatron_args(arch))
    refuse_unsupported(saved, written, mrope="mrope_section" in arch.image_settings)
    # Both sides go through Megatron's terms, so that what those cannot express is no conflict.
    of_config = read.saved_fields(written)
    of_run = read.saved_fields(saved)
    _add_unwritten(of_config, of_run, arch, saved)
    for field in _free_fields(of_run, arch, saved):
        of_config.pop(field, None)
    _normalise(of_config, arch)
    _normalise(of_run, arch)
    comparisons: list[FieldComparison] = []
    for field in of_run:
        if field in of_config:
            comparisons += _comparisons(field, of_config[field], of_run[field])
    return [comparison for comparison in comparisons if not comparison.agrees]


def _add_unwritten(of_config: dict[str, Any], of_run: dict[str, Any], arch: Arch, saved: SavedArgs) -> None:
    """Complete both sides with what a run can save, and what `megatron_args` leaves out."""
    block_fields = [field for field in of_run if "." in field and field in table.FIELDS]
    for field in (*mup.CONFIG_KEYS, *block_fields):
        of_config[field] = arch.get(field)
    if saved.flag(mup.ON):
        of_config["norm_eps"] = mup.norm_epsilon(arch)
    if arch.get("norm.minus_one"):
        of_config["norm.zero_centered"] = True
    if read.is_as_transformers(saved):
        of_config["rope_scaling"] = dict(arch.rope_scaling)
        if of_run.get("rope_scaling", {}).get("rope_type") == "yarn":  # here an absent key is a default, not unknown
            of_run["rope_scaling"] = yarn.DEFAULTS | of_run["rope_scaling"]
    if sections := _mrope_sections(saved):
        of_config["image_settings"] = arch.image_settings["mrope_section"]
        of_run["image_settings"] = sections


def _free_fields(of_run: Mapping[str, Any], arch: Arch, saved: SavedArgs) -> Iterator[str]:
    """The fields in which the run may differ from the config."""
    if saved.flag(mup.ON):  # mup.require_same compares the factors
        yield "attention_scale"
    if len(arch.moe_layers) == arch.layers:  # no tensor has this width
        yield "ffn"
    if not of_run.get("window") and 0 < saved.count("seq_length") <= arch.window:  # no sequence reached the window
        yield "window"
        yield "window_layers"
    for gap in block_gaps(arch, When.SAVED_RUN, run=saved):  # these are reported as gaps
        yield gap.name


def _normalise(fields: dict[str, Any], arch: Arch) -> None:
    """Give one form to values that mean the same."""
    if "attention_scale" in fields and fields["attention_scale"] is None:
        fields["attention_scale"] = arch.attention.key_dim**-0.5
    if "groups" in fields and fields["groups"] == fields["top_groups"]:  # every group is chosen
        fields["groups"] = 1
        fields["top_groups"] = 1


def _comparisons(field: str, in_config: Any, in_run: Any) -> list[FieldComparison]:
    """One for a field, or one for each setting of a RoPE scaling."""
    if not isinstance(in_config, dict):
        return [FieldComparison(field, in_config, in_run)]
    config_type = in_config.get("rope_type", "default")
    run_type = in_run.get("rope_type", "default")
    if config_type != run_type:
        return [FieldComparison(field, config_type, run_type, "rope_type")]
    unset = dict.fromkeys(("mscale", "mscale_all_dim", "attention_factor"))
    with_defaults = unset | yarn.DEFAULTS | in_config
    return [FieldComparison(field, with_defaults.get(key), value, key) for key, value in (unset | in_run).items()]


def _mrope_sections(saved: SavedArgs) -> list[Any] | None:
    sections = saved.raw("mrope_section")
    if saved.text("position_embedding_type") == "mrope" and isinstance(sections, list | tuple):
        return list(sections)
    return None
