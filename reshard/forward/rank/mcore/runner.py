"""Run megatron-core's layers one at a time, or the whole model through its pipeline schedule."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.pipeline_parallel import get_forward_backward_func

from reshard.dtypes import Values
from reshard.forward import configs
from reshard.forward.driver.unseen import spare_rows
from reshard.forward.modules import HEAD, POSITIONS, TABLE, kinds_used
from reshard.forward.rank.mcore import hybrid
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.adapted import AdaptedSource
from reshard.forward.rank.mcore.dist import DistSource
from reshard.forward.rank.mcore.ranks import RankSource
from reshard.forward.rank.mcore.source import Source, Weight, held_layers, list_weights, load_chunks
from reshard.forward.rank.mcore.stand_ins.mla import omits_query_norm
from reshard.forward.rank.packages import has_transformer_engine
from reshard.forward.rank.runner import Runner, holding, next_embeddings, replacing
from reshard.forward.rank.tap import Tap, steer, watching
from reshard.forward.rank.tensors import Tensor, to_numpy
from reshard.forward.records import EMBEDDING, IGNORED, UNCHOSEN, Finding, Logits, Outline, Run, Sample, Survey
from reshard.forward.request import Side

GROUPED_SHARE = 0.3  # of a GPU's memory: grouped GEMM needs all of a rank's experts in a layer at once
_QUERY_NORM = (
    "Where q_lora_rank is null, this megatron-core puts a norm before the query projection, and the checkpoint has "
    "none. megatron-core 0.16 loads it."
)


class MegatronRunner(Runner):
    def __init__(self, side: Side, run: Run, device: Any) -> None:
        super().__init__(side, run, device)
        self._args = side.megatron_args
        self._source: Source = DistSource(side) if side.format == "megatron" else RankSource(side, run.layout)
        if side.adapter:
            self._source = AdaptedSource(self._source, side, run)
        self._labels = configs.labels(side.config) if configs.is_classifier(side.config) else 0
        self.rows = max(self._args["vocab_size"], min(run.ids_in_use, self._args.get("padded_vocab_size") or 0))
        self._engine, self._grouped = self._choose_spec()
        self._built = mcore.build(side, run.layout, self.dtype, self._engine, self._grouped, run.mtp_layers)
        self._chunks = self._built[: run.layout.vpp]
        self._layers: dict[int, list[Any]] = {}  # as transformers numbers them
        for number, _, _, layer in held_layers(self._built):
            self._layers.setdefault(number, []).append(layer)
        self._count = self._args["num_layers"] // hybrid.halves(self._args)
        self._wanted = list_weights(self._built, bool(self._labels))
        self._by_place: dict[tuple[int | None, int | None], list[Weight]] = {}
        for weight in self._wanted:
            self._by_place.setdefault((weight.layer, weight.expert), []).append(weight)

    def survey(self) -> Survey:
        config = self._chunks[0].config
        count = self._count
        experts = config.num_moe_experts or 0
        pattern = config.moe_layer_freq
        if letters := hybrid.letters(self._args):
            moe = [i // hybrid.halves(self._args) for i, letter in enumerate(letters) if letter == "E"]
        else:
            moe = [
                i for i in range(count) if experts and (pattern[i] if isinstance(pattern, list) else i % pattern == 0)
            ]
        top_k = config.moe_router_topk if moe else 0
        outline = Outline(count, config.hidden_size, self._args["vocab_size"], experts, top_k, tuple(moe), self._labels)
        outline = outline._replace(mtp_layers=self.run.mtp_layers)
        steps = [EMBEDDING] * self._chunks[0].pre_process + [count] * self._chunks[-1].post_process
        steps = sorted(steps + [number + (number >= count) for number in self._layers])
        spec = "Transformer Engine spec" + " with grouped GEMM" * self._grouped if self._engine else "local spec"
        spec += ", without the query norm that this release would add" * omits_query_norm(config)
        # Megatron's loader holds each gated layer twice while it joins the halves.
        size = sum(weight.empty.nbytes * (1 + ("linear_fc1" in weight.leaf)) for weight in self._wanted)
        survey = Survey(outline, steps, spec, self._source.precision, size)
        has_model = bool(self.side.config)  # one with no family may have the norm
        if self.side.stock_modules and has_model and config.qk_layernorm and omits_query_norm(config):
            survey.problems.append(Finding(None, "load", None, _QUERY_NORM))
        if any(weight.name == POSITIONS and len(weight.empty) > self.rows for weight in self._wanted):
            survey.unexercised.append(f"the learned positions from {self.rows} on")
        self._source.survey(self._built, self._wanted, survey)
        fused = {
            "mlp_norm" if "mlp." in weight.leaf else "attention_norm"
            for weight in self._wanted
            if weight.leaf.endswith("layer_norm_weight") and "_up_proj" not in weight.leaf
        }
        for name in sorted(fused):
            survey.unexercised.append(
                f"{name} where the next linear layer fuses it: its faults show in the next module"
            )
        return survey

    @contextlib.contextmanager
    def embedding(self) -> Iterator[Callable[[Tensor], Tensor]]:
        def embed(ids: Tensor) -> Tensor:
            """Learned positions follow the ids, so that a run of ids goes through all of them."""
            positions = ids % self._args["max_position_embeddings"]
            return self._chunks[0].embedding(ids[None], positions[None])[:, 0].repeat(1, self._streams)

        with self._holding(self._ends("embedding.")):
            yield embed

    def layer(self, number: int, hidden: Tensor, tap: Tap, together: bool) -> Tensor:
        if number < self._count:
            return self._run_layers(number, hidden[:, None], tap)[:, 0]
        around = self._built[-1].mtp.layers[number - self._count]
        with self._holding(self._ends(f"mtp.layers.{number - self._count}.")):
            joined = around._concat_embeddings(
                hidden[:, None], next_embeddings(hidden, self._args["hidden_size"])[:, None]
            )
            output = self._run_layers(number, tap("mtp_projection", joined), tap)
            tap.record("mtp_norm", around._postprocess(tap("residual", output)))
        return output[:, 0]

    def output(self, hidden: Tensor, tap: Tap) -> Tensor:
        chunk = self._chunks[-1]
        hidden = hidden[:, None]
        with self._holding(self._ends("decoder.") + (self._ends("output_layer.") or self._ends(TABLE))):
            # The decoder with no layers: whatever merges the streams, and its norm.
            with replacing(chunk.decoder, "input_tensor", hidden), contextlib.ExitStack() as skipped:
                for layer in chunk.decoder.layers:
                    skipped.enter_context(replacing(layer, "forward", lambda *args, **kwargs: (hidden, None)))
                skipped.enter_context(replacing(chunk.decoder, "pre_process", False))
                normed = tap("final_norm", chunk.decoder(hidden, None))
            tied = chunk.shared_embedding_or_output_weight() if chunk.share_embeddings_and_output_weights else None
            logits, _ = chunk.output_layer(normed, weight=tied, runtime_gather_output=True)
        if self._args.get("use_mup"):
            logits = chunk._scale_logits(logits)  # as the model's own forward does next
        return logits[:, 0, : self._labels or self.rows]

    @property
    def _streams(self) -> int:
        return self._args["mhc_num_residual_streams"] if self._args.get("enable_mhc_connections") else 1

    def _run_layers(self, number: int, hidden: Tensor, tap: Tap) -> Tensor:
        chunk = self._chunks[0]
        rotary = chunk.rotary_pos_emb(len(hidden)) if hasattr(chunk, "rotary_pos_emb") else None
        given = {
            "attention_mask": self._mask(len(hidden)),
            "rotary_pos_emb": rotary[0] if isinstance(rotary, tuple) else rotary,
        }
        with self._holding(self._by_place[number, None]):
            for layer in self._layers[number]:
                with (
                    watching(tap, layer, "megatron"),
                    _sharing_picks(layer, tap, self.device),
                    contextlib.ExitStack() as hooks,
                ):
                    ids = {}
                    if (mlp := _experts_of(layer)) is not None:
                        self._watch_experts(number, mlp, tap, hooks)
                        if getattr(mlp.router, "is_hash_layer", False):
                            ids = {"input_ids": torch.tensor([tap.seen.ids], device=self.device)}
                    output = layer(hidden, **given, **ids)
                hidden = output[0] if isinstance(output, tuple) else output
        return hidden

    def load_whole(self) -> None:
        load_chunks(self._source, self._built, self._wanted, self.device)

    def logits(self, ids: Tensor, routing: Mapping[int, Values]) -> Logits:
        result = Logits(None, {}, {})

        def watch(number: int, router: Any, args: Any, output: Any) -> Any:
            return _gather(steer(result, routing, number, _spread(output)), output)

        with contextlib.ExitStack() as hooks:
            for number, layers in self._layers.items():
                if (mlp := _experts_of(layers[-1])) is not None:
                    hooks.enter_context(mlp.router.register_forward_hook(partial(watch, number)))
            # The interleaved schedule needs a microbatch for each pipeline rank.
            outputs = self._schedule([(ids, None)] * (self.run.layout.pp if self.run.layout.vpp > 1 else 1))
        last = dist.get_rank() == self.run.ranks - 1
        return result._replace(
            values=to_numpy(outputs[0][..., : self._labels or self._args["vocab_size"]]) if last else None
        )

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        replicas = mpu.get_data_parallel_world_size()
        pp = self.run.layout.pp
        length = max(len(sample.inputs) for batch in batches for sample in batch)
        rows = max(map(len, batches))
        # Replicas exchange tokens with each other's experts, so all take the same steps, on padding if need be.
        count = -(-len(batches) // (replicas * pp)) * pp
        ours = [*batches[mpu.get_data_parallel_rank() :: replicas], *[()] * count][:count]
        padded = [self.pad(batch, length, rows, IGNORED) for batch in ours]
        with contextlib.ExitStack() as hooks:
            if self._chunks[-1].post_process:
                hooks.enter_context(self._chunks[-1].output_layer.register_forward_hook(self._hide_padding))
            losses = self._schedule([(inputs, labels.clamp(min=0)) for inputs, labels in padded])
        if not losses or mpu.get_tensor_model_parallel_rank():
            return 0.0
        return sum(
            float(loss[labels != IGNORED].double().sum()) for loss, (_, labels) in zip(losses, padded, strict=True)
        )

    def _choose_spec(self) -> tuple[bool, bool]:
        """Whether to use Transformer Engine, and its grouped GEMM. Every rank must decide alike."""
        if self.device.type != "cuda":
            return False, False
        args = self._args
        layout = self.run.layout
        experts = 3 * args["hidden_size"] * (args.get("moe_ffn_hidden_size") or 0) * (args.get("num_experts") or 0)
        room = GROUPED_SHARE * torch.cuda.get_device_properties(self.device).total_memory
        engine = has_transformer_engine() and self._source.suits_engine()
        fits = 0 < experts * self.dtype.itemsize / (layout.ep * layout.etp) < room
        votes = torch.tensor([int(engine), int(engine and fits)], device=self.device)
        dist.all_reduce(votes, dist.ReduceOp.MIN)
        return bool(votes[0]), bool(votes[1])

    def _ends(self, start: str) -> list[Weight]:
        return [weight for weight in self._by_place[None, None] if weight.name.startswith(start)]

    def _holding(self, weights: list[Weight]) -> contextlib.AbstractContextManager[None]:
        return holding(self._built[weights[0].chunk], ((weight.name, self._fetch(weight)) for weight in weights))

    def _fetch(self, weight: Weight) -> Tensor:
        out = torch.empty_like(weight.empty, device=self.device)
        self._source.fill(weight, out, lambda message: self.problem(message, weight.layer, weight.expert))
        used = out
        # A rank's share of the vocabulary may be all padding, and so rightly zero.
        if weight.name == TABLE or (weight.name == HEAD and not self._labels):
            first = len(out) * mpu.get_tensor_model_parallel_rank()
            used = out[: max(0, self._args["vocab_size"] - first)]
            if out[max(0, self.rows - first) :].any():
                self.remarks.unexercised.append(spare_rows(self.rows))
        self.inspect(str(weight), used, weight.layer, weight.expert)
        return out

    def _watch_experts(self, number: int, mlp: Any, tap: Tap, hooks: contextlib.ExitStack) -> None:
        """The prompt goes through Megatron's dispatcher. The probes join it at the door of each expert."""
        experts = mlp.local_expert_indices

        def fetching(module: Any, held: list[int]) -> None:
            def forward(*args: Any, **kwargs: Any) -> Any:
                with self._holding([weight for expert in held for weight in self._by_place[number, expert]]):
                    return type(module).forward(module, *args, **kwargs)

            hooks.enter_context(replacing(module, "forward", forward))

        def add_probes(module: Any, args: Any) -> Any:
            hidden, counts, weights = args
            probes = tap.probes(hidden)
            sizes[:] = [size for count in counts.tolist() for size in (count, len(probes))]
            hidden = torch.cat([part for rows in hidden.split(sizes[::2]) for part in (rows, probes)])
            ones = weights.new_ones(len(probes))
            weights = torch.cat([part for rows in weights.split(sizes[::2]) for part in (rows, ones)])
            return hidden, counts + len(probes), weights

        def take_probes(module: Any, args: Any, output: Any) -> Any:
            parts = output[0].split(sizes)
            probed = torch.stack(parts[1::2]).float()
            dist.all_reduce(probed, group=mpu.get_expert_tensor_parallel_group())
            for expert, rows in zip(experts, probed, strict=True):
                tap.expert(expert, rows)
            return torch.cat(parts[::2]), output[1]

        sizes: list[int] = []
        if self._grouped:
            fetching(mlp.experts, experts)
        else:
            for expert, module in zip(experts, mlp.experts.local_experts, strict=True):
                fetching(module, [expert])
        hooks.enter_context(mlp.experts.register_forward_pre_hook(add_probes))
        hooks.enter_context(mlp.experts.register_forward_hook(take_probes))
        hooks.enter_context(mlp.router.register_forward_hook(partial(_watch_router, tap)))
        if mlp.shared_experts is not None:
            hooks.enter_context(
                mlp.shared_experts.register_forward_hook(lambda _, __, output: tap.record("shared_expert", output))
            )

    def _hide_padding(self, module: Any, args: Any, output: Any) -> None:
        """Rows that only pad the vocabulary would otherwise take a share of the softmax."""
        logits = output[0]
        real = self._args["vocab_size"] - logits.shape[-1] * mpu.get_tensor_model_parallel_rank()
        logits[..., max(real, 0) :] = -1e30

    def _mask(self, length: int) -> Tensor:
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


