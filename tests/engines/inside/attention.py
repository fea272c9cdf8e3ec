"""Attention in plain torch, for both engines."""

import torch


def attend(q, k, v, scale: float, window: int = -1, cap: float = 0, sinks=None) -> torch.Tensor:
    """Causal attention of the last len(q) of len(k) tokens. Each is [tokens, heads, width]."""
    k = k.float().repeat_interleave(q.shape[1] // k.shape[1], 1)
    v = v.float().repeat_interleave(q.shape[1] // v.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = distance < 0
    if window > 0:
        hidden |= distance >= window
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)
