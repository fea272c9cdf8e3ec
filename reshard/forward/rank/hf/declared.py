"""What a config.json tells a loader about its files. The check builds its model without these keys."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard.containers.documents import json_object
from reshard.containers.shard_index import NAMED_ENTRY
from reshard.forward import configs
from reshard.forward.records import Precision
from reshard.storage import Reader

CONFIG = "config.json"
QUANTISATION = "quantization_config"
MODELOPT = "hf_quant_config.json"  # ModelOpt's older exports describe their quantisation only here


def quantisation(config: configs.Config) -> Mapping[str, Any]:
    return config.get(QUANTISATION) or configs.language(config).get(QUANTISATION) or {}


def contradictions(store: Reader, stored: Precision) -> Iterator[str]:
    """Where a folder's own config would have its weights loaded otherwise than the check reads them."""
    files = store.files()
    if CONFIG not in files:
        return
    config = json_object(bytes(store.read(CONFIG, 0, *files[CONFIG])), store.name(CONFIG))
    entry = config.get(NAMED_ENTRY)
    if entry is not None and str(entry) not in files:
        yield f"Its {NAMED_ENTRY} has transformers open {entry!r}, which is missing."
    settings = quantisation(config)
    is_quantised = bool(stored.routed or stored.others)
    if is_quantised and not settings and MODELOPT not in files:
        yield f"Its config has no {QUANTISATION}, so a loader would take its codes for weights and drop their scales."
    if not is_quantised and _covers_weights(settings):
        yield f"Its {QUANTISATION} has a loader ask for codes and scales, and no weight is stored so."


def _covers_weights(settings: Mapping[str, Any]) -> bool:
    """Whether the stored weights are said to be quantised, and not only the activations or the KV cache."""
    if not settings or settings.get("format") == "dense":
        return False
    if "config_groups" in settings or settings.get("quant_method") == "compressed-tensors":
        return any(group.get("weights") for group in (settings.get("config_groups") or {}).values())
    return settings.get("quant_algo", True) is not None
