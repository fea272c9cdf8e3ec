"""Watch megatron-core's routers, and put probes through its experts."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu

from reshard.forward.rank.runner import replacing
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import UNCHOSEN

Holding = Callable[[Sequence[int]], contextlib.AbstractContextManager[None]]  # the weights of these experts


def moe_of(layer: Any) -> Any:
    """The layer's mixture of experts, or None."""
    return next((module for module in layer.modules() if hasattr(module, "router")), None)


def routes_by_token(router: Any) -> bool:
    """Whether a router looks each token's experts up in a table, and so needs the ids."""
    return bool(getattr(router, "is_hash_layer", False))


@contextlib.contextmanager
def watching(tap: Tap, mlp: Any, holding: Holding, grouped: bool) -> Iterator[None]:
    """Tap a mixture's router and experts. An expert has its weights only while it runs: with `grouped`, all do."""
    experts = mlp.local_expert_indices
    probing = _Probing(tap, experts)
    with contextlib.ExitStack() as hooks:
        if grouped:
            hooks.enter_context(_fetching(mlp.experts, holding, experts))
        else:
            for expert, module in zip(experts, mlp.experts.local_experts, strict=True):
                hooks.enter_context(_fetching(module, holding, [expert]))
        hooks.enter_context(mlp.experts.register_forward_pre_hook(probing.add))
        hooks.enter_context(mlp.experts.register_forward_hook(probing.take))
        hooks.enter_context(mlp.router.register_forward_hook(partial(_watch_router, tap)))
        if mlp.shared_experts is not None:
            hooks.enter_context(mlp.shared_experts.register_forward_hook(partial(_watch_shared, tap)))
        yield


def spread(output: Any) -> Tensor:
    """A router's output as a table of each token's weight for each expert."""
    weights, chosen = output
    return torch.where(chosen, weights.float(), UNCHOSEN)


def gather(table: Tensor, like: Any) -> Any:
    """A table of weights in the form of this output of a router."""
    old_weights, _ = like
    return table.clamp(min=0).to(old_weights.dtype), table != UNCHOSEN


class _Probing:
    """The prompt goes through Megatron's dispatcher. These hooks have the probes join it at each expert's door."""

    def __init__(self, tap: Tap, experts: Sequence[int]) -> None:
        self._tap = tap
        self._experts = experts
        self._counts: list[int] = []  # of each expert's own tokens
        self._probes = 0

    def add(self, module: Any, args: Any) -> Any:
        hidden, counts, weights = args
        probes = self._tap.probes(hidden)
        self._counts = counts.tolist()
        self._probes = len(probes)
        hidden = self._after_each_expert(hidden, probes)
        weights = self._after_each_expert(weights, weights.new_ones(len(probes)))
        return hidden, counts + len(probes), weights

    def take(self, module: Any, args: Any, output: Any) -> Any:
        hidden, bias = output
        of_tokens = []
        of_probes = []
        by_expert = hidden.split([count + self._probes for count in self._counts])
        for count, rows in zip(self._counts, by_expert, strict=True):
            of_tokens.append(rows[:count])
            of_probes.append(rows[count:])
        probed = torch.stack(of_probes).float()
        dist.all_reduce(probed, group=mpu.get_expert_tensor_parallel_group())
        for expert, rows in zip(self._experts, probed, strict=True):
            self._tap.expert(expert, rows)
        return torch.cat(of_tokens), bias

    def _after_each_expert(self, dispatched: Tensor, extra: Tensor) -> Tensor:
        parts = []
        for rows in dispatched.split(self._counts):
            parts += [rows, extra]
        return torch.cat(parts)


def _fetching(module: Any, holding: Holding, experts: Sequence[int]) -> contextlib.AbstractContextManager[None]:
    """Have a module fetch these experts' weights each time that it runs."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        with holding(experts):
            return type(module).forward(module, *args, **kwargs)

    return replacing(module, "forward", forward)


def _watch_shared(tap: Tap, module: Any, args: Any, output: Tensor) -> None:
    tap.record("shared_expert", output)


def _watch_router(tap: Tap, router: Any, args: Any, output: Any) -> Any:
    def choose(logits: Tensor) -> Tensor:
        ids = {}
        if routes_by_token(router):
            ids["input_ids"] = tap.table(router.tid2eid, len(logits))[None]
        return spread(router.routing(logits[:, None], **ids))

    return gather(tap.route(router.gating(args[0]), spread(output), choose), output)
