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
from reshard.model import Arch

Args = Mapping[str, Any]


def without_own_settings(run: SavedRun, family: Family) -> SavedRun:
    """The run without the settings that Bridge gives every model of the family, whatever Megatron makes of them."""
    if run.saver is not Saver.BRIDGE:
        return run
    words = " ".join(build.own_settings for build in family.builds).split()
    args = {name: value for name, value in run.args.items() if name not in words and _setting(name, value) not in words}
    return run._replace(args=args)


def saved_config(run: SavedRun, arch: Arch) -> dict[str, Any] | None:
    """The config of the family that the classes point to, if that agrees with the saved settings."""
    args = run.args
    classes = (fields(value).get("_target_") for value in (args, *args.values()))
    words = {str(name).rpartition(".")[2] for name in classes if name} | {_setting(*item) for item in args.items()}
    kinds: list[Family | Multimodal] = [*registry.BUILT_IN, *registry.MULTIMODAL.values()]
    for kind in kinds:
        if any(build.saved_as and words.issuperset(build.saved_as.split()) for build in kind.builds):
            with contextlib.suppress(InputError):
                config = kind.write(arch) if isinstance(kind, Family) else _with_towers(kind, args, arch)
                family = registry.family_of(config)
                if not conflicts(family.read(config), without_own_settings(run, family).args):
                    return config
    return None


def _with_towers(kind: Multimodal, args: Args, arch: Arch) -> dict[str, Any]:
    """Bridge saves transformers' config of a tower, and for some models more of the whole."""
    assert kind.language
    config = {
        name: value
        for name, value in args.items()
        if re.fullmatch(r"(image|video|audio|vision)_(\w*token_id|soft_tokens_per_image)", name)
    }
    config |= {name: args[name] for name in ("text_config", "vision_config") if args.get(name)}
    config |= fields(args.get("hf_config") or args.get("hf_config_dict"))
    config = {name: _plain(value) for name, value in config.items() if name[0] != "_"}
    if "vision_config" not in config:
        raise InputError("no tower is described")
    sections = {"mrope_section": args["mrope_section"]} if args.get("mrope_section") else {}
    written = kind.language(config).write(arch.replace({"image_settings": sections}))
    text = {name: value for name, value in written.items() if name not in ("architectures", "model_type")}
    if sections := text.pop("mrope_section", None):
        text["rope_scaling"] = (text["rope_scaling"] or {"rope_type": "default"}) | {"mrope_section": sections}
    outer = {"architectures": [kind.architecture], "model_type": kind.model_type, "tie_word_embeddings": arch.tied}
    return outer | config | {kind.text_key: {"pad_token_id": None} | text | fields(config.get(kind.text_key))}


def _plain(value: Any) -> Any:
    """As JSON. YAML's copy names classes, and a dtype as one."""
    if not isinstance(value, dict):
        return value
    if str(value.get("_target_")).startswith("torch."):
        return value["_target_"].removeprefix("torch.")
    return {str(name): _plain(inner) for name, inner in value.items() if not str(name).startswith("_")}


def _setting(name: object, value: Any) -> str:
    return f"{name}={value if type(value) in (bool, int, float, str) or not value else '...'}"