def _experts_of(layer: Any) -> Any:
    return next((module for module in layer.modules() if hasattr(module, "router")), None)


@contextlib.contextmanager
def _sharing_picks(layer: Any, tap: Tap, device: Any) -> Iterator[None]:
    """Sparse attention may reuse the choice of an earlier layer, which another rank may have run."""
    core = next((module for module in layer.modules() if getattr(module, "index_share", False)), None)
    if core is None:
        yield
        return
    held = {core.source_layer: torch.tensor(tap.seen.picks, device=device)[None]} if core.skip_topk else {}
    with replacing(core, "_get_index_share_topk_holder", lambda *args, **kwargs: held):
        yield
    tap.pick(held[core.source_layer])


def _watch_router(tap: Tap, router: Any, args: Any, output: Any) -> Any:
    def choose(logits: Tensor) -> Tensor:
        hashed = getattr(router, "is_hash_layer", False)
        ids = {"input_ids": tap.table(router.tid2eid, len(logits))[None]} if hashed else {}
        return _spread(router.routing(logits[:, None], **ids))

    return _gather(tap.route(router.gating(args[0]), _spread(output), choose), output)


def _spread(output: Any) -> Tensor:
    """A router's (weights, chosen) as one table."""
    return torch.where(output[1], output[0].float(), UNCHOSEN)


def _gather(table: Tensor, like: Any) -> Any:
    return table.clamp(min=0).to(like[0].dtype), table != UNCHOSEN
