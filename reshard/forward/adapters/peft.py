"""A PEFT adapter's changes, from its headers."""

import itertools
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
from reshard.forward.adapters.changes import Change, Stored, plain_name, unchecked
from reshard.storage import Reader

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED = "adapter_model.bin"
# Each of these makes the merged weight something other than W + scale * B A.
_VARIANTS = (
    *("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "use_bdlora", "ensure_weight_tying"),
)
_EXPERTS = re.compile(r"(.+\.experts)((?:\.base_layer)*)")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")


def read_changes(store: Reader, config: Mapping[str, Any], experts: int) -> dict[str, Change]:
    if config.get("peft_type", "LORA") != "LORA":
        raise unchecked(f"a PEFT adapter of the type {config['peft_type']!r}")
    if variant := next((name for name in _VARIANTS if config.get(name)), None):
        raise unchecked(f"a PEFT adapter with {variant}")
    changes: dict[str, Change] = defaultdict(Change)
    for key, blob in _blobs(store).items():
        stored = Stored([Chunk((0,) * len(blob.shape), blob)], blob.shape)
        if not (found := _FACTOR.fullmatch(key)):
            if "lora_" in key:
                raise unchecked(f"the adapter's tensor {key!r}")
            changes[plain_name(re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", key))].whole = stored
            continue
        if module := _EXPERTS.fullmatch(found[1].removeprefix("base_model.model.")):
            _add_experts(changes, config, module, found[3], stored, experts)
            continue
        change = changes[plain_name(f"{found[1]}.weight")]
        change.transposed = bool(found[2])
        if found[3] == "B":
            change.b = stored
            continue
        name = found[1].removeprefix("base_model.model.")
        name += ".weight" * _is_target(config, f"{name}.weight")
        change.a = stored
        change.scale = _scale(config, name, blob.shape[0])
    return dict(changes)


def _add_experts(
    changes: dict[str, Change],
    config: Mapping[str, Any],
    module: re.Match[str],
    letter: str,
    stored: Stored,
    count: int,
) -> None:
    """One pair of factors serves all the experts. A has each one's rows in turn, and B their columns interleaved."""
    targets = [name for name in ("down_proj", "gate_up_proj") if _is_target(config, f"{module[1]}.{name}")]
    if not count or len(stored.full) != 2 or len(targets) <= (depth := module[2].count(".")):
        raise unchecked(f"the adapter's factors for {module[0]!r}")
    parts = ("down_proj",) if targets[depth] == "down_proj" else ("gate_proj", "up_proj")
    for expert, (number, part) in itertools.product(range(count), enumerate(parts)):
        change = changes[plain_name(f"{module[1]}.{expert}.{part}.weight")]
        rows = np.arange(stored.full[0])
        if letter == "A":
            change.a = stored._replace(rows=np.array_split(rows, count)[expert])
            change.scale = _scale(config, f"{module[1]}.{targets[depth]}", len(rows) // count)
        else:
            columns = np.arange(expert, stored.full[1], count)
            change.b = stored._replace(rows=np.array_split(rows, len(parts))[number], columns=columns)


def _is_target(config: Mapping[str, Any], parameter: str) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in config.get("target_parameters") or ())


def _scale(config: Mapping[str, Any], name: str, rank: int) -> float:
    return _alpha(config, name) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _alpha(config: Mapping[str, Any], module: str) -> float:
    """The first pattern that matches the end of the module's name decides."""
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.search(rf"(^|\.)({pattern})$", module):
            return float(alpha)
    return float(config.get("lora_alpha", 8))


def _blobs(store: Reader) -> dict[str, Blob]:
    files = store.files()
    path = WEIGHTS if WEIGHTS in files else PICKLED
    if path not in files:
        raise InputError(f"{store.name(WEIGHTS)} is missing. Copy the whole adapter.")
    return file_arrays(store, path, files[path])
