"""model_config.json, to and from the architecture that nanotron computes from it."""

from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.tokenizer import SPECIAL_IDS
from reshard.errors import InputError
from reshard.families.fields import MAX_COUNT
from reshard.model import Arch

Config = Mapping[str, Any]
# nanotron has two model classes. The second adds biases, a window, stretched positions and experts to the first.
PLAIN = "is_llama_config"
EXTENDED = "is_qwen2_config"
INTERLEAVED = "rope_interleaved"
STRETCH = "rope_seq_len_interpolation_factor"
OLD_THETA = 10000.0  # before there was a key for it
SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
}
OPTIONAL = {
    "kv_heads": "num_key_value_heads",
    "max_positions": "max_position_embeddings",
    "tied": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "activation": "hidden_act",
    "rope_theta": "rope_theta",
}
MOE_SIZES = {"experts": "num_experts", "top_k": "top_k", "expert_ffn": "moe_intermediate_size"}
_OTHER_KEYS = """
    attention_bias sliding_window_size rope_scaling no_rope_layer moe_config initializer_range pretraining_tp use_cache
    z_loss_enabled z_loss_coefficient flex_attention_mask log_attn_probs ring_attn_heads_k_stride
    _attn_implementation _fused_rotary_emb _fused_rms_norm _use_qkv_packed _use_doc_masking
""".split()  # noqa: SIM905
KNOWN_KEYS = {PLAIN, EXTENDED, INTERLEAVED, STRETCH, *SPECIAL_IDS, *SIZES.values(), *OPTIONAL.values(), *_OTHER_KEYS}
_MOE_KEYS = {*MOE_SIZES.values(), "layers", "enable_shared_expert", "shared_expert_intermediate_size"}
_MOE_KEYS |= {"router_aux_loss_coef", "token_dispatcher_type"}


def unknown_keys(config: Config) -> list[str]:
    moe = config.get("moe_config")
    inner = moe.keys() - _MOE_KEYS if isinstance(moe, dict) else ()
    return sorted([*(config.keys() - KNOWN_KEYS), *(f"moe_config.{key}" for key in inner)])


def read_arch(config: Config, name: str) -> Arch:
    """The architecture that nanotron builds. Its vocabulary includes the padding. `name` is for messages."""
    _refuse_unconvertible(config, name)
    values = _CheckedConfig(config, name)
    sizes = {field: values.count(key, most=MAX_COUNT.get(field, 2**40)) for field, key in SIZES.items()}
    hidden = sizes["hidden"]
    heads = sizes["heads"]
    kv_heads = values.count("num_key_value_heads", heads)
    if hidden % (2 * heads) or heads % kv_heads:
        raise InputError(
            f"{name} has {heads} heads, {kv_heads} KV heads and a width of {hidden}, which do not divide. Correct it."
        )
    fields: dict[str, Any] = {
        **sizes,
        "kv_heads": kv_heads,
        "head_dim": hidden // heads,
        "max_positions": values.count("max_position_embeddings", 2048),
        "tied": values.typed("tie_word_embeddings", False),
        "norm_eps": values.number("rms_norm_eps", 1e-6),
        "activation": values.typed("hidden_act", "silu"),
        "rope_theta": values.number("rope_theta", OLD_THETA),
    }
    if config.get(EXTENDED):
        fields["qkv_bias"] = values.typed("attention_bias", False)
        if window := values.count("sliding_window_size", 0):
            fields |= {"window": window, "window_layers": tuple(range(sizes["layers"]))}
        if factor := values.number(STRETCH, 0.0):
            fields["rope_scaling"] = {"rope_type": "linear", "factor": factor}
        if moe := values.typed("moe_config", {}):
            fields |= _read_experts(_CheckedConfig(moe, name), sizes["layers"])
    return Arch(**fields)


def is_interleaved(config: Config, name: str) -> bool | None:
    """None if the config does not say."""
    if INTERLEAVED not in config:
        return None
    return bool(_CheckedConfig(config, name).typed(INTERLEAVED, False))


