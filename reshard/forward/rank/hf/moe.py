"""Watch transformers' routers, and run its experts one at a time."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from reshard.forward.modules import MLPS
from reshard.forward.rank.runner import replacing
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import UNCHOSEN

Holding = Callable[[int], contextlib.AbstractContextManager[None]]  # one expert's weights, as a stack of one


def router_of(layer: Any) -> Any:
    mlp = _mlp(layer)
    return getattr(mlp, "router", getattr(mlp, "gate", None)) if hasattr(mlp, "experts") else None


@contextlib.contextmanager
def watching(tap: Tap, layer: Any, holding: Holding, rank: int, ranks: int) -> Iterator[None]:
    """With several ranks, each runs its share of the experts."""
    with contextlib.ExitStack() as hooks:
        if (router := router_of(layer)) is not None:
            mlp = _mlp(layer)
            own = range(len(router.weight))[rank % ranks :: ranks]
            hooks.enter_context(
                replacing(mlp.experts, "forward", partial(_run, mlp.experts, holding, own, ranks > 1, tap))
            )
            hooks.enter_context(router.register_forward_hook(partial(_watch_router, tap)))
            if (shared := getattr(mlp, "shared_experts", getattr(mlp, "shared_expert", None))) is not None:
                hooks.enter_context(shared.register_forward_hook(partial(_watch_shared, tap, mlp)))
        yield


def spread(output: Any) -> Tensor:
    """A router's (logits, weights, experts) as a table of weights. Llama 4's gives (that table, logits)."""
    if len(output) == 2:
        return output[0].float().where(output[0] > 0, UNCHOSEN)
    logits, weights, chosen = output
    return torch.full(logits.shape, UNCHOSEN, device=logits.device).scatter(1, chosen, weights.float())


def gather(table: Tensor, like: Any) -> Any:
    if len(like) == 2:
        return table.clamp(min=0).to(like[0].dtype), like[1]
    weights, chosen = table.topk(like[2].shape[1])
    return like[0], weights.to(like[1].dtype), chosen


def _mlp(layer: Any) -> Any:
    return next(getattr(layer, name) for name in MLPS if hasattr(layer, name))


def _run(
    experts: Any, holding: Holding, own: range, shared: bool, tap: Tap, hidden: Tensor, *args: Tensor, **kwargs: Tensor
) -> Tensor:
    """transformers' own forward, on one expert at a time, with the probes after that expert's tokens."""
    routing = (*args, *kwargs.values())
    total = torch.zeros_like(hidden)
    probes = tap.probes(hidden)
    for expert in own:
        if routing:
            tokens, slots = torch.where(routing[0] == expert)
            scales = torch.cat([routing[1][tokens, slots], routing[1].new_ones(len(probes))])[:, None]
            given = [torch.zeros_like(scales, dtype=torch.long), scales]
        else:  # Llama 4 gives each expert every token, already weighted
            tokens = torch.arange(len(hidden), device=hidden.device).chunk(own.stop)[expert]
            given = []
        with holding(expert):
            output = type(experts).forward(experts, torch.cat([hidden[tokens], probes]), *given)
        total.index_add_(0, tokens, output[: len(tokens)])
        tap.expert(expert, output[len(tokens) :])
    if shared:
        dist.all_reduce(total)
    return total


def _watch_shared(tap: Tap, mlp: Any, module: Any, args: Any, output: Tensor) -> None:
    gate = getattr(mlp, "shared_expert_gate", None)
    tap.record("shared_expert", output if gate is None else output * gate(args[0]).sigmoid())


def _watch_router(tap: Tap, router: Any, args: Any, output: Any) -> Any:
    def choose(logits: Tensor) -> Tensor:
        rest = [tap.table(router.tid2eid, len(logits))] if hasattr(router, "tid2eid") else args[1:]
        with _GivenLogits(logits):
            return spread(router.forward(logits.new_zeros(1, router.weight.shape[1]), *rest))

    return gather(tap.route(output[1 if len(output) == 2 else 0], spread(output), choose), output)


class _GivenLogits(TorchFunctionMode):  # type: ignore[misc]
    """Stands in for a router's one linear map, which leaves its rule for choosing."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__()
        self._logits = logits

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._logits if func is torch.nn.functional.linear else func(*args, **(kwargs or {}))
