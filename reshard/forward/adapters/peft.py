"""A PEFT adapter's changes, from its headers."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from reshard.containers.blob import Blob
from reshard.containers.dcp import Chunk
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.forward.adapters.changes import Change, Stored, plain_name, unchecked
from reshard.storage import Store

CONFIG, WEIGHTS, PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
# Each of these makes the merged weight something other than W + scale * B A.
_VARIANTS = (
    *("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "target_parameters", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "use_bdlora", "ensure_weight_tying"),
)
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")


def read_changes(store: Store, config: Mapping[str, Any]) -> dict[str, Change]:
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
        change = changes[plain_name(f"{found[1]}.weight")]
        change.transposed = bool(found[2])
        if found[3] == "B":
            change.b = stored
            continue
        rank, alpha = blob.shape[0], _alpha(config, found[1].removeprefix("base_model.model."))
        change.a, change.scale = stored, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return dict(changes)


def _alpha(config: Mapping[str, Any], module: str) -> float:
    """The first pattern that matches the end of the module's name decides."""
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.search(rf"(^|\.)({pattern})$", module):
            return float(alpha)
    return float(config.get("lora_alpha", 8))


def _blobs(store: Store) -> dict[str, Blob]:
    files = store.files()
    path = WEIGHTS if WEIGHTS in files else PICKLED
    if path not in files:
        raise InputError(f"{store.name(WEIGHTS)} is missing. Copy the whole adapter.")
    return file_arrays(store, path, files[path])
