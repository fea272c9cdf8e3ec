"""Run transformers' layers one at a time, and their experts one at a time."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from reshard.forward import configs
from reshard.forward.rank.hf import declared, guessed, loader, moe, mtp
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.hf.long_context import PICKS, HfProber
from reshard.forward.rank.hf.names import is_tower
from reshard.forward.rank.hf.supply import HfSupply
from reshard.forward.rank.hf.views import Renamed, open_weights
from reshard.forward.rank.hf.weights import Tensors
from reshard.forward.rank.hf.whole import summed_loss, whole_bytes
from reshard.forward.rank.language import LanguageRunner
from reshard.forward.rank.loads import WeightLoad, slabs_of
from reshard.forward.rank.peers import all_as_replicas
from reshard.forward.rank.runner import Embed, Head, next_embeddings, replacing
from reshard.forward.rank.tap import Tap, watching
from reshard.forward.rank.tensors import Tensor, first_output
from reshard.forward.records import Mismatch, ModelShape, RankSurvey, RunSpec, Sample
from reshard.forward.request import Side

NGRAM_IDS = "ple_input_ids"  # a body that is given embeddings without these searches its whole table for them


class _LayerCall(NamedTuple):
    """What the model passes to one layer."""

    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class HfRunner(LanguageRunner):
    _supply: HfSupply

    def __init__(self, side: Side, run: RunSpec, device: Any, weights: Tensors | None = None) -> None:
        super().__init__(side, run, device)
        self._outer = hf.build_empty(side, self.dtype, run.mtp_layers)
        self._model = hf.language_part(self._outer, device)
        body = self._model.model
        config = self._model.config
        self._layers = body.layers
        self.rows = config.vocab_size
        self._halves = mtp.halves(config)
        self._depth = len(body.layers) - run.mtp_layers * self._halves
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
        renamed = Renamed(self._weights, self._outer, self._mtp, side.is_guessed)
        self._supply = HfSupply(self.intake, self._model, renamed, self._table)
        self.peers = all_as_replicas(run.ranks)
        self._body_output: Any = None  # the last that `final_norm` gave
        self._rotary_tables = {name for name in self._weights.shapes if name.endswith("rotary_emb.inv_freq")}
        self._skipped = self._mtp.keys() | self._rotary_tables  # transformers has no MTP, and makes its own tables

    def survey(self) -> RankSurvey:
        shape = self._shape()
        steps = [step for step in shape.steps if self.leads(step) or not self._is_dense(step)]
        survey = RankSurvey(shape, steps, "transformers", self._weights.precision, whole_bytes(self._outer, self.dtype))
        survey.unclaimed = {name for name in self._weights.shapes if not self._is_idle(name)}
        self._supply.claim(survey)
        if self.side.is_guessed:
            survey.problems += guessed.miswired(self._model.model, self.device)
        if self._mtp and not self.run.mtp_layers:
            survey.unexercised.append(f"{len(self._mtp)} tensors of the MTP layers")
        if self._other_epsilon:
            survey.unexercised.append(
                f"transformers' own epsilon in the latent norms: Megatron's {self.side.latent_norm_epsilon} ran there"
            )
        return survey

    def judge_index(self) -> list[Mismatch]:
        shapes = {name: shape for name, shape in self._weights.shapes.items() if name not in self._skipped}
        places = loader.by_outer_name(self._supply.places(self._depth), self._model, self._outer)
        problems = loader.judge(hf.build_empty(self.side, self.dtype), shapes, places)
        if self.side.is_target and self.side.format == "hf" and not self.side.arrays:
            faults = declared.contradictions(self.side.store, self._weights.precision)
            problems += [Mismatch(None, "load", None, fault) for fault in faults]
        return problems

    def _shape(self) -> ModelShape:
        config = self._model.config
        experts_by_layer = {}
        for number, layer in enumerate(self._layers):
            if count := moe.expert_count(layer):
                experts_by_layer[number] = count
        return ModelShape(
            layers=self._depth,
            hidden_size=config.hidden_size,
            vocabulary=config.vocab_size,
            experts=max(experts_by_layer.values(), default=0),
            experts_per_token=hf.experts_per_token(config) if experts_by_layer else 0,
            moe_layers=tuple(number for number in experts_by_layer if number < self._depth),
            labels=getattr(self._outer, "num_labels", 0),
            mtp_layers=self.run.mtp_layers,
        )

    def _is_idle(self, stored: str) -> bool:
        """Whether a stored tensor rightly has no place in the model that runs."""
        if stored in self._mtp:
            return not self.run.mtp_layers or mtp.COPIES.search(stored) is not None
        return stored in self._rotary_tables or (configs.has_idle_tower(self.side.config) and is_tower(stored))

    def leads(self, step: int) -> bool:
        """The ranks take dense layers in turn, so that each fetches its next while the others run theirs."""
        leader = step % self.peers.replicas if self._is_dense(step) else 0
        return self.peers.replica == leader

    def _is_dense(self, step: int) -> bool:
        return 0 <= step < self._depth and moe.router_of(self._layers[step]) is None

    def slabs(self, step: int) -> list[range]:
        if step == self._depth and configs.is_classifier(self.side.config):
            every = [range(self._outer.num_labels)]
        else:
            every = slabs_of(range(self.rows))
        return every[self.peers.replica :: self.peers.replicas]

    def _layer_loads(self, number: int, is_leader: bool) -> Iterator[WeightLoad]:
        for inner in self._inner_layers(number):
            if is_leader:
                yield self._supply.dense(inner)
            for expert in moe.experts_of(self._layers[inner], self.peers):
                yield self._supply.expert(inner, expert)

    def _inner_layers(self, number: int) -> range:
        """The model's own layers that make a layer, or that lie inside an MTP layer."""
        if number < self._depth:
            return range(number, number + 1)
        first = self._depth + (number - self._depth) * self._halves
        return range(first, first + self._halves)

    @contextlib.contextmanager
    def embedding(self, rows: range) -> Iterator[Embed]:
        def embed(ids: Tensor, positions: Tensor) -> Tensor:
            """Each id is a sequence of its own, for which the model makes no large mask."""
            return self._layer_inputs(input_ids=ids[:, None] - rows.start)[0].hidden.flatten(1)

        table = self._model.get_submodule(self._table.removesuffix(".weight"))
        with self._supply.holding(self._supply.embedding(rows)), replacing(table, "padding_idx", None):
            yield embed

    def layer(self, number: int, hidden: Tensor, tap: Tap) -> Tensor:
        if number < self._depth:
            return self._run_layer(number, hidden, tap)
        around = self._model.mtp[number - self._depth]
        with self._supply.holding(self._supply.around_mtp(number - self._depth)):
            embeddings = next_embeddings(hidden, self._model.config.hidden_size)
            hidden = tap("mtp_projection", around.before(embeddings, hidden))
            for inner in self._inner_layers(number):
                hidden = self._run_layer(inner, hidden, tap)
            tap.record("mtp_norm", around.after(tap("residual", hidden)))
        return hidden

    def serve(self, number: int) -> None:
        for inner in self._inner_layers(number):
            moe.serve(self._layers[inner], self._share(inner), self.device)

    @contextlib.contextmanager
    def final_norm(self) -> Iterator[Callable[[Tensor, Tap], Tensor]]:
        def norm(hidden: Tensor, tap: Tap) -> Tensor:
            inputs = self._embeddings_like(hidden)
            streams = hidden.view(self._layer_inputs(inputs_embeds=inputs)[0].hidden.shape)
            with (
                self._without_layers(lambda *args, **kwargs: streams),
                self._norm.register_forward_hook(lambda _, __, normed: tap("final_norm", normed)),
            ):
                self._body_output = self._run_body(inputs_embeds=inputs)
            return self._body_output.last_hidden_state[0]

        with self._supply.holding(self._supply.ends()):
            yield norm

    @contextlib.contextmanager
    def head(self, rows: range) -> Iterator[Head]:
        def logits(normed: Tensor) -> Tensor:
            """The model's own forward, which may scale or cap them, on a body that only hands these states over."""
            self._body_output.last_hidden_state = normed[None]
            with replacing(self._model.model, "forward", lambda *args, **kwargs: self._body_output):
                return self._model(inputs_embeds=normed[None]).logits[0]

        with self._supply.holding(self._supply.head(rows)):
            yield logits

    def _embeddings_like(self, hidden: Tensor) -> Tensor:
        return hidden[None, :, : self._model.config.hidden_size]

    def _decoder_inputs(self, hidden: Tensor, tap: Tap) -> dict[str, Any]:
        """What the decoder is called with, for it to make a layer's masks and rotary tables."""
        return {"inputs_embeds": self._embeddings_like(hidden)}

    def _share(self, layer: int) -> moe.HfExpertShare:
        return moe.HfExpertShare(self.peers, lambda expert: self._supply.holding(self._supply.expert(layer, expert)))

    @functools.cached_property
    def _prober(self) -> HfProber:
        assert self.run.long_context is not None
        return HfProber(self.run.long_context, self._model.model, self._layer_inputs, self.device)

    def _run_layer(self, number: int, hidden: Tensor, tap: Tap) -> Tensor:
        layer = self._layers[number]
        first, args, kwargs = self._layer_inputs(**self._decoder_inputs(hidden, tap))[number]
        for name in kwargs.keys() & {"input_ids", NGRAM_IDS}:
            kwargs[name] = torch.tensor([tap.ids], device=self.device)
        if PICKS in kwargs and tap.picks is not None:
            picks = torch.tensor(tap.picks, device=self.device)
            kwargs[PICKS] = picks.where(picks >= 0, picks.amax(1, keepdim=True))[None]
        with self._supply.holding(self._supply.dense(number)), self._supply.looking_up():
            self._prober.probe(number, layer, hidden, tap, self.residual_multiplier)
            with contextlib.ExitStack() as watched:
                watched.enter_context(watching(tap, layer, "transformers"))
                watched.enter_context(moe.watching(tap, layer, self._share(number)))
                if self.side.is_guessed:
                    watched.enter_context(guessed.watching_clamps(number, layer, self.intake.remarks.problems))
                output = layer(hidden.view(first.shape), *args, **kwargs)
        if isinstance(output, tuple) and output[1] is not None:
            tap.pick(output[1])
        return first_output(output)[0].flatten(1)

    def load_whole(self) -> None:
        self._whole = hf.load_pretrained(self._outer, self._weights, self._skipped, self.dtype, self.device)
        hf.set_latent_epsilon(self._whole, self.side.latent_norm_epsilon)

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        return summed_loss(self, self._whole, batches)

    def _layer_inputs(self, **inputs: Tensor) -> list[_LayerCall]:
        """What the model would pass to each layer: hidden states, its own masks and its own rotary tables."""
        calls = []

        def note(hidden: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            calls.append(_LayerCall(hidden, args, kwargs))
            return hidden

        with self._without_layers(note), contextlib.ExitStack() as skipped:
            for end in filter(None, (self._norm, getattr(self._model.model, "hc_head", None))):
                skipped.enter_context(replacing(end, "forward", lambda hidden: hidden))
            self._run_body(**inputs)
        return calls

    def _run_body(self, **inputs: Tensor) -> Any:
        """Run the decoder around its layers. Any ids that it would pass on to them are zeros."""
        body = self._model.model
        if "inputs_embeds" in inputs and NGRAM_IDS in inspect.signature(body.forward).parameters:
            inputs[NGRAM_IDS] = torch.zeros(inputs["inputs_embeds"].shape[:2], dtype=torch.long, device=self.device)
        return body(**inputs)

    @contextlib.contextmanager
    def _without_layers(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden = stand_in(*args, **kwargs)
            return (hidden, None) if PICKS in kwargs else hidden

        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(replacing(layer, "forward", forward))
            yield
