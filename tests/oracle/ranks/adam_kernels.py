"""The compiled kernels that Transformer Engine's FusedAdam and Megatron's clipping call, written in torch.

The optimizer itself stays the real one: its state, its scaling of narrow types, and its saving and loading.
"""

import torch


def _adam(grad, value, first, second, lr, beta1, beta2, epsilon, step, decoupled, corrected, decay):
    """Advance both moments in place, and return the new value in fp32."""
    assert decoupled and corrected
    grad = grad.float()
    mean = torch.lerp(grad, first.float(), beta1)
    square = torch.lerp(grad.square(), second.float(), beta2)
    first.copy_(mean)
    second.copy_(square)
    direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + epsilon)
    return value - lr * (direction + decay * value)


def multi_tensor_adam(chunk, flag, lists, *settings):
    for grad, weight, first, second, *masters in zip(*lists, strict=True):
        held = masters[0] if masters else weight
        held.copy_(_adam(grad, held.float(), first, second, *settings))
        weight.copy_(held)


def multi_tensor_adam_param_remainder(chunk, flag, lists, *settings):
    """A master's halves are its remainder and its weight. The weight is one higher where the remainder is negative."""
    for grad, weight, first, second, remainder in zip(*lists, strict=True):
        high = weight.view(torch.int16)
        master = torch.stack([remainder, high - (remainder < 0).short()], -1).view(torch.float32)[..., 0]
        halves = _adam(grad, master, first, second, *settings)[..., None].view(torch.int16)
        remainder.copy_(halves[..., 0])
        high.copy_(halves[..., 1] + (remainder < 0))


def multi_tensor_l2norm(chunk, flag, lists, per_tensor):
    return torch.cat([tensor.float().flatten() for tensor in lists[0]]).norm()[None], None


def multi_tensor_scale(chunk, flag, lists, factor):
    for tensor, out in zip(*lists, strict=True):
        out.copy_(tensor * factor)


def create_empty_quantized_tensor(quantizer, shape, dtype, device, pinned):
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Tensor

    held = {"data": torch.zeros(shape, dtype=torch.uint8), "fp8_scale_inv": torch.ones(1), "fp8_dtype": quantizer.dtype}
    return Float8Tensor(shape, dtype, device=torch.device("cpu"), quantizer=quantizer, **held)


def quantize(values, quantizer, out, flag):
    """To E4M3, which saturates. A moment of zeros has an infinite scale."""
    scaled = (values * quantizer.scale).nan_to_num().clamp(-448, 448)
    out._data.copy_(scaled.to(torch.float8_e4m3fn).view(torch.uint8))
    out._scale_inv.copy_(1 / quantizer.scale)


KERNELS = {
    "multi_tensor_adam": multi_tensor_adam,
    "multi_tensor_adam_param_remainder": multi_tensor_adam_param_remainder,
    "multi_tensor_l2norm": multi_tensor_l2norm,
    "multi_tensor_scale": multi_tensor_scale,
    "multi_tensor_scale_tensor": multi_tensor_scale,
    "create_empty_quantized_tensor": create_empty_quantized_tensor,
    "quantize": quantize,
}
