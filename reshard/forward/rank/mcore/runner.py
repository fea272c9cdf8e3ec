"""Run megatron-core's layers one at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state as mpu

from reshard.forward import configs
from reshard.forward.modules import kinds_used
from reshard.forward.modules.axes import POSITIONS
from reshard.forward.rank.language import LanguageRunner
from reshard.forward.rank.loads import WeightLoad, slabs_of
from reshard.forward.rank.mcore import groups, hybrid, moe, schedule
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.adapted import AdaptedSource
from reshard.forward.rank.mcore.dist import DistSource
from reshard.forward.rank.mcore.long_context import MegatronProber
from reshard.forward.rank.mcore.picks import sharing_picks
from reshard.forward.rank.mcore.ranks import RankSource
from reshard.forward.rank.mcore.source import Source, list_weights, local_layers
from reshard.forward.rank.mcore.spec import choose_spec
from reshard.forward.rank.mcore.stand_ins.mla import omits_query_norm
from reshard.forward.rank.mcore.supply import MegatronSupply, TableRows
from reshard.forward.rank.runner import Embed, Head, next_embeddings, replacing
from reshard.forward.rank.tap import Tap, watching
from reshard.forward.rank.tensors import Tensor, first_output
from reshard.forward.records import EMBEDDING, ModelShape, RankSurvey, RunSpec, Sample, step_of_layer
from reshard.forward.request import Side

_QUERY_NORM = (
    "Where q_lora_rank is null, this megatron-core puts a norm before the query projection, and the checkpoint has "
    "none. megatron-core 0.16 loads it."
)


class MegatronRunner(LanguageRunner):
    _supply: MegatronSupply

    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self._args = side.megatron_args
        self._stored: Source = DistSource(side) if side.format == "megatron" else RankSource(side, run.layout)
        self._source = AdaptedSource(self._stored, side, run) if side.adapter else self._stored
        self._labels = configs.labels(side.config) if configs.is_classifier(side.config) else 0
        self._vocabulary: int = self._args["vocab_size"]
        self.rows = max(self._vocabulary, min(run.ids_in_use, self._args.get("padded_vocab_size") or 0))
        self._spec = choose_spec(self._args, self._source, run, device)
        with mcore.one_expert_a_layer() if run.one_expert else contextlib.nullcontext():
            self._built = mcore.build(
                side, run.layout, self.dtype, self._spec.engine, self._spec.grouped, run.mtp_layers
            )
        self._chunks = self._built[: run.layout.vpp]  # without the MTP layers
        self._layers: dict[int, list[Any]] = {}  # as transformers numbers them
        for layer in local_layers(self._built):
            self._layers.setdefault(layer.number, []).append(layer.module)
        self._depth = self._args["num_layers"] // hybrid.halves(self._args)
        self._wanted = list_weights(self._built, bool(self._labels))
        table_rows = TableRows(self._vocabulary, self.rows)
        self._supply = MegatronSupply(self.intake, self._source, self._built, self._wanted, table_rows)
        self._moes: dict[int, Any] = {}
        self.peers = groups.stage()
        self._teams = groups.teams()

    def survey(self) -> RankSurvey:
        config = self._chunks[0].config
        whole_bytes = sum(weight.empty.nbytes for weight in self._wanted)
        survey = RankSurvey(self._shape(), self._steps(), self._spec.title(config), self._source.precision, whole_bytes)
        has_family = bool(self.side.config)  # a model with none may have the norm
        if self.side.stock_modules and has_family and config.qk_layernorm and omits_query_norm(config):
            survey.add_problem(_QUERY_NORM)
        if any(weight.name == POSITIONS and len(weight.empty) > self.rows for weight in self._wanted):
            survey.unexercised.append(f"the learned positions from {self.rows} on")
        self._source.survey(self._built, self._wanted, survey)
        judged = [weight for weight in self._wanted if weight.chunk < len(self._chunks)]
        if self.run.one_expert:  # the others are left to the check itself
            survey.unclaimed = {name for name in survey.unclaimed if ".experts." not in name}
            judged = [weight for weight in judged if weight.expert is None]
        if not self.run.rounding:
            refusal = self._source.validate(judged)
            if refusal and not survey.problems:
                survey.add_problem(refusal)
        for name in self._fused_norms():
            survey.unexercised.append(
                f"{name} where the next linear layer fuses it: its faults show in the next module"
            )
        return survey

    def _shape(self) -> ModelShape:
        config = self._chunks[0].config
        moe_layers = moe.layers_with_experts(self._args, config)
        return ModelShape(
            layers=self._depth,
            hidden_size=config.hidden_size,
            vocabulary=self._vocabulary,
            experts=config.num_moe_experts or 0,
            experts_per_token=config.moe_router_topk if moe_layers else 0,
            moe_layers=moe_layers,
            labels=self._labels,
            mtp_layers=self.run.mtp_layers,
        )

    def _steps(self) -> list[int]:
        steps = [step_of_layer(number, self._depth) for number in self._layers]
        steps = [step for step in steps if self.leads(step) or not self._is_dense(step)]
        if self._chunks[0].pre_process:
            steps.append(EMBEDDING)
        if self._chunks[-1].post_process:
            steps.append(self._depth)
        return sorted(steps)

    def _fused_norms(self) -> list[str]:
        """The result's names for the norms that have no module of their own here."""
        names = set()
        for weight in self._wanted:
            if weight.leaf.endswith("layer_norm_weight") and "_up_proj" not in weight.leaf:
                names.add("mlp_norm" if "mlp." in weight.leaf else "attention_norm")
        return sorted(names)

    def leads(self, step: int) -> bool:
        """The teams take dense layers in turn, so that each fetches its next while the others run theirs."""
        team = step % self.run.teams if self._is_dense(step) else 0
        return self.peers.replica == team * self.peers.replicas // self.run.teams

    def _is_dense(self, step: int) -> bool:
        return step < self._depth and step in self._layers and self._moe(step) is None

    def _moe(self, number: int) -> Any:
        """A layer's mixture of experts, or None."""
        if number not in self._moes:
            self._moes[number] = next(filter(None, map(moe.moe_of, self._layers[number])), None)
        return self._moes[number]

    def slabs(self, step: int) -> list[range]:
        is_score = step == self._depth and self._labels
        every = [range(self._labels)] if is_score else slabs_of(self._supply.table_share())
        return every[self.peers.replica :: self.peers.replicas]

    def _layer_loads(self, number: int, is_leader: bool) -> Iterator[WeightLoad]:
        if is_leader:
            yield self._supply.dense(number)
        if self._moe(number) is not None:
            yield from (self._supply.experts(number, batch) for batch in self._batches(number))

    def _batches(self, number: int) -> list[list[int]]:
        """The experts of a layer that this rank runs, as they are loaded together."""
        experts = self._moe(number).local_expert_indices
        if self._spec.grouped:
            return [experts]
        size = self._supply.batch_size(number, experts[0])
        experts = experts[self._teams.replica :: self._teams.replicas]
        return [experts[start : start + size] for start in range(0, len(experts), size)]

    def _share(self, number: int) -> moe.MegatronExpertShare:
        copies = self.run.layout.stage_ranks // (self.run.layout.ep * self.run.layout.etp)
        return moe.MegatronExpertShare(
            peers=self.peers,
            teams=self._teams,
            batches=self._batches(number),
            holding=lambda experts: self._supply.holding(self._supply.experts(number, experts)),
            grouped=self._spec.grouped,
            copies=copies,
            copy=mpu.get_expert_data_parallel_rank() % copies,
        )

    @contextlib.contextmanager
    def embedding(self, rows: range) -> Iterator[Embed]:
        """Megatron's module does all but the look-up, which would ask the other TP ranks for their rows."""
        embedding = self._chunks[0].embedding
        words = embedding.word_embeddings
        learned_positions = self._supply.outer(POSITIONS)

        def embed(ids: Tensor, positions: Tensor) -> Tensor:
            positions = positions % self._args["max_position_embeddings"]
            return embedding(ids[None], positions[None])[:, 0].repeat(1, self._streams)

        with contextlib.ExitStack() as held:
            held.enter_context(self._supply.holding(self._supply.embedding(rows)))
            if learned_positions.names:
                held.enter_context(self._supply.holding(learned_positions))
            held.enter_context(replacing(words, "forward", lambda ids: words.weight[ids - rows.start]))
            yield embed

    def layer(self, number: int, hidden: Tensor, tap: Tap) -> Tensor:
        if number < self._depth:
            return self._run_layers(number, hidden[:, None], tap)[:, 0]
        around = self._built[-1].mtp.layers[number - self._depth]
        with self._supply.holding(self._supply.around_mtp(number - self._depth)):
            embeddings = next_embeddings(hidden, self._args["hidden_size"])
            joined = around._concat_embeddings(hidden[:, None], embeddings[:, None])
            output = self._run_layers(number, tap("mtp_projection", joined), tap)
            tap.record("mtp_norm", around._postprocess(tap("residual", output)))
        return output[:, 0]

    def serve(self, number: int) -> None:
        if self._moe(number) is not None:
            token = torch.zeros(1, 1, self._args["hidden_size"], dtype=self.dtype, device=self.device)
            moe.serve(self._moe(number), self._share(number), token)

    @contextlib.contextmanager
    def final_norm(self) -> Iterator[Callable[[Tensor, Tap], Tensor]]:
        decoder = self._chunks[-1].decoder
        with self._supply.holding(self._supply.ends()):
            yield lambda hidden, tap: tap("final_norm", _without_layers(decoder, hidden[:, None]))[:, 0]

    @contextlib.contextmanager
    def head(self, rows: range) -> Iterator[Head]:
        chunk = self._chunks[-1]

        def logits(normed: Tensor) -> Tensor:
            weight = chunk.output_layer.weight
            if chunk.share_embeddings_and_output_weights:
                weight = chunk.shared_embedding_or_output_weight()
            with replacing(chunk.output_layer, "output_size_per_partition", len(weight)):
                values, _ = chunk.output_layer(normed[:, None], weight=weight, runtime_gather_output=False)
            if self._args.get("use_mup"):
                values = chunk._scale_logits(values)  # as the model's own forward does next
            return values[:, 0]

        with self._supply.holding(self._supply.head(rows)):
            yield logits

    @property
    def _streams(self) -> int:
        return self._args["mhc_num_residual_streams"] if self._args.get("enable_mhc_connections") else 1

    @functools.cached_property
    def _prober(self) -> MegatronProber:
        assert self.run.long_context is not None
        return MegatronProber(self.run.long_context, self._chunks[0], self._mask, self.device)

    def _angles(self, length: int) -> Tensor:
        """RoPE's angles for so many tokens, or None where the model makes none for its layers."""
        chunk = self._chunks[0]
        return first_output(chunk.rotary_pos_emb(length)) if hasattr(chunk, "rotary_pos_emb") else None

    def _run_layers(self, number: int, hidden: Tensor, tap: Tap) -> Tensor:
        """Run those of Megatron's layers that make one of transformers'."""
        angles = self._angles(len(hidden))
        mask = self._mask(len(hidden))
        with self._supply.holding(self._supply.dense(number)):
            for layer in self._layers[number]:
                given = {"attention_mask": mask, "rotary_pos_emb": angles}
                self._prober.probe(number, layer, hidden, tap)
                mlp = moe.moe_of(layer)
                with contextlib.ExitStack() as hooks:
                    hooks.enter_context(watching(tap, layer, "megatron"))
                    hooks.enter_context(sharing_picks(layer, tap, self.device))
                    if mlp is not None:
                        hooks.enter_context(moe.watching(tap, mlp, self._share(number)))
                        if moe.routes_by_token(mlp.router):
                            given["input_ids"] = torch.tensor([tap.ids], device=self.device)
                    hidden = first_output(layer(hidden, **given))
        return hidden

    def load_whole(self) -> None:
        self._supply.load_all()

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        return schedule.summed_loss(self, self._chunks, batches, self._mask)

    def _mask(self, length: int) -> Tensor:
        """The causal mask, or None where Transformer Engine makes its own."""
        if self._spec.engine and not any(kind.masked for kind in kinds_used(self._args)):
            return None
        return torch.ones(1, 1, length, length, dtype=torch.bool, device=self.device).triu(1)


def _without_layers(decoder: Any, hidden: Tensor) -> Tensor:
    """Run what a decoder does after its last layer: whatever merges the streams, and its norm."""
    with contextlib.ExitStack() as changes:
        changes.enter_context(replacing(decoder, "input_tensor", hidden))
        changes.enter_context(replacing(decoder, "pre_process", False))
        for layer in decoder.layers:
            changes.enter_context(replacing(layer, "forward", lambda *args, **kwargs: (hidden, None)))
        return decoder(hidden, None)
