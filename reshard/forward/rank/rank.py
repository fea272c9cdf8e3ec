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
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.config import configure
from reshard.forward.rank.mcore.runner import MegatronRunner
from reshard.forward.rank.mcore.source import list_weights
from reshard.forward.rank.nanotron.runner import NanotronRunner
from reshard.forward.rank.packages import engine_fault, has_transformer_engine
from reshard.forward.rank.runner import LoadError, Runner
from reshard.forward.rank.tap import Tap, sketch
from reshard.forward.rank.tensors import torch_dtype
from reshard.forward.rank.vision.alone import HfTowerRunner, MegatronTowerRunner
from reshard.forward.rank.vision.hf import HfVisionRunner
from reshard.forward.rank.vision.mcore import MegatronVisionRunner, build_network
from reshard.forward.records import (
    EMBEDDING,
    PROJECTOR,
    Errors,
    Finding,
    Logits,
    Machine,
    Prompt,
    Remarks,
    Run,
    Sample,
    Survey,
    Trace,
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


class Rank:
    def __init__(self, number: int, gpu: int | None, shelf: Shelf) -> None:
        self._number = number
        self._shelf = shelf
        self._device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self._joined: Any = None
        self._runner: Runner
        self._layers = 0

    def machine(self) -> Machine:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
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

    def open(self, side: Side, run: Run, meeting_point: str, neighbours: int) -> Survey | None:
        """Take up a side. Every rank is told, so that those which the run leaves out drop what they held."""
        vars(self).pop("_runner", None)
        gc.collect()
        if side.format not in RUNNERS:
            raise InputError(f"A {side.format} checkpoint cannot be run. Convert it to hf or megatron first.")
        megatron = RUNNERS[side.format] is MegatronRunner
        if megatron or run.ranks > 1:
            self._join(run, meeting_point, megatron)
        if self._number >= run.ranks * run.teams:
            return None
        torch.set_num_threads(max(1, cores() // neighbours))
        kind = RUNNERS[side.format]
        if configs.is_tower(side.config):
            kind = MegatronTowerRunner if megatron else HfTowerRunner
        elif configs.has_tower(side.config):
            kind = MegatronVisionRunner if megatron else HfVisionRunner
        self._runner = kind(side, run, torch.device("cpu") if run.on_host else self._device)
        survey = self._runner.survey()
        self._layers = survey.outline.layers
        if self._number == 0 and self._layers:
            survey.settings = hf.language_settings(self._runner.side)
        return survey

    def dry_run(self, side: Side, run: Run, meeting_point: str) -> None:
        """Build a side from its settings alone, whole on the first rank, and have Megatron judge the run's layout."""
        self._join(Run(Layout(), 1), meeting_point, True)
        if self._number:
            return
        if RUNNERS.get(side.format) is not MegatronRunner:
            hf.build_empty(side, torch_dtype(run.dtype))
            return
        if not configs.is_tower(side.config):
            engine = has_transformer_engine() and side.megatron_args["transformer_impl"] != "local"
            mcore.require_release(side, run.layout)
            chunks = mcore.build(side, Layout(), torch_dtype(run.dtype), engine, mtp_layers=run.mtp_layers)
            list_weights(chunks, configs.is_classifier(side.config))
            configure(side, run.layout, torch_dtype(run.dtype))
        if configs.has_tower(side.config):
            build_network(side, hf.read_config(side), torch_dtype(run.dtype), self._device)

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
        reference, *others = map(self._shelf.get, parts)
        for other in others:
            reference.experts |= other.experts
        seen = self._step(step, self._inputs(inputs, reference.ids)[0], Tap(reference, jitter), together=False)
        return compare.trace_errors(seen, reference)

    def fetch(self, label: Label) -> Any:
        return self._shelf.get(label)

    def remarks(self) -> Remarks:
        remarks = self._runner.remarks
        self._runner.remarks = Remarks([], [], [])
        return remarks

    def load_whole(self) -> Finding | None:
        try:
            self._runner.load_whole()
        except LoadError as error:
            return Finding(None, "load", None, str(error))
        return None

    def logits(self, ids: list[int], routing: Mapping[int, Values]) -> Logits:
        """Its values are left on the shelf."""
        found = self._runner.logits(torch.tensor([ids], device=self._runner.device), routing)
        return found if found.values is None else found._replace(values=self._shelf.put(found.values))

    def compare_logits(self, got: Label, want: Label, prompt: Prompt, classifier: bool) -> dict[str, Any]:
        return compare.whole_errors(self._shelf.get(got), self._shelf.get(want), prompt, classifier)

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        return self._runner.loss(batches)

    def _inputs(self, label: Label | None, ids: list[int]) -> tuple[Values, Values | None]:
        return (np.array(ids), None) if label is None else tuple(self._shelf.get(label))

    def _step(self, step: int, inputs: Values, tap: Tap, together: bool) -> Trace:
        runner = self._runner
        given = torch.tensor(inputs).to(self._device)
        unit = runner.residual_multiplier
        tap.unwatched = runner.run.unwatched
        if step == EMBEDDING:
            with runner.embedding() as embed:
                every = torch.arange(runner.rows, device=self._device).split(VOCABULARY_SLICE)
                tap.record("embedding", torch.cat([sketch(embed(ids)) for ids in every]) / unit)
                tap.record("residual", embed(given).float() / unit)
            return tap.seen
        hidden = tap.disturb((given * unit).to(runner.dtype))
        if step < EMBEDDING:
            runner.look(step, hidden, tap)
        elif step != self._layers:
            tap.record("residual", runner.layer(step - (step > self._layers), hidden, tap, together).float() / unit)
        else:
            tap.record("score" if configs.is_classifier(runner.side.config) else "output", runner.output(hidden, tap).T)
        return tap.seen

    def _join(self, run: Run, meeting_point: str, megatron: bool) -> None:
        layout = run.layout
        wanted = run.ranks, run.teams, megatron and (layout.tp, layout.pp, layout.vpp, layout.ep, layout.etp)
        if wanted == self._joined:
            return
        if dist.is_initialized():
            mcore.stop()
            dist.destroy_process_group()
        self._joined = wanted
        if self._number < run.ranks * run.teams:
            backend = "gloo" if self._device.type == "cpu" else "nccl"
            dist.init_process_group(backend, meeting_point, TIMEOUT, run.ranks, self._number % run.ranks)
            if megatron:
                mcore.start(layout, TIMEOUT)
