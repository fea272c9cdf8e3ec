"""Watch megatron-core's routers, and put probes through its experts."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from reshard.forward.arguments import Args
from reshard.forward.rank.mcore import hybrid
from reshard.forward.rank.mcore.model import weights as weights_of
from reshard.forward.rank.peers import Peers
from reshard.forward.rank.runner import holding, replacing
from reshard.forward.rank.tap import SKETCH, Tap, sketch
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import UNCHOSEN


class MegatronExpertShare(NamedTuple):
    """How one rank takes part in a layer's experts."""

    peers: Peers
    teams: Peers  # the ranks in the same place of each team, which have the same experts and share them out
    batches: list[list[int]]  # the experts that this rank runs, as they are loaded together
    holding: Callable[[Sequence[int]], contextlib.AbstractContextManager[None]]  # the weights of one batch
    grouped: bool
    copies: int  # of each expert in a team. Where EP and ETP take fewer ranks than TP, several have the same
    copy: int  # which of those this rank holds


def moe_of(layer: Any) -> Any:
    """The layer's mixture of experts, or None."""
    return next((module for module in layer.modules() if hasattr(module, "router")), None)


def layers_with_experts(args: Args, config: Any) -> tuple[int, ...]:
    """The layers of the whole model that have experts, as transformers numbers them."""
    if letters := hybrid.letters(args):
        halves = hybrid.halves(args)
        return tuple(position // halves for position, letter in enumerate(letters) if letter == "E")
    if not config.num_moe_experts:
        return ()
    layers = range(args["num_layers"])
    if isinstance(config.moe_layer_freq, list):
        return tuple(number for number in layers if config.moe_layer_freq[number])
    return tuple(layers[:: config.moe_layer_freq])


def routes_by_token(router: Any) -> bool:
    """Whether a router looks each token's experts up in a table, and so needs the ids."""
    return bool(getattr(router, "is_hash_layer", False))


@contextlib.contextmanager
def watching(tap: Tap, mlp: Any, share: MegatronExpertShare) -> Iterator[None]:
    """Tap a mixture's router and experts. Other replicas `serve` their experts meanwhile."""
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(_running_experts(tap, mlp, share))
        hooks.enter_context(mlp.router.register_forward_hook(partial(_watch_router, tap)))
        if mlp.shared_experts is not None:
            hooks.enter_context(mlp.shared_experts.register_forward_hook(partial(_watch_shared, tap)))
        yield


def serve(mlp: Any, share: MegatronExpertShare, token: Tensor) -> None:
    """Take part in a mixture with one idle token, so that Megatron's dispatcher brings this rank the leaders' tokens.

    Nothing is read but the experts. The router and any latent projections get made-up weights.
    """
    made_up = []
    for name, empty in weights_of(mlp).items():
        if name.endswith("tid2eid"):
            made_up.append((name, torch.arange(empty.shape[1], device=token.device)[None]))
        elif not name.startswith(("experts.", "shared_experts.")):
            made_up.append((name, torch.zeros(empty.shape, dtype=empty.dtype, device=token.device)))
    ids = {}
    if routes_by_token(mlp.router):
        ids["input_ids"] = torch.zeros(1, 1, dtype=torch.long, device=token.device)
    with contextlib.ExitStack() as changes:
        changes.enter_context(holding(mlp, made_up))
        changes.enter_context(_running_experts(None, mlp, share))
        if mlp.shared_experts is not None:
            changes.enter_context(replacing(mlp.shared_experts, "forward", lambda hidden: hidden))
        mlp(token, **ids)


def spread(output: Any) -> Tensor:
    """A router's output as a table of each token's weight for each expert."""
    weights, chosen = output
    return torch.where(chosen, weights.float(), UNCHOSEN)


def gather(table: Tensor, like: Any) -> Any:
    """A table of weights in the form of this output of a router."""
    old_weights, _ = like
    return table.clamp(min=0).to(old_weights.dtype), table != UNCHOSEN


@contextlib.contextmanager
def _running_experts(tap: Tap | None, mlp: Any, share: MegatronExpertShare) -> Iterator[None]:
    """Have the experts take the probes, and have their weights only while they run."""
    probing = _Probing(tap, mlp, share)
    with contextlib.ExitStack() as hooks:
        held = hooks.enter_context(contextlib.ExitStack())
        if share.grouped:
            (batch,) = share.batches
            hooks.enter_context(_fetching(mlp.experts, share, batch, held))
        else:
            modules = dict(zip(mlp.local_expert_indices, mlp.experts.local_experts, strict=True))
            for batch in share.batches:
                hooks.enter_context(_fetching(modules[batch[0]], share, batch, held))
            for expert in modules.keys() - set(itertools.chain(*share.batches)):  # another team's
                hooks.enter_context(replacing(modules[expert], "forward", _idle))
        hooks.enter_context(mlp.experts.register_forward_pre_hook(probing.add))
        hooks.enter_context(mlp.experts.register_forward_hook(probing.take))
        yield


def _fetching(
    module: Any, share: MegatronExpertShare, batch: Sequence[int], held: contextlib.ExitStack
) -> contextlib.AbstractContextManager[None]:
    """Have the first module of a batch free the batch before it, and fetch its own."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        held.close()
        held.enter_context(share.holding(batch))
        return type(module).forward(module, *args, **kwargs)

    return replacing(module, "forward", forward)


def _idle(hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return torch.zeros_like(hidden), None


class _Probing:
    """The prompt goes through Megatron's dispatcher. These hooks have the probes join it at each expert's door."""

    def __init__(self, tap: Tap | None, mlp: Any, share: MegatronExpertShare) -> None:
        self._tap = tap
        self._mlp = mlp
        self._share = share
        self._counts: list[int] = []  # of each expert's own tokens
        self._probes = 0
        self._dispatched: Tensor = None
        self._copies: Tensor = None  # for each dispatched row, which of the distinct ones it equals

    def add(self, module: Any, args: Any) -> Any:
        self._dispatched, own_counts, _ = args
        device = self._dispatched.device
        hidden, counts, weights = self._share.teams.from_first(list(args), device)
        probes = [self._tap.probes(hidden)] if self._tap else []
        (probes,) = self._share.peers.from_first(probes, device)
        self._copies = None
        if self._mlp.config.tensor_model_parallel_size > 1:
            hidden, counts, weights = self._without_copies(hidden, counts, weights)
        self._counts = counts.tolist()
        self._probes = len(probes)
        hidden = self._after_each_expert(hidden, probes)
        weights = self._after_each_expert(weights, weights.new_ones(len(probes)))
        return hidden, counts.to(own_counts.device) + len(probes), weights

    def take(self, module: Any, args: Any, output: Any) -> Any:
        hidden, bias = output
        share = self._share
        of_tokens = []
        experts = self._mlp.config.num_moe_experts
        sketches = torch.zeros(share.copies, experts, self._probes, SKETCH, device=hidden.device)
        by_expert = hidden.split([count + self._probes for count in self._counts])
        for expert, count, rows in zip(self._mlp.local_expert_indices, self._counts, by_expert, strict=True):
            of_tokens.append(rows[:count])
            sketches[share.copy, expert] = sketch(rows[count:])
        share.peers.total(sketches)  # which also adds up the parts that ETP ranks have of one expert's output
        if self._tap:
            self._tap.experts(sketches[share.copy])  # the leading TP ranks hold every copy between them
        total = share.teams.total(torch.cat(of_tokens))
        if share.teams.replica:  # its dispatcher sent only idle tokens
            return torch.zeros_like(self._dispatched), bias
        return (total if self._copies is None else total[self._copies]), bias

    def _without_copies(self, hidden: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each TP rank has sent the same tokens. An expert runs one of each, where the copies are equal."""
        experts = torch.arange(len(counts)).repeat_interleave(counts.cpu()).to(hidden.device)
        # A number that sorts the rows by expert, and that two unequal rows all but never share.
        mixed = hidden[:, 0].double() + hidden[:, 1].double() * math.pi + hidden[:, -1].double() * math.e + weights
        distinct, copies = torch.unique(experts + mixed.atan() / 4, return_inverse=True)
        rows = torch.arange(len(copies), device=hidden.device)
        kept = rows.new_empty(len(distinct)).scatter_(0, copies, rows)
        originals = kept[copies]
        if not (torch.equal(hidden[originals], hidden) and torch.equal(weights[originals], weights)):
            return hidden, counts, weights
        self._copies = copies
        return hidden[kept], torch.bincount(experts[kept].cpu(), minlength=len(counts)), weights[kept]

    def _after_each_expert(self, dispatched: Tensor, extra: Tensor) -> Tensor:
        parts = []
        for rows in dispatched.split(self._counts):
            parts += [rows, extra]
        return torch.cat(parts)


def _watch_shared(tap: Tap, module: Any, args: Any, output: Tensor) -> None:
    tap.record("shared_expert", output)


def _watch_router(tap: Tap, router: Any, args: Any, output: Any) -> Any:
    def choose(logits: Tensor) -> Tensor:
        ids = {}
        if routes_by_token(router):
            ids["input_ids"] = tap.table(router.tid2eid, len(logits))[None]
        return spread(router.routing(logits[:, None], **ids))

    return gather(tap.route(router.gating(args[0]), spread(output), choose), output)
