"""MTP layers, which transformers' models leave out. Each is run as a further layer of the model, inside this."""

import re
from typing import Any

import torch

from reshard.forward.rank.tensors import Tensor

# The layer inside is like the last one, but that it attends in the plainest way that the model has.
_INSTEAD = {
    "layer_types": {
        "linear_attention": "full_attention",
        "compressed_sparse_attention": "sliding_attention",
        "heavily_compressed_attention": "sliding_attention",
    },
    "indexer_types": {"shared": "full"},
    "mlp_layer_types": {"hash_moe": "moe"},
}
# The releases' names for the tensors around it.
_AROUND = {
    "enorm.weight": r"enorm\.weight|pre_fc_norm_embedding\.weight",
    "hnorm.weight": r"hnorm\.weight|pre_fc_norm_hidden\.weight",
    "eh_proj.weight": r"eh_proj\.weight|fc\.weight",
    "e_proj.weight": r"e_proj\.weight",
    "h_proj.weight": r"h_proj\.weight",
    "norm.weight": r"(shared_head\.)?norm\.weight|final_layernorm\.weight",
    **{f"hc_head.hc_{part}": f"hc_head_{part}" for part in ("fn", "base", "scale")},
}
# A tensor of an MTP layer that is not numbered after the decoder's layers: its layer, and its name there.
APART = re.compile(r"(?:model\.|language_model\.)*mtp(?:_\w+)?\.(?:(?:layers\.)?(\d+)\.)?(.+)")
COPIES = re.compile(r"layers\.\d+\.(embed_tokens|shared_head\.head)\.weight$")


def halves(config: Any) -> int:
    """How many of the model's layers one MTP layer holds. Nemotron-H has attention and the MLP as a layer each."""
    return len(getattr(config, "mtp_layers_block_type", None) or ()) or 1


def extend(config: Any, count: int) -> None:
    """Add to a config, in place, the layers inside so many MTP layers."""
    if halves(config) > 1:
        config.layers_block_type = [*config.layers_block_type, *config.mtp_layers_block_type * count]
        return
    for name, instead in _INSTEAD.items():
        if listed := getattr(config, name, None):
            kind = instead.get(listed[-1], listed[-1])
            setattr(config, name, list(listed) + [kind] * count)
    config.num_hidden_layers += count


def renamed(name: str, layers: int, halves: int) -> str | None:
    """A stored name of an MTP layer, as one of the extended model or as `mtp.N.` and a name of Around. Else None."""
    place = _place(name, layers)
    if place is None:
        return None
    inner, rest = place
    is_norm_of_a_half = halves > 1 and rest == "norm.weight"
    if not is_norm_of_a_half:
        for attribute, stored in _AROUND.items():
            if re.fullmatch(stored, rest):
                return f"mtp.{inner // halves}.{attribute}"
    return f"model.layers.{layers + inner}.{rest}"


def _place(name: str, layers: int) -> tuple[int, str] | None:
    """Which layer after the decoder's a tensor is in, and its name there. None for a tensor of the model itself."""
    if apart := APART.fullmatch(name):
        return int(apart[1] or 0), apart[2]
    numbered = re.search(r"\blayers\.(\d+)\.(.+)", name)
    if numbered and int(numbered[1]) >= layers and "vis" not in name:
        return int(numbered[1]) - layers, numbered[2]
    return None


class Around(torch.nn.Module):  # type: ignore[misc]
    """What an MTP layer has around its inner layer, built from the model's own norm and any merge of streams."""

    def __init__(self, config: Any, norm: Any, merge: Any) -> None:
        super().__init__()
        width = config.hidden_size
        eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        self.enorm = type(norm)(width, eps=eps)
        self.hnorm = type(norm)(width, eps=eps)
        self.norm = type(norm)(width, eps=eps)
        self.hc_head = None if merge is None else type(merge)(config)
        if merge is None:
            self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        else:
            self.e_proj = torch.nn.Linear(width, width, bias=False)
            self.h_proj = torch.nn.Linear(width, width, bias=False)

    def before(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        if self.hc_head is None:
            return self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1))
        streams = self.h_proj(self.hnorm(hidden.unflatten(-1, (-1, embeddings.shape[-1]))))
        return (streams + self.e_proj(self.enorm(embeddings))[:, None]).flatten(1)

    def after(self, hidden: Tensor) -> Tensor:
        if self.hc_head is not None:
            hidden = self.hc_head(hidden.unflatten(-1, (-1, len(self.norm.weight)))[None])[0]
        return self.norm(hidden)
