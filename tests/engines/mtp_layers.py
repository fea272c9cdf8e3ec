"""transformers has no MTP layers. These are a model's own layers, flipped, under the names that its release uses."""

import re

import torch

Tensors = dict[str, torch.Tensor]
_FINAL_NORM = re.compile(r"(model|backbone)\.(language_model\.)?norm(_f)?\.weight")


def _layer(tensors: Tensors, number: int, prefix: str) -> Tensors:
    pattern = re.compile(rf"(?:model|model\.language_model|backbone)\.layers\.{number}\.(.*)")
    matches = filter(None, map(pattern.fullmatch, tensors))
    return {prefix + match[1]: tensors[match[0]].flip(0) for match in matches}


def _around(tensors: Tensors, projection: str, *norms: str) -> Tensors:
    """The projection of the embedding and the hidden state, and the norms before and after the layer."""
    final = next(tensor for key, tensor in tensors.items() if _FINAL_NORM.fullmatch(key))
    width = len(final)
    made = {f"{name}.weight": final.roll(shift) for shift, name in enumerate(norms, 1)}
    made[f"{projection}.weight"] = (torch.randn(width, 2 * width) * width**-0.5).to(final.dtype)
    return made


def _last(tensors: Tensors) -> int:
    return max(int(number) for key in tensors for number in re.findall(r"\.layers\.(\d+)\.", key))


def _qwen(tensors: Tensors) -> Tensors:
    around = _around(tensors, "mtp.fc", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden")
    return _layer(tensors, _last(tensors), "mtp.layers.0.") | around


def _qwen4(tensors: Tensors) -> Tensors:
    """It has no last norm, but a merge of the residual streams, whose norm spans them all."""
    merge = "model.language_model.hyper_connection_mixer."
    made = _layer(tensors, _last(tensors), "mtp.layers.0.")
    for key in [key for key in tensors if key.startswith(merge)]:
        made[key.replace("model.language_model.", "mtp.")] = tensors[key].flip(0)
    wide_norm = tensors[f"{merge}hc_norm.weight"]
    head = tensors["lm_head.weight"]
    width = head.shape[1]
    made["mtp.pre_fc_norm_hidden.weight"] = wide_norm.roll(1)
    made["mtp.pre_fc_norm_embedding.weight"] = wide_norm[:width].roll(2)
    made["mtp.fc_embedding.weight"] = head[:width].flip(0)
    made["mtp.fc_hidden.weight"] = head[:width].flip(1)
    return made


def _exaone(tensors: Tensors) -> Tensors:
    """Its MLP is dense, as the first layer's is."""
    around = _around(tensors, "mtp.fc", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden")
    return _layer(tensors, 0, "mtp.layers.0.") | around


def _mimo(tensors: Tensors) -> Tensors:
    """The attention of the last layer, which slides, and the dense MLP of the first."""
    prefix = "model.mtp.layers.0."
    layer = {key: tensor for key, tensor in _layer(tensors, 0, prefix).items() if ".self_attn." not in key}
    layer |= {key: tensor for key, tensor in _layer(tensors, _last(tensors), prefix).items() if ".self_attn." in key}
    layer[prefix + "pre_mlp_layernorm.weight"] = layer.pop(prefix + "post_attention_layernorm.weight")
    return layer | _around(tensors, *(prefix + name for name in ("eh_proj", "enorm", "hnorm", "final_layernorm")))


def _nemotron(tensors: Tensors) -> Tensors:
    """An attention layer and then a layer of experts, which are the twin's layers 2 and 3."""
    first = "mtp.layers.0."
    second = "mtp.layers.1."
    around = _around(tensors, first + "eh_proj", first + "enorm", first + "hnorm", second + "final_layernorm")
    return _layer(tensors, 2, first) | _layer(tensors, 3, second) | around


def _numbered_on(tensors: Tensors, final_norm: str) -> Tensors:
    last = _last(tensors)
    prefix = f"model.layers.{last + 1}."
    around = _around(tensors, prefix + "eh_proj", prefix + "enorm", prefix + "hnorm", prefix + final_norm)
    return _layer(tensors, last, prefix) | around


def _deepseek(tensors: Tensors) -> Tensors:
    prefix = f"model.layers.{_last(tensors) + 1}."
    made = _numbered_on(tensors, "shared_head.norm")
    made[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    made[prefix + "shared_head.head.weight"] = tensors["lm_head.weight"]
    return made


def made_from(tensors: Tensors, family: str) -> Tensors:
    if family.startswith("qwen4"):
        return _qwen4(tensors)
    if family.startswith("qwen"):
        return _qwen(tensors)
    if family == "exaone_moe":
        return _exaone(tensors)
    if family == "mimo_v2_flash":
        return _mimo(tensors)
    if family == "nemotron_h":
        return _nemotron(tensors)
    if family == "hy_v3":
        return _numbered_on(tensors, "final_layernorm")
    return _deepseek(tensors)
