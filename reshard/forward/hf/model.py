"""transformers' own model for a config. Nothing that a checkpoint names is imported or downloaded."""

import copy
from typing import Any

import torch

from reshard.errors import InputError, some
from reshard.forward.hf.weights import Weights
from reshard.forward.request import Side
from reshard.forward.runner import LoadError
from reshard.forward.tensors import Tensor

SAME_MODEL = {"kimi_k2": "deepseek_v3"}
# These would bring in code or kernels from elsewhere, or a quantiser: our weights arrive dequantised.
_DROPPED = ("auto_map", "quantization_config", "architectures", "transformers_weights", "model_type")
_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}


def read_config(side: Side) -> Any:
    from transformers import CONFIG_MAPPING

    kind = str(side.config.get("model_type"))
    kind = SAME_MODEL.get(kind, kind)
    if kind not in CONFIG_MAPPING:
        raise InputError(f"This release of transformers has no model of the type {kind!r}. Upgrade transformers.")
    fields = {key: value for key, value in side.config.items() if key not in _DROPPED and "implementation" not in key}
    try:
        config = CONFIG_MAPPING[kind](**copy.deepcopy(fields))
    except Exception as error:  # its validation raises many kinds
        raise InputError(f"transformers refuses the config of {side.store.url}: {error}. Correct it.") from error
    config.use_cache = config.output_router_logits = False
    return config


def build_empty(config: Any, dtype: Any, device: Any) -> Any:
    """The model with its weights on the meta device."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, **_KERNELS)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model.eval()


def load_pretrained(empty: Any, weights: Weights, skipped: set[str], dtype: Any, device: Any) -> Any:
    """The model as from_pretrained reads it, so that transformers decides what each stored name means."""
    state = {name: _Lazy(weights, name) for name in weights.shapes if name not in skipped}
    try:
        model, report = type(empty).from_pretrained(
            None, config=empty.config, state_dict=state, dtype=dtype, output_loading_info=True, **_KERNELS
        )
    except RuntimeError as error:
        if failed := [lazy.error for lazy in state.values() if lazy.error]:
            raise failed[0] from error
        raise LoadError(f"transformers cannot load the checkpoint: {str(error)[:300]}") from error
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if report[kind]:
            raise LoadError(f"transformers reports {kind.replace('_', ' ')}: {some(sorted(map(str, report[kind])))}.")
    return model.to(device).eval()


class _Lazy:
    """Reads a tensor when it is indexed, as the safetensors slices that transformers expects do."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._weights, self._name = weights, name
        self.error: Exception | None = None  # transformers would report a failed read as a failed conversion

    def __getitem__(self, index: Any) -> Tensor:
        out = torch.empty(self._weights.shapes[self._name])
        try:
            self._weights.read(self._name, out)
        except Exception as error:
            self.error = error
            raise
        return out[index]
