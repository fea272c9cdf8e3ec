"""Watch a layer's modules as they run, and hand each the reference's input."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch

from reshard.dtypes import Values
from reshard.forward.modules import children
from reshard.forward.rank.tensors import Tensor, from_numpy, to_numpy
from reshard.forward.records import UNCHOSEN, Logits, Trace, Trial

PROBES = 16  # the tokens that are forced through every expert
SKETCH = 32
TRIAL_MARGIN = 1e-3  # of the logits' spread. The trial runs in fp32, so this is far above the noise


class Tap:
    """Records what each module gives. With a reference, the next module then gets the reference's value."""

    def __init__(self, reference: Trace | None = None, jitter: bool = False, given: Trace | None = None) -> None:
        given = given or reference or Trace()
        self.seen = Trace(ids=given.ids, picks=given.picks)
        self._reference = reference
        self._jitter = jitter
        self.unwatched: tuple[str, ...] = ()

    def __call__(self, module: str, output: Tensor) -> Tensor:
        if module in self.unwatched:
            return output
        self.record(module, output)
        if self._reference is None or module not in self._reference.modules:
            return output
        return self.disturb(from_numpy(self._reference.modules[module], output).view(output.shape))

    def record(self, module: str, output: Tensor) -> None:
        self.seen.modules[module] = to_numpy(output)

    def disturb(self, values: Tensor) -> Tensor:
        """When noise is being measured, change the last bit, so that everything after it rounds another way."""
        if not self._jitter:
            return values
        signs = torch.randint(2, values.shape, generator=_seeded()).to(values.device) * 2 - 1
        return (values * (1 + signs * 2.0**-23)).to(values.dtype)

    def route(self, logits: Tensor, weights: Tensor, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """Record a router's logits and try its rule for choosing. Returns the routing weights to go on with."""
        self.record("router", logits)
        if self._reference is None:
            self.seen.routing = to_numpy(weights)
            self.seen.trial = _new_trial(logits, choose)
            return weights
        assert self._reference.trial is not None
        given = self._reference.trial
        self.seen.trial = given._replace(weights=to_numpy(choose(torch.tensor(given.logits).to(logits.device))))
        return from_numpy(self._reference.routing, weights)

    def probes(self, like: Tensor) -> Tensor:
        """Real inputs of this layer's experts, spread over the prompt. Latent experts take some columns."""
        inputs = (self._reference or self.seen).modules["mlp_norm"].take(range(like.shape[-1]), 1, mode="wrap")
        return self.disturb(from_numpy(inputs[:: max(1, len(inputs) // PROBES)][:PROBES], like))

    def table(self, experts: Tensor, rows: int) -> Tensor:
        """Record a router's table of each token's experts. Returns ids for a trial of this many rows."""
        self.record("token_routing", experts.sort().values + 1)
        return torch.arange(rows, device=experts.device) % len(experts)

    def pick(self, tokens: Tensor) -> None:
        """Note an indexer's choice, for the layers that reuse it."""
        tokens = tokens.reshape(-1, tokens.shape[-1]).cpu()
        self.seen.picks = tokens.where(tokens <= torch.arange(len(tokens))[:, None], -1).numpy()

    def expert(self, number: int, output: Tensor) -> None:
        self.seen.experts[number] = to_numpy(sketch(output))


@contextlib.contextmanager
def watching(tap: Tap, layer: Any, framework: Literal["transformers", "megatron"]) -> Iterator[None]:
    """Tap each module of a layer, and record the parts of it that its row names."""

    def note(name: str, module: Any, args: Any, output: Any) -> None:
        tap.record(name, output[0] if isinstance(output, tuple) else output)

    def watch(name: str, module: Any, args: Any, output: Any) -> Any:
        if not isinstance(output, tuple):
            return tap(name, output)
        if name.endswith("_streams"):  # what is read from them, and the weights for writing back and for mixing
            read, mix, back = output[:3] if framework == "megatron" else output[::-1]
            return tap.record(name, torch.cat([part.flatten(2).float() for part in (read, back, mix)], -1))
        if framework == "megatron":  # the second is a bias
            return tap(name, output[0] if output[1] is None else output[0] + output[1]), None
        return tap(name, output[0]), *output[1:]

    with contextlib.ExitStack() as hooks:
        for path, kind in children(layer, framework).items():
            module = layer.get_submodule(path)
            hooks.enter_context(module.register_forward_hook(partial(watch, kind.module), prepend=True))
            for name, paths in kind.inner.items():
                if part := dict(module.named_modules()).get(paths[framework == "megatron"]):
                    hooks.enter_context(part.register_forward_hook(partial(note, name)))
        yield


def sketch(rows: Tensor) -> Tensor:
    """A random projection, which keeps relative errors and is small enough to hold for every expert and token."""
    directions = torch.randn(rows.shape[-1], SKETCH, generator=_seeded())
    return rows.reshape(-1, rows.shape[-1]).float() @ directions.to(rows.device)


def steer(result: Logits, routing: Mapping[int, Values], layer: int, weights: Tensor) -> Tensor:
    """Note a layer's routing weights. Returns them with the reference's for each token that chose other experts."""
    result.routing[layer] = to_numpy(weights)
    if layer not in routing:
        return weights
    wanted = from_numpy(routing[layer], weights)
    moved = ((weights == UNCHOSEN) != (wanted == UNCHOSEN)).any(-1, keepdim=True)
    result.rerouted[layer] = int(moved.sum())
    return torch.where(moved, wanted, weights)


def _new_trial(logits: Tensor, choose: Callable[[Tensor], Tensor]) -> Trial:
    """The prompt's logits, and shuffled copies of them, so that experts which the prompt shuns also compete."""
    real = logits.reshape(-1, logits.shape[-1]).float().cpu()
    generator = _seeded()
    experts = real.shape[1]
    copies = real.repeat(-(-max(16 * experts, 512) // len(real)), 1)
    rows = torch.cat([real, copies.gather(1, torch.rand(copies.shape, generator=generator).argsort(1))])
    weights = choose(rows.to(logits.device)).cpu()
    firm = torch.ones(len(rows), dtype=torch.bool)
    for _ in range(4):
        push = torch.randn(rows.shape, generator=generator) * TRIAL_MARGIN * real.std()
        for moved in (rows + push, rows - push):
            firm &= ((choose(moved.to(logits.device)).cpu() == UNCHOSEN) == (weights == UNCHOSEN)).all(1)
    return Trial(rows.numpy(), to_numpy(weights), firm.numpy())


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
