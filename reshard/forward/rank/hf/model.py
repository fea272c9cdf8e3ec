"""transformers' own model for a config. Nothing that a checkpoint names is imported or downloaded."""

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from reshard.errors import InputError, some
from reshard.forward import configs, modules
from reshard.forward.rank.hf import mtp
from reshard.forward.rank.hf.weights import Tensors
from reshard.forward.rank.runner import LoadError, replacing
from reshard.forward.rank.tensors import Tensor
from reshard.forward.request import Side

HEAD = "lm_head.weight"
# These would bring in code or kernels from elsewhere, or a quantiser: our weights arrive dequantised.
_DROPPED = ("auto_map", "quantization_config", "architectures", "transformers_weights", "model_type")
_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}
_USUAL_LATENT_EPSILON = 1e-5  # a class that fixes a larger one is another model, which must show
# A decoder's embedding and its last norm. Qwen4's norm is inside the module that merges its streams.
_ENDS = (("embed_tokens", "norm"), ("embeddings", "norm_f"), ("embed_tokens", "hyper_connection_mixer"))


def read_config(side: Side) -> Any:
    """transformers' config object for a side."""
    return config_object(side.config, side.store.url)


def config_object(document: configs.Config, where: str) -> Any:
    from transformers import CONFIG_MAPPING

    if own := configs.own_class(document):
        raise InputError(
            f"transformers has no {own}, and the forward check never runs a model's own code. Use --verify bytes."
        )
    stated = configs.native(document)
    kind = configs.model_type(stated).runs_as or str(stated.get("model_type"))
    # AutoConfig makes this choice too: only Ministral's code has a window in some layers and not in others.
    if kind == "mistral" and "layer_types" in stated:
        kind = "ministral"
    if kind not in CONFIG_MAPPING:
        raise InputError(f"This release of transformers has no model of the type {kind!r}. Upgrade transformers.")
    fields = {key: value for key, value in stated.items() if key not in _DROPPED and "implementation" not in key}
    config_class = CONFIG_MAPPING[kind]
    try:
        config = config_class(**config_class._decode_special_floats(copy.deepcopy(fields)))
    except MemoryError:
        raise
    except Exception as error:  # its validation raises many kinds
        raise InputError(f"transformers refuses the config of {where}: {error}. Correct it.") from error
    text = config.get_text_config()
    text.use_cache = False
    text.output_router_logits = False
    return config


def language_settings(side: Side) -> dict[str, Any]:
    """The language model's config, as transformers completes it.

    A Megatron checkpoint runs even where transformers does not know its config, which is then taken as it is.
    """
    try:
        return dict(read_config(side).get_text_config().to_dict())
    except InputError:
        return dict(configs.language(side.config))


def build_empty(side: Side, dtype: Any, mtp_layers: int = 0) -> Any:
    """The model with its weights on the meta device. The layers inside any MTP layers follow the decoder's."""
    config = read_config(side)
    if mtp_layers:
        mtp.extend(config.get_text_config(), mtp_layers)
    auto = _auto_class(side.config)
    if configs.is_classifier(side.config):
        if type(config) not in auto._model_mapping:
            raise InputError(f"transformers has no classifier of the type {config.model_type!r}. Use --verify bytes.")
        config.pad_token_id = None  # so the last token is the one that it scores
        config.tie_word_embeddings = False
    with torch.device("meta"):
        model = auto.from_config(config, dtype=dtype, **_KERNELS).eval()
    if not configs.is_tower(side.config):
        _require_known(decoder(model))
    return model


def _auto_class(config: configs.Config) -> Any:
    import transformers

    if configs.is_tower(config):
        return transformers.AutoModel
    if configs.scores_tokens(config):
        return transformers.AutoModelForTokenClassification
    if configs.is_classifier(config):
        return transformers.AutoModelForSequenceClassification
    if configs.model_type(config).tower is not configs.TowerKind.NONE:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def language_part(outer: Any, device: Any) -> Any:
    """The model's decoder and head, under the names that they have in a plain language model."""
    if not hasattr(outer, "model"):
        outer = outer.language_model
    is_plain = decoder(outer) is outer.model and hasattr(outer, "lm_head")
    model = outer if is_plain else _Headed(outer)
    for module in list(model.modules()):
        if hasattr(module, "rotary_emb"):  # its frequencies are on the meta device too
            module.rotary_emb = type(module.rotary_emb)(model.config).to(device)
        if hasattr(module, "scalar_embed_scale"):  # as is the factor of Gemma's embedding
            module.embed_scale = torch.tensor(module.scalar_embed_scale, device=device)
    return model


