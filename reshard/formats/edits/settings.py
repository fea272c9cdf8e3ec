"""--set: keys of the Hugging Face config that change no shape."""

import copy
import difflib
from collections.abc import Mapping
from typing import Any

from reshard.errors import InputError, some
from reshard.families.fields import MTP_KEY
from reshard.families.unmapped import HARMLESS, dotted
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.edits.common import Config, differences, require_family, restated, text_part
from reshard.model import STORAGE_ONLY, logical_tensors

_OLD_ROPE, _NEW_ROPE = "rope_scaling", "rope_parameters"  # transformers 4's and 5's
_OF_ROPE = ("rope_theta", "partial_rotary_factor")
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


def with_settings(source: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    require_family(source, "--set")
    model, config = source.model, copy.deepcopy(source.model.config)
    for key, value in settings.items():
        before = copy.deepcopy(config)
        _set(config, key, value)
        if config != before and (fixed := next((word for word in key.split(".") if word in _OF_THE_TENSORS), None)):
            raise InputError(
                f"--set {key} would change what the tensors are, which no setting can.{_OF_THE_TENSORS[fixed]}"
            )
    try:
        old, new = model.family.read(model.config), model.family.read(config)
    except InputError as error:
        raise InputError(f"With --set {', '.join(settings)}, {error}") from error
    if unknown := [key for key in new.unmapped if key not in old.unmapped]:
        known = {*dotted(text_part(model.config)), *(key.rpartition(".")[2] for key in model.family.write(old))}
        near = difflib.get_close_matches(unknown[0].rpartition(".")[2], sorted(known), 1)
        raise InputError(
            f"--set names {some(unknown)}, which a {model.family.model_type} model does not read. "
            + (f"Is it {near[0]}?" if near else "Check the spelling.")
        )
    changed = differences(new, old)
    if logical_tensors(old) != logical_tensors(new) or {*changed} & {*_CUTS}:
        raise InputError(f"--set {', '.join(settings)} would change the shapes of tensors, which no setting can.")
    # What only the checkpoint shows still outranks the config.
    kept = {
        name: model.arch.get(name) for name in ("mtp_layers", "rope_fraction", *STORAGE_ONLY) if name not in changed
    }
    meant = [key for key in settings if key.rpartition(".")[2] not in HARMLESS]
    idle = meant and not changed and config != model.config and new.unmapped == old.unmapped
    notes = [f"--set {', '.join(meant)} changes nothing that the model computes: another key outranks it."] * bool(idle)
    return restated(source, model._replace(arch=new.replace(kept), config=config), *notes, reshaped=False)


def _set(config: Config, key: str, value: Any) -> None:
    """A key of the language model's is found inside a vision-language config too."""
    first, *rest = key.split(".")
    text = text_part(config)
    if config.get(first) is text:
        parts, (first, *rest) = [text], rest or [""]
    else:
        parts = [config] * (first in config or text is config) + [text] * (
            text is not config and (first in text or first not in config)
        )
    for part in parts:
        if first in (_OLD_ROPE, _NEW_ROPE, *_OF_ROPE):
            _set_rope(part, first, rest, value)
        else:
            _put(part, [first, *rest], value)


def _set_rope(config: Config, first: str, rest: list[str], value: Any) -> None:
    """In whichever spelling the config has."""
    name = _NEW_ROPE if isinstance(config.get(_NEW_ROPE), dict) and not config.get(_OLD_ROPE) else _OLD_ROPE
    held = config.get(name) or {}
    path = [first, *rest] if first in _OF_ROPE else rest
    if (kinds := [kind for kind in held if isinstance(held[kind], dict)]) and path[:1] not in ([kind] for kind in held):
        raise InputError(f"Each kind of layer has its own RoPE here. Name one: --set {name}.{kinds[0]}.rope_theta=1e6.")
    if not path and not isinstance(value, dict | None):
        raise InputError(f"--set {first} takes a JSON object, or null.")
    if not path:
        own = {key: held[key] for key in _OF_ROPE if key in held}
        config[name] = own | (value or {"rope_type": "default"}) if own else value
    elif path[0] not in _OF_ROPE or name == _NEW_ROPE or path[0] in held:
        _put(config, [name, *path], value)
    if path and path[0] in _OF_ROPE and (name == _OLD_ROPE or path[0] in config):
        _put(config, path, value)


def _put(config: Config, path: list[str], value: Any) -> None:
    *outer, last = path
    for key in outer:
        config[key] = config = {} if config.get(key) is None else config[key]
        if not isinstance(config, dict):
            raise InputError(f"--set cannot reach into {key}, which is not an object.")
    config[last] = value
