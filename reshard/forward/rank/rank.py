"""What one rank does when the driver calls."""

import datetime
import gc
import resource
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import megatron.core
import numpy as np
import torch
import torch.distributed as dist
import transformers

from reshard.dtypes import Values
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.group import Label, Shelf
from reshard.forward.rank import compare, prompts
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.hf.runner import HfRunner
from reshard.forward.rank.hf.whole import WholeOnlyRunner
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.config import configure, parallel_sizes
from reshard.forward.rank.mcore.runner import MegatronRunner
from reshard.forward.rank.mcore.source import list_weights
from reshard.forward.rank.nanotron.runner import NanotronRunner
from reshard.forward.rank.packages import engine_fault, has_transformer_engine
from reshard.forward.rank.runner import LoadError, Runner
from reshard.forward.rank.tap import Tap, sketch
from reshard.forward.rank.tensors import Tensor, torch_dtype
from reshard.forward.rank.vision.alone import HfTowerRunner, MegatronTowerRunner
from reshard.forward.rank.vision.hf import HfVisionRunner
from reshard.forward.rank.vision.mcore import MegatronVisionRunner, build_network
from reshard.forward.records import (
    EMBEDDING,
    PROJECTOR,
    Errors,
    Logits,
    Machine,
    Mismatch,
    Prompt,
    RankSurvey,
    Remarks,
    RunSpec,
    Sample,
    Trace,
    layer_of_step,
)
from reshard.forward.request import Side
from reshard.layout import Layout
from reshard.machine import cores, free_memory

RUNNERS: dict[str, type[Runner]] = {
    "hf": HfRunner,
    "megatron": MegatronRunner,
    "megatron-legacy": MegatronRunner,
    "nanotron": NanotronRunner,
}
TIMEOUT = datetime.timedelta(minutes=20)  # a rank may wait this long for another to fetch its share of a layer
VOCABULARY_SLICE = 4096


