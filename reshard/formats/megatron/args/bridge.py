"""The families that Megatron Bridge has classes of its own for, told from a run_config.yaml."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.saved_run import SavedRun, Saver
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.families import registry
from reshard.families.family import Family
from reshard.families.multimodal import Multimodal
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.run_config import class_name
from reshard.model import Arch

Args = Mapping[str, Any]
_OF_MEDIA_TOKENS = re.compile(r"(image|video|audio|vision)_(\w*token_id|soft_tokens_per_image)")


def without_own_settings(run: SavedRun, family: Family) -> SavedRun:
    """The run without the settings that Bridge gives every model of the family, whatever Megatron makes of them."""
    if run.saver is not Saver.BRIDGE:
        return run
    words = " ".join(build.own_settings for build in family.builds).split()
    args = {name: value for name, value in run.args.items() if name not in words and _setting(name, value) not in words}
    return run._replace(args=args)


def saved_config(run: SavedRun, arch: Arch) -> dict[str, Any] | None:
    """The config of the family that the classes point to, if that agrees with the saved settings."""
    words = _words(run.args)
    # A model with a tower can have the classes of its language model too, so those with one come first.
    kinds: list[Family | Multimodal] = [*registry.MULTIMODAL.values(), *registry.BUILT_IN]
    for kind in kinds:
        if not any(build.saved_as and words.issuperset(build.saved_as.split()) for build in kind.builds):
            continue
        with contextlib.suppress(InputError):  # then it is no model of this family
            config = kind.write(arch) if isinstance(kind, Family) else _with_towers(kind, run.args, arch)
            family = registry.family_of(config)
            if not conflicts(family.read(config), without_own_settings(run, family).args):
                return config
    return None


def _words(args: Args) -> set[str]:
    """The saved classes and settings, as `Build.saved_as` writes them."""
    words = {_setting(name, value) for name, value in args.items()}
    for section in (args, *args.values()):
        if target := fields(section).get("_target_"):
            words.add(class_name(target))
    return words


def _with_towers(kind: Multimodal, args: Args, arch: Arch) -> dict[str, Any]:
    """A vision-language config: what Bridge has saved of it, around the language model's that `arch` gives."""
    saved = _saved_parts(args)
    if "vision_config" not in saved:
        raise InputError("no tower is described")
    language = {"pad_token_id": None} | _language_config(kind, saved, args, arch) | fields(saved.get(kind.text_key))
    outer = {"architectures": [kind.architecture], "model_type": kind.model_type, "tie_word_embeddings": arch.tied}
    return outer | saved | {kind.text_key: language}


def _saved_parts(args: Args) -> dict[str, Any]:
    """Bridge saves transformers' config of a tower, and for some models more of the whole."""
    config = {name: value for name, value in args.items() if _OF_MEDIA_TOKENS.fullmatch(name)}
    config |= {name: args[name] for name in ("text_config", "vision_config", "audio_config") if args.get(name)}
    config |= fields(args.get("hf_config") or args.get("hf_config_dict"))
    return {name: _plain(value) for name, value in config.items() if not name.startswith("_")}


def _language_config(kind: Multimodal, saved: dict[str, Any], args: Args, arch: Arch) -> dict[str, Any]:
    assert kind.language
    image_settings = {"mrope_section": args["mrope_section"]} if args.get("mrope_section") else {}
    written = kind.language(saved).write(arch.replace({"image_settings": image_settings}))
    config = {name: value for name, value in written.items() if name not in ("architectures", "model_type")}
    if sections := config.pop("mrope_section", None):
        scaling = config["rope_scaling"] or {"rope_type": "default"}
        config["rope_scaling"] = scaling | {"mrope_section": sections}
    return config


def _plain(value: Any) -> Any:
    """A value as JSON has it. YAML's copy names classes, and a dtype as one."""
    if not isinstance(value, dict):
        return value
    if str(value.get("_target_")).startswith("torch."):
        return value["_target_"].removeprefix("torch.")
    return {str(name): _plain(inner) for name, inner in value.items() if not str(name).startswith("_")}


def _setting(name: object, value: Any) -> str:
    """One setting as a word. Any list or section that is not empty has the same one."""
    if value and type(value) not in (bool, int, float, str):
        return f"{name}=..."
    return f"{name}={value}"
