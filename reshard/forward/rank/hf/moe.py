"""Watch transformers' routers, and run its experts one at a time."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from reshard.forward.modules.kinds import MLPS
from reshard.forward.rank.peers import Peers
from reshard.forward.rank.runner import replacing
from reshard.forward.rank.tap import SKETCH, Tap, sketch
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import UNCHOSEN


class HfExpertShare(NamedTuple):
    """How one rank takes part in a layer's experts."""

    peers: Peers
    holding: Callable[[int], contextlib.AbstractContextManager[None]]  # one expert's weights, as a stack of one


def router_of(layer: Any) -> Any:
    """The layer's router, or None if it has no experts."""
    mlp = _mlp(layer)
    if not hasattr(mlp, "experts"):
        return None
    return getattr(mlp, "router", getattr(mlp, "gate", None))


def expert_count(layer: Any) -> int:
    router = router_of(layer)
    return 0 if router is None else len(_matrix(router))


@contextlib.contextmanager
def watching(tap: Tap, layer: Any, share: HfExpertShare) -> Iterator[None]:
    """Tap a layer's router and experts, if it has any. Other ranks `serve` their shares of the experts meanwhile."""
    router = router_of(layer)
    if router is None:
        yield
        return
    mlp = _mlp(layer)
    shared_expert = getattr(mlp, "shared_experts", getattr(mlp, "shared_expert", None))
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(replacing(mlp.experts, "forward", partial(_lead, layer, share, tap)))
        hooks.enter_context(router.register_forward_hook(partial(_watch_router, tap)))
        if shared_expert is not None:
            hooks.enter_context(shared_expert.register_forward_hook(partial(_watch_shared, tap, mlp)))
        yield


def serve(layer: Any, share: HfExpertShare, device: Any) -> None:
    """Run this rank's experts of a layer, if it has any, on what the first rank sends."""
    if router_of(layer) is not None:
        _run_share(layer, share, *share.peers.from_first([], device))


def experts_of(layer: Any, peers: Peers) -> range:
    """Those of a layer's experts that this rank runs. Neighbours usually lie together in the files."""
    count = expert_count(layer)
    return range(count * peers.replica // peers.replicas, count * (peers.replica + 1) // peers.replicas)


def spread(output: Any) -> Tensor:
    """A router's output as a table of each token's weight for each expert."""
    if _gives_a_table(output):
        table, _ = output
        return table.float().where(table > 0, UNCHOSEN)
    logits, weights, chosen = output
    return torch.full(logits.shape, UNCHOSEN, device=logits.device).scatter(1, chosen, weights.float())


def gather(table: Tensor, like: Any) -> Any:
    """A table of weights in the form of this output of a router."""
    if _gives_a_table(like):
        old_table, logits = like
        return table.clamp(min=0).to(old_table.dtype), logits
    logits, old_weights, old_chosen = like
    weights, chosen = table.topk(old_chosen.shape[1])
    return logits, weights.to(old_weights.dtype), chosen


def _gives_a_table(output: Any) -> bool:
    """Llama 4's router gives (a table of weights, logits). Any other gives (logits, weights, experts)."""
    return len(output) == 2


def _matrix(router: Any) -> Tensor:
    """The weight of a router's one linear map, which may be a module of its own."""
    return getattr(router, "proj", router).weight


def _mlp(layer: Any) -> Any:
    """The module that holds a layer's router and experts, if it has any. That may be the layer itself."""
    if hasattr(layer, "experts"):
        return layer
    return next(getattr(layer, name) for name in MLPS if hasattr(layer, name))


def _lead(layer: Any, share: HfExpertShare, tap: Tap, hidden: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Stands in for the forward of a layer's experts, and has every rank run its share of them."""
    routing = [*args, *kwargs.values()][:2]  # each token's experts, and their weights
    rows = torch.arange(len(hidden), device=hidden.device)
    if not routing:  # Llama 4 gives each expert every token, already weighted: as zeros, if it was not chosen
        (rows,) = torch.where(hidden.any(1))
        tokens = len(hidden) // expert_count(layer)
        routing = [(rows // tokens)[:, None]]
    sent = share.peers.from_first([hidden[rows], tap.probes(hidden), *routing], hidden.device)
    total, sketches = _run_share(layer, share, *sent)
    tap.experts(sketches)
    return torch.zeros_like(hidden).index_copy_(0, rows, total)


def _run_share(
    layer: Any, share: HfExpertShare, hidden: Tensor, probes: Tensor, chosen: Tensor, weights: Tensor = None
) -> tuple[Tensor, Tensor]:
    """transformers' own forward, on one expert at a time, with the probes after that expert's tokens.

    Returns, for all ranks' experts together, the tokens' outputs and a sketch of the probes'.
    """
    experts = _mlp(layer).experts
    total = torch.zeros_like(hidden)
    sketches = torch.zeros(expert_count(layer), len(probes), SKETCH, device=hidden.device)
    for expert in experts_of(layer, share.peers):
        tokens, slots = torch.where(chosen == expert)
        to_the_only_expert = []
        if weights is not None:
            scales = torch.cat([weights[tokens, slots], weights.new_ones(len(probes))])[:, None]
            to_the_only_expert = [torch.zeros_like(scales, dtype=torch.long), scales]
        with share.holding(expert):
            output = type(experts).forward(experts, torch.cat([hidden[tokens], probes]), *to_the_only_expert)
        total.index_add_(0, tokens, output[: len(tokens)])
        sketches[expert] = sketch(output[len(tokens) :])
    return share.peers.total(total), share.peers.total(sketches)


def _watch_shared(tap: Tap, mlp: Any, module: Any, args: Any, output: Tensor) -> None:
    gate = getattr(mlp, "shared_expert_gate", None)
    tap.record("shared_expert", output if gate is None else output * gate(args[0]).sigmoid())


def _watch_router(tap: Tap, router: Any, args: Any, output: Any) -> Any:
    def choose(logits: Tensor) -> Tensor:
        rest = [tap.table(router.tid2eid, len(logits))] if hasattr(router, "tid2eid") else args[1:]
        with _GivenLogits(logits):
            return spread(router.forward(logits.new_zeros(1, _matrix(router).shape[1]), *rest))

    logits = output[1] if _gives_a_table(output) else output[0]
    return gather(tap.route(logits, spread(output), choose), output)


class _GivenLogits(TorchFunctionMode):  # type: ignore[misc]
    """Stands in for a router's one linear map, which leaves its rule for choosing."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__()
        self._logits = logits

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._logits if func is torch.nn.functional.linear else func(*args, **(kwargs or {}))
