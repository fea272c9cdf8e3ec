"""--set: keys of the Hugging Face config that change no shape."""

import copy
import difflib
from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.gaps import heeded_keys
from reshard.config import LANGUAGE_PARTS, ModelConfig, flattened
from reshard.edits import allowed, generation
from reshard.edits.common import (
    Config,
    differences,
    require_family,
    restated,
)
from reshard.errors import InputError, some
from reshard.families.fields import MTP_KEY
from reshard.families.unmapped import HARMLESS
from reshard.model import OUTRANK_A_CONFIG, Arch, logical_tensors

_OLD_ROPE, _NEW_ROPE = allowed.ROPE_OBJECTS
_OF_ROPE = ("rope_theta", "partial_rotary_factor")
_OUTLAST_A_SCALING = (*_OF_ROPE, "mrope_section", "mrope_interleaved")
_OF_THE_TENSORS = {
    "vocab_size": " Use --vocab-size.",
    "num_hidden_layers": " Use --layers.",
    MTP_KEY: " Use --mtp drop, or --fill-from.",
    **dict.fromkeys(("dtype", "torch_dtype", "quantization_config"), " Use --dtype."),
    **dict.fromkeys(
        ("model_type", "architectures", "head_dim", "qk_head_dim", "attention_bias", "qkv_bias", "mlp_bias"), ""
    ),
}
_CUTS = ("heads", "kv_heads", "head_dim", "rope_dim", "v_dim", "tied")  # these can change the meaning of equal shapes
# A tower's other settings decide how its tensors are cut, or how many tokens an image becomes.
_FREE_IN_A_TOWER = ("_eps", "_act", "_activation", "rope_theta")


def with_settings(source: Checkpoint, given: Mapping[str, Any]) -> Checkpoint:
    require_family(source, "--set")
    model = source.model
    old = model.family.read(model.config)
    settings = {name: _checked(model, old, name, value) for name, value in given.items()}
    config = _edited(model.config, settings)
    try:
        new = model.family.read(config)
    except InputError as error:
        raise InputError(f"With --set {', '.join(settings)}, {error}") from error
    _require_known(model, old, [key for key in new.unmapped if key not in old.unmapped])
    changed = differences(new, old)
    if logical_tensors(old) != logical_tensors(new) or {*changed} & {*_CUTS}:
        raise InputError(f"--set {', '.join(settings)} would change the shapes of tensors, which no setting can.")
    _require_same_image_tokens(old, new)
    allowed.require_no_new_conflict(
        model._replace(arch=old), model._replace(arch=new, config=config), f"--set {', '.join(settings)}"
    )
    for name in settings:
        _require_effect(model, settings, name, new)
    # What only the checkpoint shows still outranks the config.
    kept = {name: model.arch.get(name) for name in OUTRANK_A_CONFIG if name not in changed}
    model = model._replace(arch=new.replace(kept), config=config)
    for_generation = {}
    for name, value in settings.items():
        if key := _generation_key(name):
            for_generation[key] = value
    if for_generation:
        model = generation.with_generation(model, for_generation)
    return restated(source, model)


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _generation_key(name: str) -> str | None:
    """The key of generation_config.json that a setting is, if it is one."""
    part, _, key = name.rpartition(".")
    return key if part in ("", *LANGUAGE_PARTS) and key in generation.KEYS else None


def _is_scaling(name: str, value: Any) -> bool:
    """Whether a setting is a whole RoPE scaling, of the model or of one kind of layer."""
    *outer, last = name.split(".")
    if last in allowed.ROPE_OBJECTS:
        return True
    return isinstance(value, dict) and any(key in allowed.ROPE_OBJECTS for key in outer)


def _values_in(config: Config, name: str) -> list[Any]:
    """The values that a config has for this setting, the language model's first."""
    values = []
    for part in (ModelConfig(config).language, config):
        value: Any = part
        for key in name.split("."):
            if not isinstance(value, dict) or key not in value:
                break
            value = value[key]
        else:
            values.append(value)
    return values


def _written(model: Description, arch: Arch, name: str) -> list[Any]:
    """The values that the family would write under this setting's last name."""
    config = model.family.write(arch)
    return [value for path, value in (config | flattened(config)).items() if _last(path) == _last(name)]


def _checked(model: Description, old: Arch, name: str, value: Any) -> Any:
    """The value as the config must spell it, or a refusal."""
    current = _values_in(model.config, name)
    if current and all(one == value and type(one) is type(value) for one in current) and not _generation_key(name):
        return value
    for word in name.split("."):
        if word in _OF_THE_TENSORS:
            raise InputError(
                f"--set {name} would change what the tensors are, which no setting can.{_OF_THE_TENSORS[word]}"
            )
    if name in (*LANGUAGE_PARTS, "vision_config"):
        raise InputError(f"--set takes the keys of {name} one at a time, as in {name}.KEY=VALUE.")
    if _is_scaling(name, value):
        return allowed.checked(name, value, None, old.vocab)
    examples = [one for one in (*current, *_written(model, old, name)) if one is not None]
    usual = examples[0] if examples else None
    # An older config may have a whole number for a key that takes any.
    if type(usual) is int and type(value) is float and float in map(type, examples):
        usual = float(usual)
    return allowed.checked(name, value, usual, old.vocab)


