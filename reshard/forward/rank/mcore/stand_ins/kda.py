"""Kimi delta attention without fla: its recurrence, one token at a time."""

from typing import Any

import torch
from megatron.core.ssm.gated_delta_net import kda

from reshard.forward.rank.mcore.stand_ins import deltanet
from reshard.forward.rank.tensors import Tensor


def install() -> None:
    deltanet.install()
    vars(kda).update(HAVE_FLA=True, HAVE_FLA_KDA=True, chunk_kda=_recurrence, rms_norm_gated=_gated_norm)


def _recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The inputs are [batch, tokens, heads, size]. Each channel of a key decays at its own rate."""
    queries = q.float()
    keys = k.float()
    if options["use_qk_l2norm_in_kernel"]:
        queries = deltanet.l2norm(queries)
        keys = deltanet.l2norm(keys)
    rate = A_log.exp()[:, None]
    gate = g.float() + dt_bias.view(g.shape[2:])
    bound = options["lower_bound"]
    if bound is None:
        decays = (-rate * torch.nn.functional.softplus(gate)).exp()
    else:
        decays = (bound * (rate * gate).sigmoid()).exp()
    state = keys.new_zeros(len(k), *k.shape[2:], v.shape[-1])
    outputs = []
    by_token = [tensor.unbind(1) for tensor in (queries, keys, v, decays, beta)]
    for query, key, value, decay, step in zip(*by_token, strict=True):
        state = state * decay[..., None]
        surprise = value - torch.einsum("bhk,bhkv->bhv", key, state)
        state = state + key[..., None] * (step[..., None] * surprise)[..., None, :]
        outputs.append(torch.einsum("bhk,bhkv->bhv", query, state))
    return (torch.stack(outputs, 1) * q.shape[-1] ** -0.5).to(v.dtype), None


def _gated_norm(hidden: Tensor, gate: Tensor, weight: Tensor, bias: None, activation: str, eps: float) -> Tensor:
    normed = torch.nn.functional.rms_norm(hidden.float(), weight.shape, weight.float(), eps)
    return (normed * getattr(torch, activation)(gate.float())).to(hidden.dtype)