class ForwardRank:
    """Its public methods are the calls that the driver can make. It has one side open at a time."""

    def __init__(self, number: int, gpu: int | None, shelf: Shelf) -> None:
        self._number = number
        self._shelf = shelf
        self._device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self._joined: tuple[Any, ...] | None = None  # the shape of the process groups that it is in
        self._runner: Runner
        self._layers = 0

    def machine(self) -> Machine:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform != "darwin":  # which counts in bytes
            peak *= 1024
        gpu_free = None
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            gpu_free = torch.cuda.mem_get_info()[0]
        return Machine(socket.gethostname(), free_memory(), gpu_free, peak, engine_fault())

    def versions(self) -> dict[str, str]:
        frameworks = {"torch": torch, "transformers": transformers, "megatron-core": megatron.core}
        return {name: str(module.__version__) for name, module in frameworks.items()}

    def prompt(self, sides: Sequence[Side], text: str | None) -> Prompt:
        return prompts.make_prompt(sides, text)

    def tokenize(self, side: Side, texts: list[str]) -> list[list[int]]:
        return prompts.tokenize(side, texts)

    def open(self, side: Side, run: RunSpec, meeting_point: str, neighbours: int) -> RankSurvey | None:
        """Take up a side. Every rank is told, so that those which the run leaves out drop what they held."""
        vars(self).pop("_runner", None)
        gc.collect()
        runner_class = _runner_class(side)
        if side.is_megatron or run.ranks > 1:
            self._join(run, meeting_point, side.is_megatron)
        if self._number >= run.all_ranks:
            return None
        torch.set_num_threads(max(1, cores() // neighbours))
        self._runner = runner_class(side, run, torch.device("cpu") if run.on_host else self._device)
        survey = self._runner.survey()
        self._layers = survey.shape.layers
        if self._number == 0 and self._layers:
            survey.settings = hf.language_settings(self._runner.side)
        return survey

    def dry_run(self, side: Side, run: RunSpec, meeting_point: str) -> None:
        """Build a side from its settings alone, whole on the first rank, and have Megatron judge the run's layout."""
        self._join(RunSpec(Layout(), 1), meeting_point, megatron=True)
        if self._number:
            return
        dtype = torch_dtype(run.dtype)
        if not side.is_megatron:
            hf.build_empty(side, dtype)
            return
        if not configs.is_tower(side.config):
            engine = has_transformer_engine() and side.megatron_args["transformer_impl"] != "local"
            mcore.require_release(side, run.layout)
            chunks = mcore.build(side, Layout(), dtype, engine, mtp_layers=run.mtp_layers)
            list_weights(chunks, configs.is_classifier(side.config))
            configure(side, run.layout, dtype)
        if configs.has_tower(side.config):
            build_network(side, hf.read_config(side), dtype, self._device)

    def trace(self, step: int, ids: list[int], inputs: Label | None, leader: bool) -> tuple[Label, Label | None]:
        """Run a step as the reference. Returns its trace, and the next step's input.

        Ranks that share a step agree on all but the experts, so one speaks for them.
        """
        values, picks = self._inputs(inputs, ids)
        seen = self._step(step, values, Tap(given=Trace(ids=ids, picks=picks)), together=True)
        if not leader:
            return self._shelf.put(Trace(experts=seen.experts)), None
        following = np.array(ids) if step == PROJECTOR else seen.modules.get("residual", values)
        return self._shelf.put(seen), self._shelf.put((following, seen.picks))

    def replay(self, step: int, inputs: Label | None, parts: list[Label], jitter: bool) -> Errors:
        """Run a step on the reference's inputs, and compare it with the trace that is in these parts."""
        reference, *others = map(self._shelf.get, parts)
        for other in others:
            reference.experts |= other.experts
        values, _ = self._inputs(inputs, reference.ids)
        seen = self._step(step, values, Tap(reference, jitter), together=False)
        return compare.trace_errors(seen, reference)

    def fetch(self, label: Label) -> Any:
        return self._shelf.get(label)

    def remarks(self) -> Remarks:
        """What the runner has noticed since it was last asked."""
        remarks = self._runner.remarks
        self._runner.remarks = Remarks([], [], [])
        return remarks

    def load_whole(self) -> Mismatch | None:
        try:
            self._runner.load_whole()
        except LoadError as error:
            return Mismatch(None, "load", None, str(error))
        return None

    def logits(self, ids: list[int], routing: Mapping[int, Values]) -> Logits:
        """Run the whole model. The logits are left on the shelf, and their label is returned in their place."""
        logits = self._runner.logits(torch.tensor([ids], device=self._runner.device), routing)
        if logits.values is None:
            return logits
        return logits._replace(values=self._shelf.put(logits.values))

    def compare_logits(self, got: Label, want: Label, prompt: Prompt, classifier: bool) -> dict[str, Any]:
        return compare.whole_errors(self._shelf.get(got), self._shelf.get(want), prompt, classifier)

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        return self._runner.loss(batches)

    def _inputs(self, label: Label | None, ids: list[int]) -> tuple[Values, Values | None]:
        """A step's input, and the last indexer's choice of tokens. The first step takes the ids."""
        if label is None:
            return np.array(ids), None
        values, picks = self._shelf.get(label)
        return values, picks

    def _step(self, step: int, inputs: Values, tap: Tap, together: bool) -> Trace:
        runner = self._runner
        given = torch.tensor(inputs).to(self._device)
        unit = runner.residual_multiplier
        tap.unwatched = runner.run.unwatched
        if step == EMBEDDING:
            self._embed(given, tap)
            return tap.seen
        hidden = tap.disturb((given * unit).to(runner.dtype))
        if step < EMBEDDING:
            runner.look(step, hidden, tap)
        elif step == self._layers:
            module = "score" if configs.is_classifier(runner.side.config) else "output"
            tap.record(module, runner.output(hidden, tap).T)
        else:
            output = runner.layer(layer_of_step(step, self._layers), hidden, tap, together)
            tap.record("residual", output.float() / unit)
        return tap.seen

    def _embed(self, prompt: Tensor, tap: Tap) -> None:
        """Record a sketch of every row of the embedding, and the prompt's own rows."""
        runner = self._runner
        unit = runner.residual_multiplier
        with runner.embedding() as embed:
            every_id = torch.arange(runner.rows, device=self._device)
            sketches = [sketch(embed(ids)) for ids in every_id.split(VOCABULARY_SLICE)]
            tap.record("embedding", torch.cat(sketches) / unit)
            tap.record("residual", embed(prompt).float() / unit)

    def _join(self, run: RunSpec, meeting_point: str, megatron: bool) -> None:
        """Enter the run's process groups, unless those that this rank is in are alike."""
        layout = run.layout
        wanted = (run.ranks, run.teams, parallel_sizes(layout) if megatron else None)
        if wanted == self._joined:
            return
        if dist.is_initialized():
            mcore.stop()
            dist.destroy_process_group()
        self._joined = wanted
        if self._number < run.all_ranks:
            backend = "gloo" if self._device.type == "cpu" else "nccl"
            dist.init_process_group(backend, meeting_point, TIMEOUT, run.ranks, self._number % run.ranks)
            if megatron:
                mcore.start(layout, TIMEOUT)


def _runner_class(side: Side) -> type[Runner]:
    if side.format not in RUNNERS:
        raise InputError(f"A {side.format} checkpoint cannot be run. Convert it to hf or megatron first.")
    if configs.model_type(side.config).whole_only:
        return WholeOnlyRunner
    if configs.is_tower(side.config):
        return MegatronTowerRunner if side.is_megatron else HfTowerRunner
    if configs.has_tower(side.config):
        return MegatronVisionRunner if side.is_megatron else HfVisionRunner
    return RUNNERS[side.format]
