"""Settings that a target has no place for. Their values are never shown, since a saved setting can be a secret."""

from collections.abc import Iterable

from reshard.errors import some
from reshard.formats.checkpoint import Description
from reshard.gaps import Gap


def setting_names(settings: Iterable[str]) -> str:
    return some((name[:80] for name in settings), 200)


def lost_settings(target: str, saved: Iterable[str]) -> list[Gap]:
    """A gap for each setting that the source's framework saved, and that may change the model."""
    return [
        Gap(name[:80], f"The checkpoint was saved with {name[:80]!r}, which has no counterpart in {target}.")
        for name in saved
    ]


def lost_keys(target: str, model: Description) -> list[Gap]:
    """A gap for each key of the config that reshard does not know, and that may change the model."""
    if "auto_map" not in model.arch.unmapped:
        return []
    return [Gap("auto_map", f"config.json names model code of its own, which {target} will not run.")]


def ignored_keys(target: str, model: Description) -> list[str]:
    """One warning for the unknown keys of the config that transformers ignores too, or none."""
    keys = [key for key in model.arch.unmapped if key != "auto_map"]
    if not keys:
        return []
    return [f"config.json sets {setting_names(keys)}, which neither transformers nor {target} reads."]
