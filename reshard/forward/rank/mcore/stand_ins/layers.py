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


class Norm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, config: Any, hidden_size: int, eps: float = 0, **options: Any) -> None:
        super().__init__()
        self._shift = config.layernorm_zero_centered_gamma
        self.eps = eps or config.layernorm_epsilon
        self.weight = torch.nn.Parameter(torch.empty(hidden_size))
        self.bias = None if config.normalization == "RMSNorm" else torch.nn.Parameter(torch.empty(hidden_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return _norm(hidden, self.weight.float() + self._shift, self.bias, self.eps)


class NormLinear(ColumnParallelLinear):  # type: ignore[misc]
    def __init__(self, inputs: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(inputs, *args, **kwargs)
        self.layer_norm_weight = torch.nn.Parameter(torch.empty(inputs))
        self.layer_norm_bias = (
            None if self.config.normalization == "RMSNorm" else torch.nn.Parameter(torch.empty(inputs))
        )

    def forward(self, hidden: Tensor) -> Any:
        weight = self.layer_norm_weight.float() + self.config.layernorm_zero_centered_gamma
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
    "TENorm": Norm,
    "_csa_qk_norm": Norm,
    "TELinear": Duplicated,
    "TEColumnParallelLinear": ColumnParallelLinear,
    "TELayerNormColumnParallelLinear": NormLinear,
    "TERowParallelLinear": RowParallelLinear,
    "TEDotProductAttention": CoreAttention,
    "_dsv4_o_group_proj": None,
}
_VARIANTS = "experimental_attention_variant"
_USING_ENGINE = (
    "moe.moe_layer",
    "multi_latent_attention",
    f"{_VARIANTS}.absorbed_mla",
    f"{_VARIANTS}.deepseek_v4_hybrid_attention",
)


def hybrid_spec(config: Any, te: bool) -> Any:
    specs = importlib.import_module("megatron.core.models.hybrid.hybrid_layer_specs")
    ours = (
        {} if te else {id(vars(specs)[name]): new for name, new in _FOR_ENGINE.items() if vars(specs)[name] is not None}
    )
    spec = swapped(specs.hybrid_stack_spec, lambda part: ours.get(id(part), part))
    layers = spec.submodules
    layers.moe_layer.submodules.mlp = get_moe_module_spec(te, config.num_moe_experts or 1, config.moe_grouped_gemm)
    if config.qk_layernorm and not te:  # Megatron would add Transformer Engine's
        vars(layers.attention_layer.submodules.self_attention.submodules).update(q_layernorm=Norm, k_layernorm=Norm)
        for layer in (layers.mla_layer, layers.dsa_layer):
            vars(layer.submodules.self_attention.submodules).update(q_layernorm=Norm, kv_layernorm=Norm)
    return spec


def with_norms(spec: Any) -> Any:
    """megatron-core's own norms are not zero-centred, and some are Apex's."""
    return swapped(
        spec, lambda part: Norm if getattr(part, "__name__", "") in ("WrappedTorchNorm", "FusedLayerNorm") else part
    )


def swapped(spec: Any, swap: Callable[[Any], Any]) -> Any:
    """A copy of a spec, with each of its modules put through `swap`."""
    if isinstance(spec, functools.partial):
        return functools.partial(spec.func, *spec.args, **{k: swapped(v, swap) for k, v in spec.keywords.items()})
    if type(spec) is list:
        return [swapped(part, swap) for part in spec]
    if dataclasses.is_dataclass(type(spec)):
        return dataclasses.replace(spec, **{name: swapped(part, swap) for name, part in vars(spec).items()})
    return swap(spec)


@contextlib.contextmanager
def in_modules() -> Iterator[None]:
    """Some modules ask for Transformer Engine's duplicated layer by name while they are built."""
    with contextlib.suppress(ImportError):  # older releases have neither it nor such modules
        importlib.import_module(f"megatron.core.transformer.{_USING_ENGINE[-1]}")
        importlib.import_module(f"megatron.core.transformer.{_USING_ENGINE[-2]}")
    found = (sys.modules.get(f"megatron.core.transformer.{name}") for name in _USING_ENGINE)
    before = [(vars(module), dict(vars(module))) for module in found if hasattr(module, "TELinear")]
    for names, _ in before:
        names.update(TELinear=Duplicated, HAVE_TE=names.get("HAVE_TE") or names["__name__"].endswith("moe_layer"))
    try:
        yield
    finally:
        for names, old in before:
            names.update(old)


def _norm(hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if bias is None:
        return torch.nn.functional.rms_norm(hidden.float(), weight.shape, weight, eps).to(hidden.dtype)
    return torch.nn.functional.layer_norm(hidden.float(), weight.shape, weight, bias.float(), eps).to(hidden.dtype)
