"""Tiny Hugging Face checkpoints, with what transformers computes from them."""

from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import transformers

from tests.support import tiny

IDS = torch.randint(tiny.BASE["vocab_size"], (2, 16), generator=torch.Generator().manual_seed(0))


class Reference(NamedTuple):
    path: Path
    config: transformers.PreTrainedConfig
    expected: dict  # "logits", and "mtp0", "mtp1" and so on


@torch.no_grad()
def make(path, family, mtp=0, **changes):
    layers = changes.pop("num_hidden_layers", tiny.BASE["num_hidden_layers"])
    tiny.save(path, family, num_hidden_layers=layers + mtp, **changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    extra = list(model.model.layers[layers:])
    del model.model.layers[layers:]
    model.config.num_hidden_layers = layers
    expected = {"logits": model(IDS, use_cache=False).logits}
    if mtp:
        expected |= _add_mtp(path, model, extra)
    return Reference(path, model.config, expected)


def stored(path):
    return {
        name: tensor
        for file in Path(path).glob("*.safetensors")
        for name, tensor in safetensors.torch.load_file(file).items()
    }


def assert_same_bits(path, original, by_value=()):
    """Tensors whose names end as in `by_value` may have been widened to fp32."""
    got, wanted = stored(path), stored(original)
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        if name.endswith(by_value):
            got[name], tensor = got[name].float(), tensor.float()
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(got[name].view(torch.uint8), tensor.view(torch.uint8)), name


def _add_mtp(path, model, layers):
    """transformers has no MTP. Store spare decoder layers as the releases store MTP, and run them as the paper does."""
    tensors, config, body = stored(path), model.config, model.model
    size, hidden, ids, outputs = config.hidden_size, body(IDS, use_cache=False).last_hidden_state, IDS, {}
    rotary = body.rotary_emb(hidden, torch.arange(ids.shape[1])[None])
    mask = torch.full((1, 1, ids.shape[1], ids.shape[1]), -torch.inf).triu(1)

    def norm(values, weight):
        return torch.nn.functional.rms_norm(values, (size,), weight.float(), config.rms_norm_eps)

    for depth, layer in enumerate(layers):
        own = {name: (torch.rand(size) + 0.5).bfloat16() for name in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj"] = (torch.randn(size, 2 * size) / size**0.5).bfloat16()
        own["embed_tokens"] = tensors["model.embed_tokens.weight"].clone()
        own["shared_head.head"] = tensors["lm_head.weight"].clone()
        tensors |= {f"model.layers.{config.num_hidden_layers + depth}.{name}.weight": own[name] for name in own}
        ids = torch.nn.functional.pad(ids[:, 1:], (0, 1))
        joined = torch.cat([norm(body.embed_tokens(ids), own["enorm"]), norm(hidden, own["hnorm"])], -1)
        hidden = layer(joined @ own["eh_proj"].float().T, attention_mask=mask, position_embeddings=rotary)
        hidden = outputs[f"mtp{depth}"] = norm(hidden, own["shared_head.norm"])
    safetensors.torch.save_file(tensors, path / "model.safetensors", {"format": "pt"})
    config.num_nextn_predict_layers = len(layers)
    saved = transformers.AutoConfig.from_pretrained(path)
    saved.update({"num_hidden_layers": config.num_hidden_layers, "num_nextn_predict_layers": len(layers)})
    saved.save_pretrained(path)
    return outputs