def write_config(arch: Arch, interleaved: bool, hf_config: Config) -> dict[str, Any]:
    """The nearest that nanotron has to the architecture. It raises on a key that its class lacks."""
    extended = bool(arch.qkv_bias or arch.window or arch.moe_layers)
    config: dict[str, Any] = {EXTENDED if extended else PLAIN: True}
    config |= {key: getattr(arch, field) for field, key in (SIZES | OPTIONAL).items()}
    config |= {"rope_scaling": None, INTERLEAVED: interleaved}
    # Not the padding token: nanotron would apply its number to every rank's share of the embedding.
    for key in ("bos_token_id", "eos_token_id"):
        token = hf_config.get(key)
        if isinstance(token, list) and token:
            token = token[0]
        if type(token) is int:
            config[key] = token
    if extended:
        config |= {"attention_bias": arch.qkv_bias, "sliding_window_size": arch.window or None}
        if arch.rope_scaling.get("rope_type") == "linear":
            config[STRETCH] = arch.rope_scaling.get("factor")
    if arch.moe_layers:
        config["moe_config"] = {key: getattr(arch, field) for field, key in MOE_SIZES.items()} | {
            "layers": list(arch.moe_layers),
            "enable_shared_expert": bool(arch.shared_ffn),
            "shared_expert_intermediate_size": arch.shared_ffn,
        }
    return config


def differences(first: Arch, second: Arch) -> dict[str, tuple[Any, Any]]:
    """The fields that make them compute differently, each with both its values."""
    fields = [field for field in first.differences(second) if field != "max_positions"]
    return {field: (first.get(field), second.get(field)) for field in fields}


def _refuse_unconvertible(config: Config, name: str) -> None:
    if bool(config.get(PLAIN)) == bool(config.get(EXTENDED)):
        kind = next((key for key in config if key.startswith("is_") and key not in (PLAIN, EXTENDED)), None)
        what = f"a model of the kind {kind[:40]!r}" if kind else "no one kind of model"
        raise InputError(f"{name} describes {what}. Give a checkpoint that sets either {PLAIN} or {EXTENDED}.")
    if config.get("rope_scaling") not in (None, {}, {"rope_type": "default"}):
        raise InputError(
            f"{name} sets rope_scaling, which nanotron ignores, so it does not say what these weights were trained "
            "with. Set it to null to convert the model as nanotron runs it."
        )
    if config.get(EXTENDED) and config.get("no_rope_layer") is not None:
        raise InputError(
            f"{name} sets no_rope_layer, and no family that reshard knows has layers without RoPE. "
            "Convert this model with nanotron's own tools."
        )


def _read_experts(values: "_CheckedConfig", layers: int) -> dict[str, Any]:
    listed = values.typed("layers", [-1])
    sparse = range(layers) if listed == [-1] else listed
    if not all(type(layer) is int and 0 <= layer < layers for layer in sparse):
        raise values.unusable("layers")
    if not sparse:
        return {}
    shared = values.typed("enable_shared_expert", False)
    return {
        **{field: values.count(key, most=MAX_COUNT.get(field, 2**40)) for field, key in MOE_SIZES.items()},
        "moe_layers": tuple(sorted(set(sparse))),
        "shared_ffn": values.count("shared_expert_intermediate_size") if shared else 0,
        "shared_gate": shared,
        "normalise_top_k": False,
    }


class _CheckedConfig:
    """A config's values, each refused unless it is of the kind that is asked for."""

    def __init__(self, config: Config, name: str) -> None:
        self._config = config
        self._name = name

    def count(self, key: str, default: int | None = None, most: int = 2**40) -> int:
        value = self._config.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not int or not 0 < value <= most:
            raise self.unusable(key)
        return value

    def number(self, key: str, default: float) -> float:
        value = self._config.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 <= value < 2**100:
            raise self.unusable(key)
        return float(value)

    def typed(self, key: str, default: Any) -> Any:
        value = self._config.get(key, default)
        if value is None and isinstance(default, dict):
            return default
        if type(value) is not type(default):
            raise self.unusable(key)
        return value

    def unusable(self, key: str) -> InputError:
        if key not in self._config:
            return InputError(f"{self._name} lacks {key}. Add it, or copy the file again.")
        shown = str(self._config[key])[:40]
        return InputError(f"{self._name} sets {key} to {shown!r}, which is not a usable value. Correct it.")
