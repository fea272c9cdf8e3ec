"""Transformer Engine's layers in plain torch, for the specs that megatron-core has only with them."""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention

from reshard.forward.rank.tensors import Tensor


class TorchNorm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, config: Any, hidden_size: int, eps: float = 0, **options: Any) -> None:
        super().__init__()
        self._shift = _shift(config)
        self.eps = eps or config.layernorm_epsilon
        self.weight = torch.nn.Parameter(torch.empty(hidden_size))
        self.bias = _norm_bias(config, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return _norm(hidden, self.weight.float() + self._shift, self.bias, self.eps)


class NormLinear(ColumnParallelLinear):  # type: ignore[misc]
    def __init__(self, inputs: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(inputs, *args, **kwargs)
        self.layer_norm_weight = torch.nn.Parameter(torch.empty(inputs))
        self.layer_norm_bias = _norm_bias(self.config, inputs)

    def forward(self, hidden: Tensor) -> Any:
        weight = self.layer_norm_weight.float() + _shift(self.config)
        return super().forward(_norm(hidden, weight, self.layer_norm_bias, self.config.layernorm_epsilon))


class Duplicated(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int, **options: Any) -> None:
        super().__init__()
        assert not options.get("bias"), "a duplicated linear layer with a bias needs Transformer Engine"
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs))

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return torch.nn.functional.linear(hidden, self.weight.to(hidden.dtype)), None


class CoreAttention(DotProductAttention):  # type: ignore[misc]
    """Latent attention passes two sizes that only Transformer Engine takes. kv_channels stands for the second."""

    def __init__(self, *args: Any, k_channels: Any = None, v_channels: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


_FOR_ENGINE = {
    "TENorm": TorchNorm,
    "_csa_qk_norm": TorchNorm,
    "TELinear": Duplicated,
    "TEColumnParallelLinear": ColumnParallelLinear,
    "TELayerNormColumnParallelLinear": NormLinear,
    "TERowParallelLinear": RowParallelLinear,
    "TEDotProductAttention": CoreAttention,
}
# The newest Transformer Engine has a module for this one matrix, whose weight Megatron renames in every state dict.
# Without it, the matrix is a parameter of that name.
_ALWAYS = {"_dsv4_o_group_proj": None}
_TRANSFORMER = "megatron.core.transformer"
_MOE_LAYER = f"{_TRANSFORMER}.moe.moe_layer"
_NEWER_MODULES = (
    f"{_TRANSFORMER}.experimental_attention_variant.deepseek_v4_hybrid_attention",
    f"{_TRANSFORMER}.experimental_attention_variant.absorbed_mla",
)
_USING_ENGINE = (_MOE_LAYER, f"{_TRANSFORMER}.multi_latent_attention", *_NEWER_MODULES)


def hybrid_spec(config: Any, te: bool) -> Any:
    """A copy of HybridModel's stack spec. Without `te`, it has these layers in place of Transformer Engine's."""
    specs = importlib.import_module("megatron.core.models.hybrid.hybrid_layer_specs")
    stand_ins = {}  # by the identity of what each replaces, since a spec also holds what cannot be hashed
    by_name = _ALWAYS if te else _ALWAYS | _FOR_ENGINE
    for name, stand_in in by_name.items():
        if vars(specs)[name] is not None:
            stand_ins[id(vars(specs)[name])] = stand_in
    spec = swapped(specs.hybrid_stack_spec, lambda part: stand_ins.get(id(part), part))
    layers = spec.submodules
    layers.moe_layer.submodules.mlp = get_moe_module_spec(te, config.num_moe_experts or 1, config.moe_grouped_gemm)
    if config.qk_layernorm and not te:  # Megatron would add Transformer Engine's
        vars(layers.attention_layer.submodules.self_attention.submodules).update(
            q_layernorm=TorchNorm, k_layernorm=TorchNorm
        )
        for layer in (layers.mla_layer, layers.dsa_layer):
            vars(layer.submodules.self_attention.submodules).update(q_layernorm=TorchNorm, kv_layernorm=TorchNorm)
    return spec


def with_norms(spec: Any) -> Any:
    """A copy of a spec with TorchNorm for megatron-core's own norms, which are not zero-centred, and some Apex's."""

    def swap(part: Any) -> Any:
        is_norm = getattr(part, "__name__", "") in ("WrappedTorchNorm", "FusedLayerNorm")
        return TorchNorm if is_norm else part

    return swapped(spec, swap)


def swapped(spec: Any, swap: Callable[[Any], Any]) -> Any:
    """A copy of a spec, with each of its modules put through `swap`."""
    if isinstance(spec, functools.partial):
        keywords = {name: swapped(part, swap) for name, part in spec.keywords.items()}
        return functools.partial(spec.func, *spec.args, **keywords)
    if type(spec) is list:
        return [swapped(part, swap) for part in spec]
    if dataclasses.is_dataclass(type(spec)):
        return dataclasses.replace(spec, **{name: swapped(part, swap) for name, part in vars(spec).items()})
    return swap(spec)


@contextlib.contextmanager
def in_modules() -> Iterator[None]:
    """Stand in for Transformer Engine's duplicated layer, in the modules that ask for it by name as they are built."""
    with contextlib.suppress(ImportError):  # older releases have neither it nor such modules
        for name in _NEWER_MODULES:
            importlib.import_module(name)
    before = {}
    for name in _USING_ENGINE:
        module = sys.modules.get(name)
        if hasattr(module, "TELinear"):
            names = vars(module)
            before[name] = dict(names)
            names["TELinear"] = Duplicated
            names["HAVE_TE"] = names.get("HAVE_TE") or name == _MOE_LAYER
    try:
        yield
    finally:
        for name, old in before.items():
            vars(sys.modules[name]).update(old)


def _shift(config: Any) -> int:
    """What a norm adds to its stored weight."""
    return 1 if config.layernorm_zero_centered_gamma else 0


def _norm_bias(config: Any, size: int) -> Any:
    return None if config.normalization == "RMSNorm" else torch.nn.Parameter(torch.empty(size))


def _norm(hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if bias is None:
        return torch.nn.functional.rms_norm(hidden.float(), weight.shape, weight, eps).to(hidden.dtype)
    return torch.nn.functional.layer_norm(hidden.float(), weight.shape, weight, bias.float(), eps).to(hidden.dtype)
