"""Run megatron-core's layers one at a time, or the whole model through its pipeline schedule."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.pipeline_parallel import get_forward_backward_func

from reshard.dtypes import Values
from reshard.forward import configs
from reshard.forward.modules import HEAD, POSITIONS, TABLE, kinds_used
from reshard.forward.rank.mcore import hybrid, moe
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.adapted import AdaptedSource
from reshard.forward.rank.mcore.dist import DistSource
from reshard.forward.rank.mcore.ranks import RankSource
from reshard.forward.rank.mcore.source import Source, WantedWeight, list_weights, load_chunks, local_layers
from reshard.forward.rank.mcore.stand_ins.mla import omits_query_norm
from reshard.forward.rank.packages import has_transformer_engine
from reshard.forward.rank.runner import Runner, holding, next_embeddings, replacing
from reshard.forward.rank.tap import Tap, steer, watching
from reshard.forward.rank.tensors import Tensor, first_output, to_numpy
from reshard.forward.records import (
    EMBEDDING,
    IGNORED,
    Logits,
    ModelShape,
    RankSurvey,
    RunSpec,
    Sample,
    step_of_layer,
)
from reshard.forward.request import Side

GROUPED_SHARE = 0.3  # of a GPU's memory: grouped GEMM needs all of a rank's experts in a layer at once
_QUERY_NORM = (
    "Where q_lora_rank is null, this megatron-core puts a norm before the query projection, and the checkpoint has "
    "none. megatron-core 0.16 loads it."
)


class MegatronRunner(Runner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self._args = side.megatron_args
        self._source: Source = DistSource(side) if side.format == "megatron" else RankSource(side, run.layout)
        if side.adapter:
            self._source = AdaptedSource(self._source, side, run)
        self._labels = configs.labels(side.config) if configs.is_classifier(side.config) else 0
        self._vocabulary: int = self._args["vocab_size"]
        self.rows = max(self._vocabulary, min(run.ids_in_use, self._args.get("padded_vocab_size") or 0))
        self._engine, self._grouped = self._choose_spec()
        self._built = mcore.build(side, run.layout, self.dtype, self._engine, self._grouped, run.mtp_layers)
        self._chunks = self._built[: run.layout.vpp]  # without the MTP layers
        self._layers: dict[int, list[Any]] = {}  # as transformers numbers them
        for layer in local_layers(self._built):
            self._layers.setdefault(layer.number, []).append(layer.module)
        self._depth = self._args["num_layers"] // hybrid.halves(self._args)
        self._wanted = list_weights(self._built, bool(self._labels))
        # By layer and expert. Either is None for a weight that is in none.
        self._by_place: dict[tuple[int | None, int | None], list[WantedWeight]] = {}
        for weight in self._wanted:
            self._by_place.setdefault((weight.layer, weight.expert), []).append(weight)

    def survey(self) -> RankSurvey:
        config = self._chunks[0].config
        survey = RankSurvey(
            self._shape(), self._steps(), self._spec_name(), self._source.precision, self._whole_bytes()
        )
        has_family = bool(self.side.config)  # a model with none may have the norm
        if self.side.stock_modules and has_family and config.qk_layernorm and omits_query_norm(config):
            survey.add_problem(_QUERY_NORM)
        if any(weight.name == POSITIONS and len(weight.empty) > self.rows for weight in self._wanted):
            survey.unexercised.append(f"the learned positions from {self.rows} on")
        self._source.survey(self._built, self._wanted, survey)
        for name in self._fused_norms():
            survey.unexercised.append(
                f"{name} where the next linear layer fuses it: its faults show in the next module"
            )
        return survey

    def _shape(self) -> ModelShape:
        config = self._chunks[0].config
        moe_layers = self._moe_layers()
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

    def _moe_layers(self) -> tuple[int, ...]:
        """The layers of the whole model that have experts, as transformers numbers them."""
        config = self._chunks[0].config
        if letters := hybrid.letters(self._args):
            halves = hybrid.halves(self._args)
            return tuple(position // halves for position, letter in enumerate(letters) if letter == "E")
        if not config.num_moe_experts:
            return ()
        if isinstance(config.moe_layer_freq, list):
            return tuple(number for number in range(self._depth) if config.moe_layer_freq[number])
        return tuple(range(0, self._depth, config.moe_layer_freq))

    def _steps(self) -> list[int]:
        steps = [step_of_layer(number, self._depth) for number in self._layers]
        if self._chunks[0].pre_process:
            steps.append(EMBEDDING)
        if self._chunks[-1].post_process:
            steps.append(self._depth)
        return sorted(steps)

    def _spec_name(self) -> str:
        name = "Transformer Engine spec" if self._engine else "local spec"
        if self._grouped:
            name += " with grouped GEMM"
        if omits_query_norm(self._chunks[0].config):
            name += ", without the query norm that this release would add"
        return name

    def _whole_bytes(self) -> int:
        """Megatron's loader holds each gated layer twice while it joins the halves."""
        once = sum(weight.empty.nbytes for weight in self._wanted)
        again = sum(weight.empty.nbytes for weight in self._wanted if "linear_fc1" in weight.leaf)
        return int(once + again)

    def _fused_norms(self) -> list[str]:
        """The result's names for the norms that have no module of their own here."""
        names = set()
        for weight in self._wanted:
            if weight.leaf.endswith("layer_norm_weight") and "_up_proj" not in weight.leaf:
                names.add("mlp_norm" if "mlp." in weight.leaf else "attention_norm")
        return sorted(names)

    @contextlib.contextmanager
    def embedding(self) -> Iterator[Callable[[Tensor], Tensor]]:
        def embed(ids: Tensor) -> Tensor:
            """Learned positions follow the ids, so that a run of ids goes through all of them."""
            positions = ids % self._args["max_position_embeddings"]
            return self._chunks[0].embedding(ids[None], positions[None])[:, 0].repeat(1, self._streams)

        with self._holding(self._ends("embedding.")):
            yield embed

    def layer(self, number: int, hidden: Tensor, tap: Tap, together: bool) -> Tensor:
        if number < self._depth:
            return self._run_layers(number, hidden[:, None], tap)[:, 0]
        index = number - self._depth
        around = self._built[-1].mtp.layers[index]
        with self._holding(self._ends(f"mtp.layers.{index}.")):
            embeddings = next_embeddings(hidden, self._args["hidden_size"])
            joined = around._concat_embeddings(hidden[:, None], embeddings[:, None])
            output = self._run_layers(number, tap("mtp_projection", joined), tap)
            tap.record("mtp_norm", around._postprocess(tap("residual", output)))
        return output[:, 0]

    def output(self, hidden: Tensor, tap: Tap) -> Tensor:
        chunk = self._chunks[-1]
        hidden = hidden[:, None]
        head = self._ends("output_layer.") or self._ends(TABLE)
        with self._holding(self._ends("decoder.") + head):
            normed = tap("final_norm", _without_layers(chunk.decoder, hidden))
            tied = chunk.shared_embedding_or_output_weight() if chunk.share_embeddings_and_output_weights else None
            logits, _ = chunk.output_layer(normed, weight=tied, runtime_gather_output=True)
        if self._args.get("use_mup"):
            logits = chunk._scale_logits(logits)  # as the model's own forward does next
        return logits[:, 0, : self._labels or self.rows]

    @property
    def _streams(self) -> int:
        return self._args["mhc_num_residual_streams"] if self._args.get("enable_mhc_connections") else 1

    def _run_layers(self, number: int, hidden: Tensor, tap: Tap) -> Tensor:
        """Run those of Megatron's layers that make one of transformers'."""
        chunk = self._chunks[0]
        rotary = chunk.rotary_pos_emb(len(hidden)) if hasattr(chunk, "rotary_pos_emb") else None
        mask = self._mask(len(hidden))
        with self._holding(self._by_place[number, None]):
            for layer in self._layers[number]:
                given = {"attention_mask": mask, "rotary_pos_emb": first_output(rotary)}
                mlp = moe.moe_of(layer)
                with contextlib.ExitStack() as hooks:
                    hooks.enter_context(watching(tap, layer, "megatron"))
                    hooks.enter_context(_sharing_picks(layer, tap, self.device))
                    if mlp is not None:
                        holding_experts = partial(self._holding_experts, number)
                        hooks.enter_context(moe.watching(tap, mlp, holding_experts, self._grouped))
                        if moe.routes_by_token(mlp.router):
                            given["input_ids"] = torch.tensor([tap.seen.ids], device=self.device)
                    hidden = first_output(layer(hidden, **given))
        return hidden

    def load_whole(self) -> None:
        load_chunks(self._source, self._built, self._wanted, self.device)

    def logits(self, ids: Tensor, routing: Mapping[int, Values]) -> Logits:
        result = Logits(None, {}, {})

        def watch(number: int, router: Any, args: Any, output: Any) -> Any:
            return moe.gather(steer(result, routing, number, moe.spread(output)), output)

        # The interleaved schedule needs a microbatch for each pipeline rank.
        microbatches = self.run.layout.pp if self.run.layout.vpp > 1 else 1
        with contextlib.ExitStack() as hooks:
            for number, layers in self._layers.items():
                mlp = moe.moe_of(layers[-1])
                if mlp is not None:
                    hooks.enter_context(mlp.router.register_forward_hook(partial(watch, number)))
            outputs = self._schedule([(ids, None)] * microbatches)
        if dist.get_rank() != self.run.ranks - 1:
            return result
        return result._replace(values=to_numpy(outputs[0][..., : self._labels or self._vocabulary]))

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        replicas = mpu.get_data_parallel_world_size()
        pp = self.run.layout.pp
        length = max(len(sample.inputs) for batch in batches for sample in batch)
        rows = max(map(len, batches))
        # Replicas exchange tokens with each other's experts, so all take the same steps, on padding if need be.
        count = math.ceil(len(batches) / (replicas * pp)) * pp
        share = list(batches[mpu.get_data_parallel_rank() :: replicas])
        share += [()] * (count - len(share))
        padded = [self.pad(batch, length, rows) for batch in share]
        with contextlib.ExitStack() as hooks:
            if self._chunks[-1].post_process:
                hooks.enter_context(self._chunks[-1].output_layer.register_forward_hook(self._hide_padding))
            losses = self._schedule([(inputs, labels.clamp(min=0)) for inputs, labels in padded])
        if not losses or mpu.get_tensor_model_parallel_rank():
            return 0.0
        total = 0.0
        for token_losses, (_, labels) in zip(losses, padded, strict=True):
            total += float(token_losses[labels != IGNORED].double().sum())
        return total

    def _choose_spec(self) -> tuple[bool, bool]:
        """Whether to use Transformer Engine, and its grouped GEMM. Every rank must decide alike."""
        if self.device.type != "cuda":
            return False, False
        args = self._args
        layout = self.run.layout
        expert_values = 3 * args["hidden_size"] * (args.get("moe_ffn_hidden_size") or 0)
        layer_bytes = (args.get("num_experts") or 0) * expert_values * self.dtype.itemsize
        room = GROUPED_SHARE * torch.cuda.get_device_properties(self.device).total_memory
        engine = has_transformer_engine() and self._source.suits_engine()
        fits = 0 < layer_bytes / (layout.ep * layout.etp) < room
        votes = torch.tensor([int(engine), int(engine and fits)], device=self.device)
        dist.all_reduce(votes, dist.ReduceOp.MIN)
        return bool(votes[0]), bool(votes[1])

    def _ends(self, start: str) -> list[WantedWeight]:
        """The weights outside the layers whose names start so."""
        return [weight for weight in self._by_place[None, None] if weight.name.startswith(start)]

    def _holding(self, weights: list[WantedWeight]) -> contextlib.AbstractContextManager[None]:
        return holding(self._built[weights[0].chunk], ((weight.name, self._fetch(weight)) for weight in weights))

    def _holding_experts(self, layer: int, experts: Sequence[int]) -> contextlib.AbstractContextManager[None]:
        return self._holding([weight for expert in experts for weight in self._by_place[layer, expert]])

    def _fetch(self, weight: WantedWeight) -> Tensor:
        out = torch.empty_like(weight.empty, device=self.device)
        self._source.fill(weight, out, lambda message: self.problem(message, weight.layer, weight.expert))
        used = out
        # A rank's share of the vocabulary may be all padding, and so rightly zero.
        if weight.name == TABLE or (weight.name == HEAD and not self._labels):
            first = len(out) * mpu.get_tensor_model_parallel_rank()
            used = out[: max(0, self._vocabulary - first)]
            if out[max(0, self.rows - first) :].any():
                self.remarks.unexercised.append(
                    f"the vocabulary's rows from {self.rows} on, which are not zero, but which no tokenizer is "
                    "known to use"
                )
        self.inspect(str(weight), used, weight.layer, weight.expert)
        return out

    def _hide_padding(self, module: Any, args: Any, output: Any) -> None:
        """Rows that only pad the vocabulary would otherwise take a share of the softmax."""
        logits = output[0]
        real = self._vocabulary - logits.shape[-1] * mpu.get_tensor_model_parallel_rank()
        logits[..., max(real, 0) :] = -1e30

    def _mask(self, length: int) -> Tensor:
        """The causal mask, or None where Transformer Engine makes its own."""
        if self._engine and not any(kind.masked for kind in kinds_used(self._args)):
            return None
        return torch.ones(1, 1, length, length, dtype=torch.bool, device=self.device).triu(1)

    def _schedule(self, batches: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """On the last stage, each batch's logits; or with labels, the loss of each token."""
        rows, length = batches[0][0].shape
        positions = torch.arange(length, device=self.device).expand(rows, length)
        mask = self._mask(length)

        def step(feed: Iterator[tuple[Tensor, Tensor]], chunk: Any) -> Any:
            ids, labels = next(feed)
            output = chunk(ids, positions, mask, labels=labels, runtime_gather_output=labels is None)
            return output, lambda output, **_: output.clone()

        feeds = [iter(batches) for _ in self._chunks]
        many = len(self._chunks) > 1
        outputs = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=feeds if many else feeds[0],
            model=self._chunks if many else self._chunks[0],
            num_microbatches=len(batches),
            seq_length=length,
            micro_batch_size=rows,
            forward_only=True,
            collect_non_loss_data=True,
        )
        return list(outputs)


def _without_layers(decoder: Any, hidden: Tensor) -> Tensor:
    """Run what a decoder does after its last layer: whatever merges the streams, and its norm."""
    with contextlib.ExitStack() as changes:
        changes.enter_context(replacing(decoder, "input_tensor", hidden))
        changes.enter_context(replacing(decoder, "pre_process", False))
        for layer in decoder.layers:
            changes.enter_context(replacing(layer, "forward", lambda *args, **kwargs: (hidden, None)))
        return decoder(hidden, None)


@contextlib.contextmanager
def _sharing_picks(layer: Any, tap: Tap, device: Any) -> Iterator[None]:
    """Give sparse attention an earlier layer's choice of tokens, perhaps from another rank, and note its own."""
    core = next((module for module in layer.modules() if getattr(module, "index_share", False)), None)
    if core is None:
        yield
        return
    picks = {}
    if core.skip_topk:
        picks[core.source_layer] = torch.tensor(tap.seen.picks, device=device)[None]
    with replacing(core, "_get_index_share_topk_holder", lambda *args, **kwargs: picks):
        yield
    tap.pick(picks[core.source_layer])
