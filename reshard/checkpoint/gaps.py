"""Settings that a target has no place for. Their values are never shown, since a saved setting can be a secret."""

from collections.abc import Iterable

from reshard import gap_names
from reshard.checkpoint.checkpoint import Description
from reshard.config import ModelConfig
from reshard.errors import some
from reshard.families.unmapped import transformers_heeds
from reshard.gaps import Gap


def setting_names(settings: Iterable[str]) -> str:
    return some((name[:80] for name in settings), 200)


def lost_settings(target: str, saved: Iterable[str]) -> list[Gap]:
    """A gap for each setting that the source's framework saved, and that may change the model."""
    return [
        Gap(name, f"The checkpoint was saved with {name!r}, which has no counterpart in {target}.")
        for name in map(gap_names.of_setting, saved)
    ]


def lost_keys(target: str, model: Description) -> list[Gap]:
    """A gap for each key of the config that reshard does not know, and that may change the model."""
    gaps = []
    for key in heeded_keys(model):
        if key == "auto_map":
            sentence = f"config.json names model code of its own, which {target} will not run."
        else:
            sentence = f"config.json sets {key[:80]!r}, which may change the model and has no counterpart in {target}."
        gaps.append(Gap(gap_names.of_setting(key), sentence))
    return gaps


def ignored_keys(target: str, model: Description) -> list[str]:
    """One warning for the unknown keys of the config that transformers ignores too, or none."""
    heeded = heeded_keys(model)
    keys = [key for key in _unknown_keys(model) if key not in heeded]
    if not keys:
        return []
    return [f"config.json sets {setting_names(keys)}, which neither transformers nor {target} reads."]


def heeded_keys(model: Description) -> list[str]:
    """The unknown keys that the model's code may read. Code of its own may read any of them."""
    if any(ModelConfig(model.config).values_of("auto_map")):
        return _unknown_keys(model)
    return [key for key in _unknown_keys(model) if transformers_heeds(model.family.model_type, key)]


def _unknown_keys(model: Description) -> list[str]:
    """Those that the family does not read. Of a guess, the forward check answers for any that transformers does."""
    guess = model.family.guess
    return [key for key in model.arch.unmapped if not (guess and key in guess.judged)]
