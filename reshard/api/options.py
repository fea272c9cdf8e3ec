"""The keyword arguments that several functions share. Each is the command line's flag of the same name."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypedDict

from reshard.errors import InputError
from reshard.layout import Layout

Location = str | os.PathLike[str]
StoreOptions = Mapping[str, Any] | None


class LayoutOptions(TypedDict, total=False):
    tp: int | None
    pp: int | None
    vpp: int | None
    ep: int | None
    etp: int | None
    first_stage_layers: int | None
    last_stage_layers: int | None
    count_embedding: bool
    count_loss: bool
    pipeline_layout: str | None


class SourceOptions(TypedDict, total=False):
    like: Location | None
    iteration: int | None
    mtp: str
    adapter: Location | None
    drop_dummy_heads: bool
    rope_interleaved: bool | str | None
    src_options: StoreOptions


class WorkerOptions(TypedDict, total=False):
    executor: str
    workers: int | None
    memory_per_worker: int | str
    progress: bool


class DeviceOptions(TypedDict, total=False):
    device: str


class OptimizerOptions(TypedDict, total=False):
    optimizer: str | None
    from_master: bool


class TargetOptions(OptimizerOptions, total=False):
    dtype: str
    layer_spec: str | None
    experts: str | None
    key_scheme: str
    mtp_module: str | None
    vocab_multiple: int | None
    max_shard_size: int | str
    dst_options: StoreOptions


class PlacedOptions(LayoutOptions, SourceOptions, total=False):
    pass


class CheckOptions(PlacedOptions, WorkerOptions, DeviceOptions, total=False):
    pass


class VerifyOptions(CheckOptions, OptimizerOptions, total=False):
    pass


class ConvertOptions(CheckOptions, TargetOptions, total=False):
    pass


# The first of each is the default.
CHOICES: dict[str, tuple[str | None, ...]] = {
    "to": (None, "hf", "megatron", "megatron-legacy", "nanotron"),
    "dtype": ("keep", "bf16", "fp16", "fp32", "fp8"),
    "layer_spec": (None, "te", "local", "both"),
    "experts": (None, "grouped", "sequential"),
    "key_scheme": ("auto", "stacked", "per-layer"),
    "mtp": ("keep", "drop"),
    "optimizer": (None, "keep", "drop"),
    "mtp_module": (None, "transformer-layer", "mtp-model-layer"),
    "rope_interleaved": (None, "false", "true"),
    "executor": ("auto", "ray", "local"),
    "verify": ("bytes", "none", "forward"),
    "level": ("bytes", "forward"),
    "verify_dtype": ("fp32", "bf16"),
    "device": ("auto", "cpu", "gpu"),
}
_ALIASES = {
    "torch-dist": "megatron",
    "mcore": "megatron",
    "huggingface": "hf",
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
}
_COUNTS = ("tp", "pp", "vpp", "ep", "etp", "first_stage_layers", "last_stage_layers", "workers", "vocab_multiple")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choice(name: str, value: object) -> str:
    """The value in its usual spelling, or the default for None. Empty where the default is left to a format."""
    if value is None:
        return CHOICES[name][0] or ""
    spelt = str(value).strip().lower().replace("_", "-")
    spelt = _ALIASES.get(spelt, spelt)
    if spelt not in CHOICES[name]:
        raise InputError(f"{flag(name)} is {value!r}. Choose from {', '.join(filter(None, CHOICES[name]))}.")
    return spelt


def check(options: Mapping[str, Any], kind: type) -> None:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    for name, value in options.items():
        if name in CHOICES:
            choice(name, value)
        elif name in _COUNTS and value is not None and (type(value) is not int or not 0 < value < 2**20):
            raise InputError(f"{flag(name)} is {value!r}. Give a whole number of 1 or more, and below {2**20:,}.")


def layout_of(options: Mapping[str, Any]) -> Layout | None:
    """None if no layout option was given."""
    given = {field.name: options[field.name] for field in dataclasses.fields(Layout) if options.get(field.name)}
    return Layout(**given) if given else None