def decoder(model: Any) -> Any:
    """The module that holds the language model's embedding, layers and last norm."""
    if not hasattr(model, "model"):
        return model.language_model.model
    return getattr(model.model, "language_model", model.model)


def ends(body: Any) -> tuple[str, str]:
    """The attributes that hold a decoder's embedding and its last norm."""
    return next((names for names in _ENDS if hasattr(body, names[1])), _ENDS[0])


def experts_per_token(config: Any) -> int:
    return int(getattr(config, "num_experts_per_tok", None) or config.top_k_experts)


def load_pretrained(empty: Any, weights: Tensors, skipped: set[str], dtype: Any, device: Any) -> Any:
    """The model as from_pretrained reads it, so that transformers decides what each stored name means."""
    # fp32 holds every stored float, but not a large whole number, such as a multiplier of Qwen4's hash.
    integers = {_leaf(name): value.dtype for name, value in empty.state_dict().items() if not value.is_floating_point()}
    state = {}
    for name in weights.shapes:
        if name not in skipped:
            state[name] = _Lazy(weights, name, integers.get(_leaf(name), torch.float32))
    try:
        options = {"output_loading_info": True, "use_kernels": False, **_KERNELS}  # no kernels from the Hub
        model, report = type(empty).from_pretrained(None, config=empty.config, state_dict=state, dtype=dtype, **options)
    except RuntimeError as error:
        if failed := [lazy.error for lazy in state.values() if lazy.error]:
            raise failed[0] from error
        raise LoadError(f"transformers cannot load the checkpoint: {str(error)[:300]}") from error
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if report[kind]:
            raise LoadError(f"transformers reports {kind.replace('_', ' ')}: {some(sorted(map(str, report[kind])))}.")
    return model.to(device).eval()


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def set_latent_epsilon(model: Any, epsilon: float | None) -> bool:
    """Give latent attention's norms this epsilon, if there is one. Returns whether that changed any."""
    if not epsilon:
        return False
    changed = False
    for name, norm in model.named_modules():
        own = getattr(norm, "variance_epsilon", epsilon)
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")) and own != epsilon and own <= _USUAL_LATENT_EPSILON:
            norm.variance_epsilon = epsilon
            changed = True
    return changed


def _require_known(body: Any) -> None:
    """Refuse a decoder with a parameter or a module that the check has no row for."""
    if getattr(body.config, "num_kv_shared_layers", 0):  # it runs each layer by itself
        raise modules.unknown("a layer that takes its keys and values from another")
    table, norm = ends(body)
    for name in body.state_dict():
        is_inside = name.startswith(("layers.", "hc_head.")) or (name.startswith(f"{norm}.") and name.count(".") > 1)
        if not is_inside and name not in (f"{table}.weight", f"{norm}.weight"):
            raise modules.unknown(f"the parameter {name!r} of {type(body).__name__}")
    for layer in body.layers:
        modules.children(layer, "transformers")


class _Headed(torch.nn.Module):  # type: ignore[misc]
    """The text side of a vision-language model; or a classifier, scoring every token."""

    def __init__(self, outer: Any) -> None:
        super().__init__()
        self.model = decoder(outer)
        self.lm_head = outer.score if hasattr(outer, "score") else outer.lm_head
        self.config = copy.copy(self.model.config)
        self.config.tie_word_embeddings = getattr(outer.config, "tie_word_embeddings", False)
        self._logits = self.lm_head.forward if hasattr(outer, "score") else partial(_outer_logits, outer)

    def forward(self, **inputs: Tensor) -> Any:
        return SimpleNamespace(logits=self._logits(self.model(**inputs).last_hidden_state))


def _outer_logits(outer: Any, states: Tensor) -> Tensor:
    """What the whole model makes of its decoder's last states. It may scale or cap the head's output."""
    with replacing(outer.model, "forward", lambda *args, **kwargs: _BodyOutput([states])):
        return outer(inputs_embeds=states).logits


class _BodyOutput(list[Tensor]):
    """A body's output that has only its last hidden states, by their position or by their name."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class _Lazy:
    """Reads a tensor when it is indexed, as the safetensors slices that transformers expects do."""

    def __init__(self, weights: Tensors, name: str, dtype: Any) -> None:
        self._weights = weights
        self._name = name
        self._dtype = dtype
        self.error: Exception | None = None  # transformers would report a failed read as a failed conversion

    def __getitem__(self, index: Any) -> Tensor:
        out = torch.empty(self._weights.shapes[self._name], dtype=self._dtype)
        try:
            self._weights.read(self._name, out)
        except Exception as error:
            self.error = error
            raise
        return out[index]