def _edited(config: Config, settings: Mapping[str, Any]) -> Config:
    config = copy.deepcopy(config)
    for name, value in settings.items():
        key = _generation_key(name)
        if key is None:
            _set(config, name, copy.deepcopy(value))
        elif key in generation.IN_BOTH_FILES or _values_in(config, key):
            _set(config, key, value)  # in both parts, since the outer one outranks the language model's
    return config


def _require_known(model: Description, old: Arch, unknown: list[str]) -> None:
    if not unknown:
        return
    paths = [*flattened(ModelConfig(model.config).language), *model.family.write(old), *generation.KEYS]
    known = {_last(path) for path in paths} - {_last(unknown[0])}
    near = difflib.get_close_matches(_last(unknown[0]), sorted(known), 1)
    remedy = f"Is it {near[0]}?" if near else "Check the spelling."
    raise InputError(f"--set names {some(unknown)}, which a {model.family.model_type} model does not read. {remedy}")


def _require_same_image_tokens(old: Arch, new: Arch) -> None:
    before = flattened(old.image_settings)
    after = flattened(new.image_settings)
    if old.vision and new.vision and old.vision != new.vision:
        before |= vars(old.vision)
        after |= vars(new.vision)
    for key in before | after:
        if before.get(key) != after.get(key) and not key.endswith(_FREE_IN_A_TOWER):
            raise InputError(
                f"--set would change {key}, which the weights of the vision tower and the processor depend on. "
                "Of the settings for images it takes only epsilons, activations and RoPE's base."
            )


def _require_effect(model: Description, settings: Mapping[str, Any], name: str, new: Arch) -> None:
    """Refuse a setting that nothing would read."""
    key = _last(name)
    value = settings[name]
    if _generation_key(name) or _is_scaling(name, value) or value in _written(model, new, name):
        return
    current = _values_in(model.config, name)
    if current and all(one == value for one in current):
        return
    if _changes_the_model(model, settings, name, new):
        return
    if key in allowed.OF_EVERY_MODEL or (key in allowed.OF_EXPERTS and new.moe_layers):
        return
    # These are read by something other than the model's mathematics. The config shows that this family has them.
    if current and key in HARMLESS and key != "max_window_layers" and (allowed.has_rule(key) or None not in current):
        return
    unknown = [path for path in new.unmapped if f".{path}".endswith(f".{name}")]
    if any(path in heeded_keys(model) for path in unknown):
        return
    if unknown or (not current and key in HARMLESS):
        _require_known(model, new, [name])
    raise InputError(
        f"--set {name} would change nothing that the model computes: another key outranks it, or "
        f"{model.family.model_type} ignores it. Set that other key too, or leave this one out."
    )


def _changes_the_model(model: Description, settings: Mapping[str, Any], name: str, new: Arch) -> bool:
    others = {other: value for other, value in settings.items() if other != name}
    try:
        return bool(differences(new, model.family.read(_edited(model.config, others))))
    except InputError:  # the others need it
        return True


def _set(config: Config, key: str, value: Any) -> None:
    """A key of the language model's is found inside a vision-language config too."""
    first, *rest = key.split(".")
    text = ModelConfig(config).language
    if config.get(first) is text:
        parts = [text]
        first, *rest = rest or [""]
    elif text is config or (first in config and first not in text):
        parts = [config]
    elif first in config:
        parts = [config, text]
    else:
        parts = [text]
    for part in parts:
        if first in (_OLD_ROPE, _NEW_ROPE, *_OF_ROPE):
            _set_rope(part, first, rest, value)
        else:
            _put(part, [first, *rest], value)


def _set_rope(config: Config, first: str, rest: list[str], value: Any) -> None:
    """Set one of RoPE's keys, in whichever spelling the config has."""
    has_new_spelling = isinstance(config.get(_NEW_ROPE), dict) and not config.get(_OLD_ROPE)
    name = _NEW_ROPE if has_new_spelling else _OLD_ROPE
    rope = config.get(name) or {}
    path = [first, *rest] if first in _OF_ROPE else rest  # within RoPE's object
    kinds = [kind for kind in rope if isinstance(rope[kind], dict)]
    if kinds and (not path or path[0] not in rope):
        raise InputError(f"Each kind of layer has its own RoPE here. Name one: --set {name}.{kinds[0]}.rope_theta=1e6.")
    if not path:
        if not isinstance(value, dict | None):
            raise InputError(f"--set {first} takes a JSON object, or null.")
        config[name] = _rescaled(rope, value)
        return
    key = path[0]
    if len(path) == 1 and key in kinds:
        rope[key] = _rescaled(rope[key], value)
    elif key not in _OF_ROPE or has_new_spelling or key in rope:
        _put(config, [name, *path], value)
    if key in _OF_ROPE and (not has_new_spelling or key in config):  # the old spelling has these beside the object
        _put(config, path, value)


def _rescaled(rope: Config, scaling: Config | None) -> Config | None:
    """A new scaling replaces the old, and leaves the rest of RoPE's settings."""
    kept = {key: rope[key] for key in _OUTLAST_A_SCALING if key in rope}
    if not kept:
        return scaling
    return kept | (scaling or {"rope_type": "default"})


def _put(config: Config, path: list[str], value: Any) -> None:
    *outer, last = path
    for key in outer:
        if config.get(key) is None:
            config[key] = {}
        config = config[key]
        if not isinstance(config, dict):
            raise InputError(f"--set cannot reach into {key}, which is not an object.")
    config[last] = value
