"""A PEFT adapter's changes, from its headers."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from reshard.containers.blob import Blob
from reshard.containers.dcp import Chunk
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.expressions import Expressions
from reshard.forward.adapters.changes import AdapterArray, WeightChange, plain_name, unchecked
from reshard.storage import Reader

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED = "adapter_model.bin"
# Each of these makes the merged weight something other than W + scale * B A.
_VARIANTS = (
    *("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "use_bdlora", "ensure_weight_tying"),
)
_EXPERTS = re.compile(r"(?P<module>.+\.experts)(?P<wrappers>(?:\.base_layer)*)")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)\.")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<letter>[AB])(?:\.default)?(?:\.weight)?")


def read_changes(store: Reader, config: Mapping[str, Any], experts: int) -> dict[str, WeightChange]:
    """By plain name, what the adapter does to each weight of a base that has so many experts."""
    if config.get("peft_type", "LORA") != "LORA":
        raise unchecked(f"a PEFT adapter of the type {config['peft_type']!r}")
    for variant in _VARIANTS:
        if config.get(variant):
            raise unchecked(f"a PEFT adapter with {variant}")
    changes: dict[str, WeightChange] = defaultdict(WeightChange)
    for key, blob in _blobs(store).items():
        stored = AdapterArray([Chunk((0,) * len(blob.shape), blob)], blob.shape)
        if factor := _FACTOR.fullmatch(key):
            _add_factor(changes, config, factor, stored, experts)
        elif "lora_" in key:
            raise unchecked(f"the adapter's tensor {key!r}")
        else:
            changes[plain_name(_WRAPPER.sub(".", key))].whole = stored
    return dict(changes)


def _add_factor(
    changes: dict[str, WeightChange], config: Mapping[str, Any], key: re.Match[str], stored: AdapterArray, experts: int
) -> None:
    module = key["module"].removeprefix("base_model.model.")
    if fused := _EXPERTS.fullmatch(module):
        _add_experts(changes, config, fused, key["letter"], stored, experts)
        return
    change = changes[plain_name(f"{module}.weight")]
    change.transposed = bool(key["embedding"])
    if key["letter"] == "B":
        change.b = stored
        return
    target = f"{module}.weight" if _is_target(config, f"{module}.weight") else module
    change.a = stored
    change.scale = _scale(config, target, stored.shape[0])


def _add_experts(
    changes: dict[str, WeightChange],
    config: Mapping[str, Any],
    fused: re.Match[str],
    letter: str,
    stored: AdapterArray,
    count: int,
) -> None:
    """Divide a factor that serves all the experts. A has each one's rows in turn, and B their columns interleaved."""
    module = fused["module"]
    targets = [name for name in ("down_proj", "gate_up_proj") if _is_target(config, f"{module}.{name}")]
    depth = fused["wrappers"].count(".")  # PEFT wraps the module once for each parameter that it adapts
    if not count or len(stored.full) != 2 or len(targets) <= depth:
        raise unchecked(f"the adapter's factors for {fused.string!r}")
    target = targets[depth]
    parts = ("down_proj",) if target == "down_proj" else ("gate_proj", "up_proj")
    rows = np.arange(stored.full[0])
    for expert in range(count):
        for number, part in enumerate(parts):
            change = changes[plain_name(f"{module}.{expert}.{part}.weight")]
            if letter == "A":
                change.a = stored._replace(rows=np.array_split(rows, count)[expert])
                change.scale = _scale(config, f"{module}.{target}", len(rows) // count)
            else:
                columns = np.arange(expert, stored.full[1], count)
                change.b = stored._replace(rows=np.array_split(rows, len(parts))[number], columns=columns)


def _is_target(config: Mapping[str, Any], parameter: str) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in config.get("target_parameters") or ())


def _scale(config: Mapping[str, Any], name: str, rank: int) -> float:
    return _alpha(config, name) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _alpha(config: Mapping[str, Any], module: str) -> float:
    """A module's alpha: that of the first pattern which matches the end of its name, or else the usual one."""
    alphas = config.get("alpha_pattern") or {}
    pattern = _at_the_end(tuple(alphas)).first(module)
    return float(config.get("lora_alpha", 8) if pattern is None else alphas[pattern])


@functools.lru_cache(1)
def _at_the_end(patterns: tuple[str, ...]) -> Expressions:
    return Expressions(patterns, f"alpha_pattern in {CONFIG}", r"(.*\.)?({})$")


def _blobs(store: Reader) -> dict[str, Blob]:
    files = store.files()
    path = WEIGHTS if WEIGHTS in files else PICKLED
    if path not in files:
        raise InputError(f"{store.name(WEIGHTS)} is missing. Copy the whole adapter.")
    return file_arrays(store, path, files[path])
