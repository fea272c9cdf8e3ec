"""Bring the keys that vLLM and SGLang read into line with the model, or say where no config can."""

import copy
from typing import Any, NamedTuple

from reshard.engines import ENGINES, SGLANG, VLLM, Misload
from reshard.families.family import Reading
from reshard.formats.checkpoint import Description
from reshard.formats.edits.common import flattened, text_part


class EngineConfig(NamedTuple):
    config: dict[str, Any]
    warnings: list[str]
    misloads: list[Misload]


def for_engines(model: Description, loader: str | None) -> EngineConfig:
    """The config to write. A copy of the user's own stays as it is, unless --loader names a serving engine."""
    if not (model.family.readings and model.arch.layers):
        return EngineConfig(model.config, [], [])
    config, failing = _mended(model, is_new=model.side_files.config() is None)
    misloads = [_misload(model, reading, engine) for reading in failing for engine in reading.engines]
    if not model.is_copy or loader in (VLLM, SGLANG):
        return EngineConfig(config, [], misloads)
    warnings = []
    stale = _changed_keys(model.config, config)
    if stale and loader is None:
        warnings.append(
            f"config.json is copied as it is, but vLLM or SGLang would take another model from its {', '.join(stale)}. "
            "With --loader vllm or --loader sglang that is corrected."
        )
    return EngineConfig(model.config, warnings, misloads)


def _mended(model: Description, is_new: bool) -> tuple[dict[str, Any], list[Reading]]:
    """The config in which as many readings hold as can, and those that cannot."""
    config = copy.deepcopy(model.config)
    failing = []
    for reading in model.family.readings:
        part = (config.get("vision_config") or {}) if reading.tower else text_part(config)
        keys = reading.keys(part, model.arch)
        if reading.holds(part, model.arch):
            if is_new:
                part.update({name: value for name, value in keys.items() if name not in part})
        elif reading.holds({**part, **keys}, model.arch):
            part.update(keys)
        else:
            failing.append(reading)
    return config, failing


def _changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    values = flattened(new)
    return [name for name, value in flattened(old).items() if value is not None and values.get(name) != value]


def _misload(model: Description, reading: Reading, engine: str) -> Misload:
    sentence = (
        f"For {model.family.model_type}, {ENGINES[engine]} {reading.assumption}. This model's layers are otherwise, "
        f"so {ENGINES[engine]} would build another model. It can load only --layers that keep that pattern."
    )
    # The user's own checkpoint fails there just as its copy does, so a copy needs no flag.
    return Misload(engine, not model.is_as_saved, sentence)
