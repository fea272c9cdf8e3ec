"""Run transformers' layers one at a time, and their experts one at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from reshard.dtypes import Values
from reshard.forward.hf import model as hf
from reshard.forward.hf.model import FINAL_NORM, HEAD, TABLE
from reshard.forward.hf.names import expert_names, is_routed, layer_of, stored_name
from reshard.forward.hf.views import open_weights
from reshard.forward.hf.weights import Tensors
from reshard.forward.modules import children
from reshard.forward.records import EMBEDDING, IGNORED, UNCHOSEN, Finding, Logits, Outline, Run, Sample, Survey
from reshard.forward.request import Side
from reshard.forward.runner import Runner, holding, replacing
from reshard.forward.tap import Tap, steer
from reshard.forward.tensors import Tensor, to_numpy


class HfRunner(Runner):
    def __init__(self, side: Side, run: Run, device: Any, weights: Tensors | None = None) -> None:
        super().__init__(side, run, device)
        self._outer = hf.build_empty(side, self.dtype)
        self._model = hf.language_part(self._outer, device)
        self._layers, self.rows = self._model.model.layers, self._model.config.vocab_size
        self._weights = weights or open_weights(side, run)
        self._empty = dict(self._model.state_dict())
        self._rank = dist.get_rank() if run.ranks > 1 else 0
        stored = self._weights.shapes
        self._mtp = {name for name in stored if name.startswith("mtp.") or (layer_of(name) or 0) >= len(self._layers)}
        self._skipped = self._mtp | {name for name in stored if name.endswith("rotary_emb.inv_freq")}

    def survey(self) -> Survey:
        config, stored = self._model.config, self._weights.shapes
        routers = {i: router for i, layer in enumerate(self._layers) if (router := _router(layer)) is not None}
        experts = max((len(router.weight) for router in routers.values()), default=0)
        top_k = config.num_experts_per_tok if routers else 0
        outline = Outline(len(self._layers), config.hidden_size, config.vocab_size, experts, top_k, tuple(routers))
        outline = outline._replace(labels=getattr(self._outer, "num_labels", 0))
        size = sum(parameter.numel() for parameter in self._model.parameters()) * self.dtype.itemsize
        steps = list(range(EMBEDDING, len(self._layers) + 1))[self._rank :: self.run.ranks]
        survey = Survey(outline, steps, "transformers", self._weights.precision, int(size * 1.3))
        survey.unclaimed = set(stored) - self._skipped
        for name, empty in self._empty.items():
            shapes: list[tuple[int | None, str | None, tuple[int, ...]]] = [
                (None, self._stored(name), tuple(empty.shape))
            ]
            if is_routed(name) and empty.ndim == 3 and shapes[0][1] is None:
                shapes = []
                for expert in range(experts):
                    parts: Sequence[str | None] = expert_names(name, expert, stored) or [None]
                    shapes += [(expert, part, (empty.shape[1] // len(parts), empty.shape[2])) for part in parts]
            for number, found, shape in shapes:
                if found is None or stored[found] != shape:
                    fault = f"has the shape {list(stored[found])}, not {list(shape)}" if found else "is missing"
                    whose = "" if number is None else f" of expert {number}"
                    survey.problems.append(
                        Finding(layer_of(name), "load", number, f"{found or name!r}{whose} {fault}.")
                    )
                survey.unclaimed.discard(found)
        if self._mtp:
            survey.unexercised.append(f"{len(self._mtp)} tensors of the MTP layers")
        return survey

    @contextlib.contextmanager
    def embedding(self) -> Iterator[Callable[[Tensor], Tensor]]:
        with self._holding([TABLE]):
            yield lambda ids: self._layer_inputs(input_ids=ids[None])[0][0][0][0]

    def layer(self, number: int, hidden: Tensor, tap: Tap, together: bool) -> Tensor:
        layer, prefix = self._layers[number], f"model.layers.{number}."
        mlp, router = _mlp(layer), _router(layer)
        (_, *args), kwargs = self._layer_inputs(inputs_embeds=hidden[None])[number]
        names = [name for name in self._empty if name.startswith(prefix)]
        with self._holding([name for name in names if not is_routed(name)]), contextlib.ExitStack() as hooks:
            for name, kind in children(layer, "transformers").items():
                hooks.enter_context(getattr(layer, name).register_forward_hook(partial(_watch, tap, kind.module)))
            if router is not None:
                routed = [name for name in names if is_routed(name)]
                experts = partial(self._run_experts, mlp.experts, routed, tap, together and self.run.ranks > 1)
                hooks.enter_context(replacing(mlp.experts, "forward", experts))
                hooks.enter_context(router.register_forward_hook(partial(_watch_router, tap)))
                if (shared := getattr(mlp, "shared_experts", getattr(mlp, "shared_expert", None))) is not None:
                    hooks.enter_context(shared.register_forward_hook(partial(_watch_shared, tap, mlp)))
            return layer(hidden[None], *args, **kwargs)[0]

    def output(self, hidden: Tensor, tap: Tap) -> Tensor:
        norm = self._model.model.norm
        with (
            self._holding([FINAL_NORM, HEAD]),
            self._without_layers(lambda *args, **kwargs: hidden[None]),
            norm.register_forward_hook(partial(_watch, tap, "final_norm")),
        ):
            return self._model(inputs_embeds=hidden[None]).logits[0]

    def load_whole(self) -> None:
        self._whole = hf.load_pretrained(self._outer, self._weights, self._skipped, self.dtype, self.device)

    def logits(self, ids: Tensor, routing: Mapping[int, Values]) -> Logits:
        result = Logits(None, {}, {})

        def watch(number: int, router: Any, args: Any, output: Any) -> Any:
            return _gather(steer(result, routing, number, _spread(output)), output)

        with contextlib.ExitStack() as hooks:
            for number, layer in enumerate(hf.decoder(self._whole).layers):
                if (router := _router(layer)) is not None:
                    hooks.enter_context(router.register_forward_hook(partial(watch, number)))
            return result._replace(values=to_numpy(self._whole_logits(ids)))

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        total = 0.0
        for batch in batches[self._rank :: self.run.ranks]:
            inputs, labels = self.pad(batch, max(len(sample.inputs) for sample in batch), len(batch), IGNORED)
            logits = self._whole(inputs).logits.flatten(0, 1).float()
            total += float(torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="none").double().sum())
        return total

    def _whole_logits(self, ids: Tensor) -> Tensor:
        if not hasattr(self._whole, "score"):
            return self._whole(ids).logits
        every = []  # a classifier scores every token, and answers with the last one's scores
        with self._whole.score.register_forward_hook(lambda _, __, scores: every.append(scores[0])):
            last = self._whole(ids).logits
        return torch.cat([every[0][:-1], last])

    def _stored(self, name: str) -> str | None:
        found = stored_name(name, self._weights.shapes)
        if found is None and name in (TABLE, HEAD) and self._model.config.tie_word_embeddings:
            return stored_name(TABLE if name == HEAD else HEAD, self._weights.shapes)
        return found

    def _holding(self, names: list[str], expert: int | None = None) -> contextlib.AbstractContextManager[None]:
        return holding(self._model, ((name, self._fetch(name, expert)) for name in names))

    def _fetch(self, name: str, expert: int | None) -> Tensor:
        """A tensor of the model; or one expert of it, as a stack of one."""
        empty = self._empty[name]
        out = torch.empty(empty.shape[expert is not None :], dtype=empty.dtype, device=self.device)
        if found := self._stored(name):
            self._weights.read(found, out, expert)
            self.inspect(found if expert is None else name, out, layer_of(name), expert)
        elif expert is not None:
            parts = expert_names(name, expert, self._weights.shapes)
            for part, rows in zip(parts, out.chunk(len(parts)), strict=True):
                self._weights.read(part, rows)
                self.inspect(name if self.run.rounding else part, rows, layer_of(name), expert)
        return out if expert is None else out[None]

    def _run_experts(
        self, experts: Any, names: list[str], tap: Tap, shared: bool, hidden: Tensor, *args: Tensor, **kwargs: Tensor
    ) -> Tensor:
        """transformers' own forward, on one expert at a time, with the probes after that expert's tokens."""
        chosen, weights = (*args, *kwargs.values())
        total, probes = torch.zeros_like(hidden), tap.probes(hidden)
        for expert in (
            range(experts.num_experts)[self._rank :: self.run.ranks] if shared else range(experts.num_experts)
        ):
            tokens, slots = torch.where(chosen == expert)
            scales = torch.cat([weights[tokens, slots], weights.new_ones(len(probes))])[:, None]
            with self._holding(names, expert):
                first = torch.zeros_like(scales, dtype=torch.long)
                output = type(experts).forward(experts, torch.cat([hidden[tokens], probes]), first, scales)
            total.index_add_(0, tokens, output[: len(tokens)])
            tap.expert(expert, output[len(tokens) :])
        if shared:
            dist.all_reduce(total)
        return total

    def _layer_inputs(self, **inputs: Tensor) -> list[tuple[Any, Any]]:
        """What the model would pass to each layer: hidden states, its own masks and its own rotary tables."""
        calls = []

        def note(*args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            return args[0]

        with self._without_layers(note), replacing(self._model.model.norm, "forward", lambda hidden: hidden):
            self._model.model(**inputs)
        return calls

    @contextlib.contextmanager
    def _without_layers(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(replacing(layer, "forward", stand_in))
            yield


def _mlp(layer: Any) -> Any:
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def _router(layer: Any) -> Any:
    mlp = _mlp(layer)
    return getattr(mlp, "router", getattr(mlp, "gate", None)) if hasattr(mlp, "experts") else None


def _watch(tap: Tap, name: str, module: Any, args: Any, output: Any) -> Any:
    return (tap(name, output[0]), *output[1:]) if isinstance(output, tuple) else tap(name, output)


def _watch_shared(tap: Tap, mlp: Any, module: Any, args: Any, output: Tensor) -> None:
    gate = getattr(mlp, "shared_expert_gate", None)
    tap.record("shared_expert", output if gate is None else output * gate(args[0]).sigmoid())


def _watch_router(tap: Tap, router: Any, args: Any, output: Any) -> Any:
    def choose(logits: Tensor) -> Tensor:
        with _GivenLogits(logits):
            return _spread(router.forward(logits.new_zeros(1, router.weight.shape[1])))

    return _gather(tap.route(output[0], _spread(output), choose), output)


def _spread(output: Any) -> Tensor:
    """A router's (logits, weights, experts) as a table of weights."""
    logits, weights, chosen = output
    return torch.full(logits.shape, UNCHOSEN, device=logits.device).scatter(1, chosen, weights.float())


def _gather(table: Tensor, like: Any) -> Any:
    weights, chosen = table.topk(like[2].shape[1])
    return like[0], weights.to(like[1].dtype), chosen


class _GivenLogits(TorchFunctionMode):  # type: ignore[misc]
    """Stands in for a router's one linear map, which leaves its rule for choosing."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__()
        self._logits = logits

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._logits if func is torch.nn.functional.linear else func(*args, **(kwargs or {}))
