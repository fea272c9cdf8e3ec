"""Bring the keys that vLLM and SGLang read into line with the model, or say where no config can."""

import copy
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.config import ModelConfig
from reshard.edits.common import flattened
from reshard.encodings.base import settings
from reshard.engines import ENGINES, SGLANG, VLLM, Misload
from reshard.errors import some
from reshard.families.family import Reading


class EngineConfig(NamedTuple):
    config: dict[str, Any]
    warnings: list[str]
    misloads: list[Misload]


def for_engines(model: Description, loader: str | None) -> EngineConfig:
    """The config to write. The checkpoint's own comes back as it is, unless --loader names a serving engine."""
    if not (model.family.readings and model.arch.layers):
        return EngineConfig(model.config, [], [])
    original = model.side_files.config()
    config, failing = mended(model, is_new=original is None)
    misloads = [_misload(model, reading, engine) for reading in failing for engine in reading.engines]
    old = flattened(model.config)
    changed = [name for name, value in flattened(config).items() if old.get(name) != value]
    # An older release's cut may have left a wrong key in the config that a Megatron checkpoint carries.
    only_lacks = all(old.get(name) is None for name in changed)
    is_release = bool(settings(model.config))  # --dtype like gives the release, its config included
    is_kept = model.is_copy or ((model.has_own_config or is_release) and model.config == original and only_lacks)
    if not is_kept or loader in (VLLM, SGLANG):
        return EngineConfig(config, [], misloads)
    warnings = []
    if changed and loader is None:
        warnings.append(
            f"config.json is kept as it is, and lacks the value of {some(changed)} that vLLM or SGLang needs for "
            "this model. Give --loader vllm or --loader sglang to have that written."
        )
    return EngineConfig(model.config, warnings, misloads)


def mended(model: Description, is_new: bool = False) -> tuple[dict[str, Any], list[Reading]]:
    """The config in which as many readings hold as can, and those that cannot."""
    config = copy.deepcopy(model.config)
    failing = []
    for reading in model.family.readings:
        part = (config.get("vision_config") or {}) if reading.tower else ModelConfig(config).language
        keys = reading.keys(part, model.arch)
        if reading.holds(part, model.arch):
            if is_new:
                part.update({name: value for name, value in keys.items() if name not in part})
        elif reading.holds({**part, **keys}, model.arch):
            part.update(keys)
        else:
            failing.append(reading)
    return config, failing


def _misload(model: Description, reading: Reading, engine: str) -> Misload:
    sentence = (
        f"For {model.family.model_type}, {ENGINES[engine]} {reading.assumption}. This model's layers are otherwise, "
        f"so {ENGINES[engine]} would build another model. It can load only --layers that keep that pattern."
    )
    # The user's own checkpoint fails there just as its copy does, so a copy needs no flag.
    is_users_own = model.is_as_saved or (reading.by_design and model.config == model.side_files.config())
    return Misload(engine, not is_users_own, sentence)
