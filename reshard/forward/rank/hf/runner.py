"""Run transformers' layers one at a time, and their experts one at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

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
from reshard.forward.rank.hf.whole import summed_loss, whole_bytes
from reshard.forward.rank.runner import Runner, holding, next_embeddings, replacing
from reshard.forward.rank.tap import Tap, steer, watching
from reshard.forward.rank.tensors import Tensor, first_output, to_numpy
from reshard.forward.records import Logits, ModelShape, RankSurvey, RunSpec, Sample
from reshard.forward.request import Side

PICKS = "prev_topk_indices"  # a layer that is given these returns its own too


class _NeededTensor(NamedTuple):
    """A stored tensor that the model needs, for all or part of one of its own."""

    name: str | None  # None if the checkpoint has it under no name
    shape: tuple[int, ...]
    expert: int | None = None


class _LayerCall(NamedTuple):
    """What the model passes to one layer."""

    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class HfRunner(Runner):
    def __init__(self, side: Side, run: RunSpec, device: Any, weights: Tensors | None = None) -> None:
        super().__init__(side, run, device)
        self._outer = hf.build_empty(side, self.dtype, run.mtp_layers)
        self._model = hf.language_part(self._outer, device)
        body = self._model.model
        config = self._model.config
        self._layers = body.layers
        self.rows = config.vocab_size
        self._halves = mtp.halves(config)
        self._depth = len(body.layers) - run.mtp_layers * self._halves  # the decoder's own layers
        self._other_epsilon = hf.set_latent_epsilon(self._model, side.latent_norm_epsilon)
        self.residual_multiplier = getattr(body.layers[0], "residual_multiplier", 1.0)
        table, norm = hf.ends(body)
        self._table = f"model.{table}.weight"
        self._norm = getattr(body, norm)
        with torch.device("meta"):
            around = [mtp.Around(config, self._norm, getattr(body, "hc_head", None)) for _ in range(run.mtp_layers)]
        self._model.mtp = torch.nn.ModuleList(around).to(self.dtype)
        self._weights = weights or open_weights(side, run)
        self._mtp: dict[str, str] = {}  # by its stored name, the name here of each tensor of an MTP layer
        for name in self._weights.shapes:
            if new_name := mtp.renamed(name, self._depth, self._halves):
                self._mtp[name] = new_name
        self._named = Renamed(self._weights, self._outer, self._mtp)
        self._empty = dict(self._model.state_dict())
        self._rank = dist.get_rank() if run.ranks > 1 else 0
        self._rotary_tables = {name for name in self._weights.shapes if name.endswith("rotary_emb.inv_freq")}

    def survey(self) -> RankSurvey:
        shape = self._shape()
        steps = shape.steps[self._rank :: self.run.ranks]
        survey = RankSurvey(shape, steps, "transformers", self._weights.precision, whole_bytes(self._outer, self.dtype))
        survey.unclaimed = {name for name in self._weights.shapes if not self._is_idle(name)}
        for name in self._empty:
            for need in self._needs(name, shape.experts):
                self._claim(name, need, survey)
        if self._mtp and not self.run.mtp_layers:
            survey.unexercised.append(f"{len(self._mtp)} tensors of the MTP layers")
        if self._other_epsilon:
            survey.unexercised.append(
                f"transformers' own epsilon in the latent norms: Megatron's {self.side.latent_norm_epsilon} ran there"
            )
        return survey

    def _shape(self) -> ModelShape:
        config = self._model.config
        experts_by_layer = {}
        for number, layer in enumerate(self._layers):
            router = moe.router_of(layer)
            if router is not None:
                experts_by_layer[number] = len(router.weight)
        return ModelShape(
            layers=self._depth,
            hidden_size=config.hidden_size,
            vocabulary=config.vocab_size,
            experts=max(experts_by_layer.values(), default=0),
            experts_per_token=config.num_experts_per_tok if experts_by_layer else 0,
            moe_layers=tuple(number for number in experts_by_layer if number < self._depth),
            labels=getattr(self._outer, "num_labels", 0),
            mtp_layers=self.run.mtp_layers,
        )

    def _is_idle(self, stored: str) -> bool:
        """Whether a stored tensor rightly has no place in the model that runs."""
        if stored in self._mtp:
            return not self.run.mtp_layers or mtp.COPIES.search(stored) is not None
        return stored in self._rotary_tables or (configs.has_idle_tower(self.side.config) and is_tower(stored))

    def _needs(self, name: str, experts: int) -> list[_NeededTensor]:
        """The stored tensors that make one of the model's: itself, each expert's, or the parts that it joins."""
        shape = tuple(self._empty[name].shape)
        if whole := self._stored(name):
            return [_NeededTensor(whole, shape)]
        if not is_routed(name) or len(shape) != 3:
            return _stacked(joined_names(name, self._named.shapes), shape)
        needs = []
        for expert in range(experts):
            needs += _stacked(expert_names(name, expert, self._named.shapes), shape[1:], expert)
        return needs

    def _claim(self, name: str, need: _NeededTensor, survey: RankSurvey) -> None:
        """Strike a stored tensor off the survey's unclaimed ones, and note it if it is missing or misshapen."""
        whose = "" if need.expert is None else f" of expert {need.expert}"
        if need.name is None:
            survey.add_problem(f"{name!r}{whose} is missing.", layer_of(name), need.expert)
            return
        origin = self._named.origins[need.name]
        survey.unclaimed.discard(origin)
        shape = self._named.shapes[need.name]
        if shape != need.shape:
            message = f"{origin!r}{whose} has the shape {list(shape)}, not {list(need.shape)}."
            survey.add_problem(message, layer_of(name), need.expert)

    @contextlib.contextmanager
    def embedding(self) -> Iterator[Callable[[Tensor], Tensor]]:
        with self._holding([self._table]):
            yield lambda ids: self._layer_inputs(input_ids=ids[None])[0].hidden[0].flatten(1)

    def layer(self, number: int, hidden: Tensor, tap: Tap, together: bool) -> Tensor:
        if number < self._depth:
            return self._run_layer(number, hidden, tap, together)
        index = number - self._depth
        around = self._model.mtp[index]
        first_inner = self._depth + index * self._halves
        with self._holding([name for name in self._empty if name.startswith(f"mtp.{index}.")]):
            embeddings = next_embeddings(hidden, len(self._norm.weight))
            hidden = tap("mtp_projection", around.before(embeddings, hidden))
            for inner in range(first_inner, first_inner + self._halves):
                hidden = self._run_layer(inner, hidden, tap, together=False)
            tap.record("mtp_norm", around.after(tap("residual", hidden)))
        return hidden

    def output(self, hidden: Tensor, tap: Tap) -> Tensor:
        inputs = self._embeddings_like(hidden)
        streams = hidden.view(self._layer_inputs(inputs_embeds=inputs)[0].hidden.shape)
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
        first, args, kwargs = self._layer_inputs(inputs_embeds=self._embeddings_like(hidden))[number]
        if "input_ids" in kwargs:
            kwargs["input_ids"] = torch.tensor([tap.seen.ids], device=self.device)
        if PICKS in kwargs and tap.seen.picks is not None:
            picks = torch.tensor(tap.seen.picks, device=self.device)
            kwargs[PICKS] = picks.where(picks >= 0, picks.amax(1, keepdim=True))[None]
        names = [name for name in self._empty if name.startswith(prefix)]
        routed = [name for name in names if is_routed(name)]
        sharing_ranks = self.run.ranks if together else 1
        with (
            self._holding([name for name in names if name not in routed]),
            watching(tap, layer, "transformers"),
            moe.watching(tap, layer, partial(self._holding, routed), self._rank, sharing_ranks),
        ):
            output = layer(hidden.view(first.shape), *args, **kwargs)
        if isinstance(output, tuple) and output[1] is not None:
            tap.pick(output[1])
        return first_output(output)[0].flatten(1)

    def load_whole(self) -> None:
        skipped = self._mtp.keys() | self._rotary_tables
        self._whole = hf.load_pretrained(self._outer, self._weights, skipped, self.dtype, self.device)
        hf.set_latent_epsilon(self._whole, self.side.latent_norm_epsilon)

    def logits(self, ids: Tensor, routing: Mapping[int, Values]) -> Logits:
        result = Logits(None, {}, {})

        def watch(number: int, router: Any, args: Any, output: Any) -> Any:
            return moe.gather(steer(result, routing, number, moe.spread(output)), output)

        with contextlib.ExitStack() as hooks:
            for number, layer in enumerate(hf.decoder(self._whole).layers):
                router = moe.router_of(layer)
                if router is not None:
                    hooks.enter_context(router.register_forward_hook(partial(watch, number)))
            return result._replace(values=to_numpy(self._whole_logits(ids)))

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        return summed_loss(self, self._whole, batches)

    def _whole_logits(self, ids: Tensor) -> Tensor:
        if not hasattr(self._whole, "score") or configs.scores_tokens(self.side.config):
            return self._whole(ids).logits
        every = []  # a classifier scores every token, and answers with the last one's scores
        with self._whole.score.register_forward_hook(lambda _, __, scores: every.append(scores[0])):
            last = self._whole(ids).logits
        return torch.cat([every[0][:-1], last])

    def _stored(self, name: str) -> str | None:
        """The checkpoint's name for a tensor of the model. Where the tables are tied, either stands for both."""
        stored = stored_name(name, self._named.shapes)
        if stored is None and name in (self._table, HEAD) and self._model.config.tie_word_embeddings:
            return stored_name(self._table if name == HEAD else HEAD, self._named.shapes)
        return stored

    def _holding(self, names: list[str], expert: int | None = None) -> contextlib.AbstractContextManager[None]:
        return holding(self._model, ((name, self._fetch(name, expert)) for name in names))

    def _fetch(self, name: str, expert: int | None) -> Tensor:
        """A tensor of the model; or one expert of it, as a stack of one."""
        empty = self._empty[name]
        shape = empty.shape if expert is None else empty.shape[1:]
        out = torch.empty(shape, dtype=empty.dtype, device=self.device)
        origins = self._named.origins
        # A flag names the stored tensor, but rounding goes by the model's own names.
        rounding = self.run.rounding
        if whole := self._stored(name):
            self._named.read(whole, out, expert)
            by_model_name = expert is not None or (rounding and rounding.others)
            self.inspect(name if by_model_name else origins[whole], out, layer_of(name), expert)
        else:
            stored = self._named.shapes
            parts = joined_names(name, stored) if expert is None else expert_names(name, expert, stored)
            for part, rows in zip(parts, out.chunk(len(parts)), strict=True):
                self._named.read(part, rows)
                self.inspect(name if rounding else origins[part], rows, layer_of(name), expert)
        return out if expert is None else out[None]

    def _layer_inputs(self, **inputs: Tensor) -> list[_LayerCall]:
        """What the model would pass to each layer: hidden states, its own masks and its own rotary tables."""
        calls = []

        def note(hidden: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            calls.append(_LayerCall(hidden, args, kwargs))
            return hidden

        with self._without_layers(note), contextlib.ExitStack() as skipped:
            for end in filter(None, (self._norm, getattr(self._model.model, "hc_head", None))):
                skipped.enter_context(replacing(end, "forward", lambda hidden: hidden))
            self._model.model(**inputs)
        return calls

    @contextlib.contextmanager
    def _without_layers(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden = stand_in(*args, **kwargs)
            return (hidden, None) if PICKS in kwargs else hidden

        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(replacing(layer, "forward", forward))
            yield


def _stacked(parts: list[str], shape: tuple[int, ...], expert: int | None = None) -> list[_NeededTensor]:
    """Equal parts that make this shape, one above the other. With none, the tensor is missing."""
    if not parts:
        return [_NeededTensor(None, shape, expert)]
    return [_NeededTensor(part, (shape[0] // len(parts), *shape[1:]), expert) for part in parts]
