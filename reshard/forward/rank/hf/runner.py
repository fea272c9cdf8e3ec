"""Run transformers' layers one at a time, and their experts one at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from reshard.dtypes import Values
from reshard.forward import configs
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.hf import moe, mtp
from reshard.forward.rank.hf.model import HEAD
from reshard.forward.rank.hf.names import expert_names, is_routed, is_tower, joined_names, layer_of, stored_name
from reshard.forward.rank.hf.views import Renamed, open_weights
from reshard.forward.rank.hf.weights import Tensors
from reshard.forward.rank.runner import Runner, holding, next_embeddings, replacing
from reshard.forward.rank.tap import Tap, steer, watching
from reshard.forward.rank.tensors import Tensor, to_numpy
from reshard.forward.records import IGNORED, Finding, Logits, Outline, Run, Sample, Survey
from reshard.forward.request import Side

PICKS = "prev_topk_indices"  # a layer that is given these returns its own too


class HfRunner(Runner):
    def __init__(self, side: Side, run: Run, device: Any, weights: Tensors | None = None) -> None:
        super().__init__(side, run, device)
        self._outer = hf.build_empty(side, self.dtype, run.mtp_layers)
        self._model = hf.language_part(self._outer, device)
        body = self._model.model
        config = self._model.config
        self._layers = body.layers
        self.rows = config.vocab_size
        self._halves = mtp.halves(config)
        self._count = len(body.layers) - run.mtp_layers * self._halves
        self._other_epsilon = hf.set_latent_epsilon(self._model, side.latent_norm_epsilon)
        self.residual_multiplier = getattr(body.layers[0], "residual_multiplier", 1.0)
        table, norm = hf.ends(body)
        self._table = f"model.{table}.weight"
        self._norm = getattr(body, norm)
        with torch.device("meta"):
            around = [mtp.Around(config, self._norm, getattr(body, "hc_head", None)) for _ in range(run.mtp_layers)]
        self._model.mtp = torch.nn.ModuleList(around).to(self.dtype)
        self._weights = weights or open_weights(side, run)
        renamed = ((name, mtp.renamed(name, self._count, self._halves)) for name in self._weights.shapes)
        self._mtp = {name: new for name, new in renamed if new}
        self._named = Renamed(self._weights, self._outer, self._mtp)
        self._empty = dict(self._model.state_dict())
        self._rank = dist.get_rank() if run.ranks > 1 else 0
        self._skipped = self._mtp.keys() | {
            name for name in self._weights.shapes if name.endswith("rotary_emb.inv_freq")
        }

    def survey(self) -> Survey:
        config = self._model.config
        stored = self._named.shapes
        routers = {i: router for i, layer in enumerate(self._layers) if (router := moe.router_of(layer)) is not None}
        experts = max((len(router.weight) for router in routers.values()), default=0)
        top_k = config.num_experts_per_tok if routers else 0
        sparse = tuple(i for i in routers if i < self._count)
        outline = Outline(self._count, config.hidden_size, config.vocab_size, experts, top_k, sparse)
        outline = outline._replace(labels=getattr(self._outer, "num_labels", 0), mtp_layers=self.run.mtp_layers)
        size = sum(parameter.numel() for parameter in self._outer.parameters()) * self.dtype.itemsize
        steps = outline.steps[self._rank :: self.run.ranks]
        survey = Survey(outline, steps, "transformers", self._weights.precision, int(size * 1.3))
        unrun = {
            name for name in self._skipped if name not in self._mtp or mtp.COPIES.search(name) or not self._model.mtp
        }
        idle = configs.has_idle_tower(self.side.config)
        survey.unclaimed = {name for name in self._weights.shapes if not (idle and is_tower(name))} - unrun
        for name, empty in self._empty.items():
            shapes: list[tuple[int | None, str | None, tuple[int, ...]]] = [
                (None, self._stored(name), tuple(empty.shape))
            ]
            if is_routed(name) and empty.ndim == 3 and shapes[0][1] is None:
                shapes = []
                for expert in range(experts):
                    parts: Sequence[str | None] = expert_names(name, expert, stored) or [None]
                    shapes += [(expert, part, (empty.shape[1] // len(parts), empty.shape[2])) for part in parts]
            elif shapes[0][1] is None and (parts := joined_names(name, stored)):
                shapes = [(None, part, (len(empty) // len(parts), *empty.shape[1:])) for part in parts]
            for number, found, shape in shapes:
                origin = found and self._named.origins[found]
                if found is None or stored[found] != shape:
                    fault = f"has the shape {list(stored[found])}, not {list(shape)}" if found else "is missing"
                    whose = "" if number is None else f" of expert {number}"
                    survey.problems.append(
                        Finding(layer_of(name), "load", number, f"{origin or name!r}{whose} {fault}.")
                    )
                survey.unclaimed.discard(origin)
        if self._mtp and not self._model.mtp:
            survey.unexercised.append(f"{len(self._mtp)} tensors of the MTP layers")
        if self._other_epsilon:
            survey.unexercised.append(
                f"transformers' own epsilon in the latent norms: Megatron's {self.side.latent_norm_epsilon} ran there"
            )
        return survey

    @contextlib.contextmanager
    def embedding(self) -> Iterator[Callable[[Tensor], Tensor]]:
        with self._holding([self._table]):
            yield lambda ids: self._layer_inputs(input_ids=ids[None])[0][0][0][0].flatten(1)

    def layer(self, number: int, hidden: Tensor, tap: Tap, together: bool) -> Tensor:
        if (depth := number - self._count) < 0:
            return self._run_layer(number, hidden, tap, together)
        around = self._model.mtp[depth]
        with self._holding([name for name in self._empty if name.startswith(f"mtp.{depth}.")]):
            hidden = tap("mtp_projection", around.before(next_embeddings(hidden, len(self._norm.weight)), hidden))
            for half in range(self._halves):
                hidden = self._run_layer(self._count + depth * self._halves + half, hidden, tap, False)
            tap.record("mtp_norm", around.after(tap("residual", hidden)))
        return hidden

    def output(self, hidden: Tensor, tap: Tap) -> Tensor:
        inputs = self._embeddings_like(hidden)
        streams = hidden.view(self._layer_inputs(inputs_embeds=inputs)[0][0][0].shape)
        ends = [name for name in self._empty if not name.startswith(("model.layers.", "mtp.", self._table))]
        with (
            self._holding(ends),
            self._without_layers(lambda *args, **kwargs: streams),
            self._norm.register_forward_hook(lambda _, __, normed: tap("final_norm", normed)),
        ):
            return self._model(inputs_embeds=inputs).logits[0]

    def _embeddings_like(self, hidden: Tensor) -> Tensor:
        return hidden[None, :, : len(self._norm.weight)]

    def _run_layer(self, number: int, hidden: Tensor, tap: Tap, together: bool) -> Tensor:
        layer = self._layers[number]
        prefix = f"model.layers.{number}."
        (first, *args), kwargs = self._layer_inputs(inputs_embeds=self._embeddings_like(hidden))[number]
        if "input_ids" in kwargs:
            kwargs["input_ids"] = torch.tensor([tap.seen.ids], device=self.device)
        if PICKS in kwargs and tap.seen.picks is not None:
            picks = torch.tensor(tap.seen.picks, device=self.device)
            kwargs[PICKS] = picks.where(picks >= 0, picks.amax(1, keepdim=True))[None]
        names = [name for name in self._empty if name.startswith(prefix)]
        routed = [name for name in names if is_routed(name)]
        with (
            self._holding([name for name in names if name not in routed]),
            watching(tap, layer, "transformers"),
            moe.watching(tap, layer, partial(self._holding, routed), self._rank, self.run.ranks if together else 1),
        ):
            output = layer(hidden.view(first.shape), *args, **kwargs)
        if isinstance(output, tuple) and output[1] is not None:
            tap.pick(output[1])
        return (output[0] if isinstance(output, tuple) else output)[0].flatten(1)

    def load_whole(self) -> None:
        self._whole = hf.load_pretrained(self._outer, self._weights, self._skipped, self.dtype, self.device)
        hf.set_latent_epsilon(self._whole, self.side.latent_norm_epsilon)

    def logits(self, ids: Tensor, routing: Mapping[int, Values]) -> Logits:
        result = Logits(None, {}, {})

        def watch(number: int, router: Any, args: Any, output: Any) -> Any:
            return moe.gather(steer(result, routing, number, moe.spread(output)), output)

        with contextlib.ExitStack() as hooks:
            for number, layer in enumerate(hf.decoder(self._whole).layers):
                if (router := moe.router_of(layer)) is not None:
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
        if not hasattr(self._whole, "score") or configs.scores_tokens(self.side.config):
            return self._whole(ids).logits
        every = []  # a classifier scores every token, and answers with the last one's scores
        with self._whole.score.register_forward_hook(lambda _, __, scores: every.append(scores[0])):
            last = self._whole(ids).logits
        return torch.cat([every[0][:-1], last])

    def _stored(self, name: str) -> str | None:
        found = stored_name(name, self._named.shapes)
        if found is None and name in (self._table, HEAD) and self._model.config.tie_word_embeddings:
            return stored_name(self._table if name == HEAD else HEAD, self._named.shapes)
        return found

    def _holding(self, names: list[str], expert: int | None = None) -> contextlib.AbstractContextManager[None]:
        return holding(self._model, ((name, self._fetch(name, expert)) for name in names))

    def _fetch(self, name: str, expert: int | None) -> Tensor:
        """A tensor of the model; or one expert of it, as a stack of one."""
        empty = self._empty[name]
        out = torch.empty(empty.shape[expert is not None :], dtype=empty.dtype, device=self.device)
        stored = self._named.shapes
        origins = self._named.origins
        if found := self._stored(name):
            self._named.read(found, out, expert)
            own = expert is not None or (self.run.rounding and self.run.rounding.others)  # it goes by these names
            self.inspect(name if own else origins[found], out, layer_of(name), expert)
        else:
            parts = joined_names(name, stored) if expert is None else expert_names(name, expert, stored)
            for part, rows in zip(parts, out.chunk(len(parts)), strict=True):
                self._named.read(part, rows)
                self.inspect(name if self.run.rounding else origins[part], rows, layer_of(name), expert)
        return out if expert is None else out[None]

    def _layer_inputs(self, **inputs: Tensor) -> list[tuple[Any, Any]]:
        """What the model would pass to each layer: hidden states, its own masks and its own rotary tables."""
        calls = []

        def note(*args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            return args[0]

        with self._without_layers(note), contextlib.ExitStack() as skipped:
            for end in filter(None, (self._norm, getattr(self._model.model, "hc_head", None))):
                skipped.enter_context(replacing(end, "forward", lambda hidden: hidden))
            self._model.model(**inputs)
        return calls

    @contextlib.contextmanager
    def _without_layers(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            return (stand_in(*args, **kwargs), None) if PICKS in kwargs else stand_in(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(replacing(layer, "forward", forward))
            yield
