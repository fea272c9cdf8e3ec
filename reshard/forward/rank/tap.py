"""Watch a layer's modules as they run, and where that is asked for hand each the reference's input."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from reshard.dtypes import Values
from reshard.forward.modules import Framework, children
from reshard.forward.rank.tensors import LAST_BIT, Tensor, first_output, from_numpy, random_signs, seeded, to_numpy
from reshard.forward.records import UNCHOSEN, Trace, Trial

PROBES = 16  # the tokens that are forced through every expert
SKETCH = 32
TRIAL_MARGIN = 1e-3  # of the logits' spread. The trial runs in fp32, so this is far above the noise


class Tap:
    """Records what each module gives, in one pass through a step."""

    def __init__(
        self,
        ids: list[int],
        picks: Values | None = None,
        reference: Trace | None = None,
        forced: bool = False,
        jitter: bool = False,
        steered: bool = False,
    ) -> None:
        """With `forced`, the next module gets the reference's value. `steered` is as in records.Passes."""
        self.seen = Trace()
        self.ids = ids
        self.picks = picks  # the tokens that the last indexer chose for each, or -1
        self.features: tuple[Values, ...] = ()  # as in records.Carry
        self.rerouted = 0
        self.unwatched: tuple[str, ...] = ()
        self.is_compared = True  # or the pass only carries a state on
        self._reference = reference
        self._forced = forced
        self._jitter = jitter
        self._steered = steered

    @property
    def is_tracing(self) -> bool:
        """Whether this is the reference's own pass."""
        return self._reference is None

    def __call__(self, module: str, output: Tensor) -> Tensor:
        if module in self.unwatched:
            return output
        self.record(module, output)
        if not self._forced or self._reference is None or module not in self._reference.modules:
            return output
        return self.disturb(from_numpy(self._reference.modules[module], output).view(output.shape))

    def record(self, module: str, output: Tensor) -> None:
        self.seen.modules[module] = to_numpy(output)

    def disturb(self, values: Tensor) -> Tensor:
        """When noise is being measured, change the last bit, so that everything after it rounds another way."""
        if not self._jitter:
            return values
        signs = random_signs(values.shape).to(values.device)
        return (values * (1 + signs * LAST_BIT)).to(values.dtype)

    def image_features(self, like: Tensor) -> list[Tensor]:
        """The image's features, as inputs of the language model."""
        return [self.disturb(from_numpy(rows, like)) for rows in self.features]

    def route(self, logits: Tensor, weights: Tensor, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """Record a router's logits and try its rule for choosing. Returns the routing weights to go on with."""
        self.record("router", logits)
        if self._reference is None:
            self.seen.routing = to_numpy(weights)
            self.seen.trial = _new_trial(logits, choose)
            return weights
        assert self._reference.trial is not None
        trial = self._reference.trial
        chosen = choose(torch.tensor(trial.logits).to(logits.device))
        self.seen.trial = trial._replace(weights=to_numpy(chosen))
        wanted = from_numpy(self._reference.routing, weights)
        if self._forced:
            return wanted
        if not self._steered:
            return weights
        moved = ((weights == UNCHOSEN) != (wanted == UNCHOSEN)).any(-1, keepdim=True)
        self.rerouted += int(moved.sum())
        return torch.where(moved, wanted, weights)

    def probes(self, like: Tensor) -> Tensor:
        """Real inputs of this layer's experts, spread over the prompt. Latent experts take some columns."""
        trace = self._reference or self.seen
        inputs = trace.modules["mlp_norm"]
        spacing = max(1, len(inputs) // PROBES)
        probes = inputs[::spacing][:PROBES].take(range(like.shape[-1]), 1, mode="wrap")
        return self.disturb(from_numpy(probes, like))

    def table(self, experts: Tensor, rows: int) -> Tensor:
        """Record a router's table of each token's experts. Returns ids for a trial of this many rows."""
        self.record("token_routing", experts.sort().values + 1)
        return torch.arange(rows, device=experts.device) % len(experts)

    def pick(self, tokens: Tensor) -> None:
        """Note an indexer's choice, for the layers that reuse it."""
        tokens = tokens.reshape(-1, tokens.shape[-1]).cpu()
        is_past = tokens <= torch.arange(len(tokens))[:, None]
        self.picks = tokens.where(is_past, -1).numpy()

    def experts(self, sketches: Tensor) -> None:
        """Record a sketch of what each expert makes of the probes: [experts, probes, SKETCH]."""
        self.seen.experts = dict(enumerate(sketches.cpu().numpy()))


@contextlib.contextmanager
def watching(tap: Tap, layer: Any, framework: Framework) -> Iterator[None]:
    """Tap each module of a layer, and record the parts of it that its row names."""
    with contextlib.ExitStack() as hooks:
        for path, kind in children(layer, framework).items():
            if not kind.module:
                continue
            module = layer.get_submodule(path)
            watch = partial(_watch, tap, kind.module, framework)
            hooks.enter_context(module.register_forward_hook(watch, prepend=True))
            submodules = dict(module.named_modules())
            for name, paths in kind.inner.items():
                if part := submodules.get(getattr(paths, framework)):
                    hooks.enter_context(part.register_forward_hook(partial(_record, tap, name)))
        yield


def _record(tap: Tap, name: str, module: Any, args: Any, output: Any) -> None:
    tap.record(name, first_output(output))


def _watch(tap: Tap, name: str, framework: Framework, module: Any, args: Any, output: Any) -> Any:
    """A forward hook that puts a module's output through the tap, in the form that its framework gives it."""
    if not isinstance(output, tuple):
        return tap(name, output)
    if name.endswith("_streams"):
        tap.record(name, _stream_values(output, framework))
        return None
    if framework == "megatron":
        values = output[0]
        bias = output[1]
        return tap(name, values if bias is None else values + bias), None
    return tap(name, output[0]), *output[1:]


def _stream_values(output: Any, framework: Framework) -> Tensor:
    """What hyper-connections read from the streams, beside their weights for writing back and for mixing."""
    if framework == "megatron":
        read, mix, back = output[:3]
    else:
        back, mix, read = output
    return torch.cat([part.flatten(2).float() for part in (read, back, mix)], -1)


def sketch(rows: Tensor) -> Tensor:
    """A random projection, which keeps relative errors and is small enough to hold for every expert and token."""
    return rows.float() @ _directions(rows.shape[-1], rows.device)


@functools.cache
def _directions(width: int, device: Any) -> Tensor:
    return torch.randn(width, SKETCH, generator=seeded()).to(device)


def _new_trial(logits: Tensor, choose: Callable[[Tensor], Tensor]) -> Trial:
    """The prompt's logits, and shuffled copies of them, so that experts which the prompt shuns also compete."""
    real = logits.reshape(-1, logits.shape[-1]).float().cpu()
    generator = seeded()
    experts = real.shape[1]
    copies = real.repeat(math.ceil(max(16 * experts, 512) / len(real)), 1)
    shuffles = torch.rand(copies.shape, generator=generator).argsort(1)
    rows = torch.cat([real, copies.gather(1, shuffles)])
    weights = choose(rows.to(logits.device)).cpu()
    # A row is firm if small pushes, either way, leave its choice of experts as it is.
    firm = torch.ones(len(rows), dtype=torch.bool)
    for _ in range(4):
        push = torch.randn(rows.shape, generator=generator) * TRIAL_MARGIN * real.std()
        for moved in (rows + push, rows - push):
            moved_weights = choose(moved.to(logits.device)).cpu()
            firm &= ((moved_weights == UNCHOSEN) == (weights == UNCHOSEN)).all(1)
    return Trial(rows.numpy(), to_numpy(weights), firm.numpy())
