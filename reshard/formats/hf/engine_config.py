"""Bring the keys that vLLM and SGLang read into line with the model, or say where no config can."""

import copy
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.config import ModelConfig, flattened
from reshard.encodings.base import settings
from reshard.engines import ENGINES, SGLANG, VLLM, Misload
from reshard.errors import some
from reshard.families.family import Reading


class EngineConfig(NamedTuple):
    config: dict[str, Any]
    warnings: list[str]
    misloads: list[Misload]


def for_engines(model: Description, loader: str | None) -> EngineConfig:
    """The config to write. The checkpoint's own comes back as it is, unless --loader names an engine to serve."""
    if not (model.family.readings and model.arch.layers):
        return EngineConfig(model.config, [], [])
    original = model.side_files.config()
    config, failing = mended(model, is_new=original is None)
    misloads = []
    for reading in failing:
        misloads += [_misload(model, reading, engine) for engine in reading.engines]
    old = flattened(model.config)
    changed = [name for name, value in flattened(config).items() if old.get(name) != value]
    # An older release's cut may have left a wrong key in the config that a Megatron checkpoint carries.
    only_lacks = all(old.get(name) is None for name in changed)
    is_release = bool(settings(model.config))  # --dtype like gives the release, its config included
    is_original = (model.has_own_config or is_release) and model.config == original
    is_kept = model.is_copy or (is_original and only_lacks)
    in_need = _engines_in_need(model, failing)
    if not is_kept or loader in (VLLM, SGLANG, *in_need):
        return EngineConfig(config, [], misloads)
    warnings = []
    if changed and loader is None:
        engines = in_need or [VLLM, SGLANG]
        titles = " or ".join(ENGINES[engine] for engine in engines)
        flags = " or ".join(f"--loader {engine}" for engine in engines)
        warnings.append(
            f"config.json is kept as it is, and lacks the value of {some(changed)} that {titles} needs for "
            f"this model. Give {flags} to have that written."
        )
    return EngineConfig(model.config, warnings, misloads)


def _engines_in_need(model: Description, failing: list[Reading]) -> list[str]:
    """Those that take the config for another model until it is mended."""
    engines: set[str] = set()
    for reading in model.family.readings:
        if reading not in failing and not reading.holds(_part(model.config, reading), model.arch):
            engines.update(reading.engines)
    return [engine for engine in ENGINES if engine in engines]


def _part(config: dict[str, Any], reading: Reading) -> dict[str, Any]:
    if reading.tower:
        return config.get("vision_config") or {}
    return ModelConfig(config).language


def mended(model: Description, is_new: bool = False) -> tuple[dict[str, Any], list[Reading]]:
    """The config in which as many readings hold as can, and those that cannot."""
    config = copy.deepcopy(model.config)
    failing = []
    for reading in model.family.readings:
        part = _part(config, reading)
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
    title = ENGINES[engine]
    outcome = "would build another model" if reading.silent else "would stop"
    sentence = f"For {model.family.model_type}, {title} {reading.assumption}."
    sentence += f" This model is otherwise, so {title} {outcome}."
    if not reading.by_design:
        sentence += " It can load only --layers that keep that pattern."
    return Misload(engine, reading.silent and _supports_the_source(model, reading), sentence)


def _supports_the_source(model: Description, reading: Reading) -> bool:
    """An engine that cannot run a model as it was designed does not support it, as with a family that it lacks."""
    if model.is_as_saved:
        return False
    if not reading.by_design:
        return True
    before = model.unedited_arch
    if before is None:
        return False
    is_cut = before.layers != model.arch.layers  # which layers are kept is the user's choice, and no design
    return is_cut or reading.holds(_part(model.config, reading), before)
