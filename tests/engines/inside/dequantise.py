"""Quantised layers keep the parameters that the engine made and filled. These are read at each forward."""

import torch
import torch.nn.functional as F

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _values(codes: torch.Tensor) -> torch.Tensor:
    if codes.dtype == torch.int32:
        nibbles = codes[..., None] >> torch.arange(0, 32, 4) & 15
        return (nibbles - 8).flatten(1).float()
    if codes.dtype == torch.uint8:
        nibbles = torch.stack([codes & 15, codes >> 4], -1)
        return E2M1[nibbles.flatten(1).long()]
    return codes.float()


def _block(layer: torch.nn.Module, values: torch.Tensor, scale: torch.Tensor) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    rows, columns = values.shape
    if len(scale) != rows:
        for owner in (layer, getattr(layer, "quant_config", None)):
            if getattr(owner, "weight_block_size", None):
                return owner.weight_block_size
    return rows // scale.shape[0], columns // scale.shape[1]


def _scaled(layer: torch.nn.Module, values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    rows, columns = values.shape
    if scale.dtype == torch.uint8:
        scale = 2.0 ** (scale.float() - 127)
    scale = scale.float()
    if scale.ndim < 2:  # one for each of the matrices that were joined
        heights = getattr(layer, "logical_widths", None) or [rows // scale.numel()] * scale.numel()
        return values * scale.reshape(-1).repeat_interleave(torch.tensor(heights))[:, None]
    scale = scale.flatten(1)
    tall, wide = _block(layer, values, scale)
    return values * scale.repeat_interleave(tall, 0).repeat_interleave(wide, 1)[:rows, :columns]


def dequantise(layer: torch.nn.Module, prefix: str = "", expert: int | None = None) -> torch.Tensor:
    """A matrix in fp32, from the parameters of an engine's layer as its weight loaders left them."""

    def find(*names: str) -> torch.Tensor | None:
        for name in names:
            parameter = getattr(layer, prefix + name, None)
            if parameter is not None:
                return parameter.data if expert is None else parameter.data[expert]
        return None

    codes = find("weight_packed", "weight")
    if codes.is_floating_point() and codes.element_size() > 1:
        return codes.float()
    scale = find("weight_scale_inv", "weight_scale")
    if codes.dtype == torch.int32 and getattr(getattr(layer, prefix + "weight_packed"), "is_transposed", False):
        codes = codes.T
        scale = scale.T
    values = _scaled(layer, _values(codes), scale)
    # NVFP4's kernels take one global scale for a joined matrix, so unequal ones must show as an error.
    factor = find("weight_scale_2")
    if factor is not None:
        values = values * factor.max()
    divisor = find("weight_global_scale")
    if divisor is not None:
        values = values / divisor.max()
    return values


def run_linear(layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None, **_) -> torch.Tensor:
    """Activations stay plain."""
    if bias is not None:
        bias = bias.float()
    return F.linear(x.float(), dequantise(layer), bias).to(x.dtype)
