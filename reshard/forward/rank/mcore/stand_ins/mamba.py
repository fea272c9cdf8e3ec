"""Mamba-2 without mamba_ssm: its convolution, its recurrence one token at a time, and its norm."""

from typing import Any

import torch
from megatron.core.ssm import mamba_mixer
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch.nn import functional

from reshard.forward.rank.tensors import Tensor

_FORWARD = mamba_mixer.MambaMixer.forward


def install() -> None:
    vars(mamba_mixer).update(
        TritonMambaSplitConv1dScan=_Scan,
        CudnnMambaSplitConv1dScan=_Scan,
        HAVE_MAMBA_SSM=True,
        ExtendedRMSNorm=_GroupedNorm,
    )
    mamba_mixer.MambaMixer.forward = _forward


def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Its helper for context parallelism keeps the tensors that it was built with, which were empty."""
    names = ("conv1d_weight", "conv1d_bias", "dt_bias", "A_log", "D")
    vars(self.cp).update({f"{name}_cp1": getattr(self, name) for name in names})
    return _FORWARD(self, *args, **kwargs)


class _Scan(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, headdim: int, d_state: int, **options: Any) -> None:
        super().__init__()
        self._size = headdim
        self._state = d_state

    def forward(
        self, inputs: Tensor, taps: Tensor, bias: Tensor, dt_bias: Tensor, A: Tensor, D: Tensor, ngroups: int, **_: Any
    ) -> Tensor:
        """`inputs` is [batch, tokens, z x B C dt]."""
        heads = len(A)
        z, channels, dt = inputs.float().split([heads * self._size, len(taps), heads], -1)
        padded = functional.pad(channels.mT, (taps.shape[1] - 1, 0))
        mixed = functional.silu(functional.conv1d(padded, taps.float()[:, None], bias.float(), groups=len(taps))).mT
        state_channels = ngroups * self._state
        x, b, c = mixed.split([heads * self._size, state_channels, state_channels], -1)
        x = x.unflatten(-1, (heads, -1))
        steps = functional.softplus(dt + dt_bias)
        # The heads of a group share its B and C.
        b = b.unflatten(-1, (ngroups, -1)).repeat_interleave(heads // ngroups, 2)
        c = c.unflatten(-1, (ngroups, -1)).repeat_interleave(heads // ngroups, 2)
        state = x.new_zeros(len(x), heads, self._size, self._state)
        outputs = []
        by_token = [tensor.unbind(1) for tensor in (x, b, c, steps)]
        for value, write, read, step in zip(*by_token, strict=True):
            decay = (step * A).exp()[..., None, None]
            written = (step[..., None] * value)[..., None] * write[:, :, None]
            state = state * decay + written
            outputs.append(torch.einsum("bhvs,bhs->bhv", state, read))
        y = torch.stack(outputs, 1) + x * D.view(heads, -1)
        return (y.flatten(2) * functional.silu(z)).to(inputs.dtype)


class _GroupedNorm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, size: int, eps: float, group_size: int, **options: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(size))
        self._eps = eps
        self._group = group_size

    def forward(self, hidden: Tensor) -> Tensor:
        groups = functional.rms_norm(hidden.float().unflatten(-1, (-1, self._group)), [self._group], None, self._eps)
        return (groups.flatten(-2) * self.weight).to(hidden.dtype)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        groups = {"tp_group": getattr(self, "tp_group", None), "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight}, prefix, {"weight": 0}, sharded_offsets, **groups
        )
