"""What one rank does when the driver calls."""

import contextlib
import dataclasses
import datetime
import gc
import importlib
import resource
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from reshard.errors import InputError
from reshard.forward.frameworks import require_frameworks
from reshard.forward.group import KEEP_SHARE, Label, Shelf
from reshard.forward.rank import cpu, heap, prompts
from reshard.forward.rank.ahead import ReadAhead
from reshard.forward.rank.hf import guessed
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.packages import engine_fault
from reshard.forward.rank.runner import LoadError, Runner
from reshard.forward.rank.steps import Steps
from reshard.forward.records import (
    EMBEDDING,
    FORCED,
    Errors,
    Given,
    LongContext,
    Machine,
    Mismatch,
    Passes,
    Post,
    Precision,
    Prompt,
    RankSurvey,
    Remarks,
    Replayed,
    RunSpec,
    Sample,
    Traced,
)
from reshard.forward.request import Side
from reshard.layout import Layout
from reshard.machine import cores, free_memory

# By format, the module that has its `runner_class` and `dry_run`. Only Megatron's imports megatron-core.
FRAMEWORKS = {
    "hf": "reshard.forward.rank.hf.side",
    "megatron": "reshard.forward.rank.mcore.side",
    "megatron-legacy": "reshard.forward.rank.mcore.side",
    "nanotron": "reshard.forward.rank.nanotron.side",
}
MEGATRON_GROUPS = "reshard.forward.rank.mcore.groups"
VERSIONS = {"torch": "torch", "transformers": "transformers", "megatron-core": "megatron.core"}
TIMEOUT = datetime.timedelta(minutes=20)  # a rank may wait this long for another to fetch its share of a layer


@dataclasses.dataclass
class _Open:
    """The side that a rank has taken up."""

    runner: Runner
    store: ReadAhead
    survey: RankSurvey
    steps: Steps
    post: Post
    noisy: Steps | None = None  # the same side as it is run for noise, once that has been asked for


class ForwardRank:
    """Its public methods are the calls that the driver can make. It has one side open at a time."""

    def __init__(self, gpu: int | None, shelf: Shelf) -> None:
        self._shelf = shelf
        self._device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self._groups: tuple[Any, ...] | None = None  # the shape of the process groups that it is in
        self._meeting_point = ""  # and where they were formed
        self._open: _Open

    def machine(self) -> Machine:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform != "darwin":  # which counts in bytes
            peak *= 1024
        gpu_free = None
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            gpu_free = torch.cuda.mem_get_info()[0]
        return Machine(socket.gethostname(), cores(), free_memory(), gpu_free, peak, engine_fault())

    def versions(self) -> dict[str, str]:
        imported = {name: sys.modules.get(module) for name, module in VERSIONS.items()}
        return {name: str(module.__version__) for name, module in imported.items() if module}

    def prompt(self, sides: Sequence[Side], text: str | None) -> Prompt:
        return prompts.make_prompt(sides, text)

    def tokenize(self, side: Side, texts: list[str]) -> list[list[int]]:
        return prompts.tokenize(side, texts)

    def resolved(self, config: Mapping[str, Any], where: str) -> dict[str, Any]:
        return guessed.resolved(config, where)

    def meeting_point_for(self, run: RunSpec, megatron: bool) -> str:
        """Where the process groups that this rank is in were formed, if they suit this run. Otherwise empty."""
        return self._meeting_point if self._groups == _groups_of(run, megatron) else ""

    def open(self, side: Side, run: RunSpec, post: Post) -> RankSurvey:
        """Take up a side."""
        self.close()
        framework = _framework(side)
        self._join(run, side.is_megatron, post.number, post.meeting_point)
        torch.set_num_threads(post.threads)
        store = ReadAhead(side.store)
        runner: Runner = framework.runner_class(side)(dataclasses.replace(side, store=store), run, self._device)
        survey = runner.survey()
        if post.number == 0 and not survey.problems and not survey.unclaimed:
            survey.problems += runner.judge_index()
        if post.number == 0 and survey.shape.layers:
            survey.settings = hf.language_settings(runner.side)
        self._open = _Open(runner, store, survey, Steps(runner, survey.shape, self._shelf), post)
        return survey

    def close(self) -> None:
        """Drop the open side, if there is one."""
        if hasattr(self, "_open"):
            self._open.store.close()
            del self._open
            gc.collect()

    def dry_run(self, side: Side, run: RunSpec, meeting_point: str) -> None:
        """Build a side from its settings alone, whole on this rank."""
        framework = _framework(side)
        self._join(RunSpec(Layout(), 1), side.is_megatron, 0, meeting_point)
        framework.dry_run(side, run, self._device)

    def set_probes(self, long_context: LongContext) -> None:
        """Say how attention is probed beyond the prompt, before any layer runs."""
        runner = self._open.runner
        runner.run = runner.run._replace(long_context=long_context)

    def fetch_ahead(self) -> None:
        """Start to fetch the weights of this rank's steps."""
        runner = self._open.runner
        self._open.store.plan(extents for step in self._open.survey.steps for extents in runner.planned(step))

    def build_noisy(self, dtype: str, rounding: Precision) -> None:
        """Build the open side once more, as it is run for noise. That takes collectives, so all its ranks must call."""
        opened = self._open
        runner = opened.runner
        noisy = type(runner)(runner.side, runner.run._replace(dtype=dtype, rounding=rounding), self._device)
        noisy.survey()
        if not runner.side.adapter:  # a merge is nudged before it is rounded, and so is made anew
            noisy.intake.kept = runner.intake.kept
        opened.noisy = Steps(noisy, opened.survey.shape, self._shelf)

    def trace(self, step: int, ids: list[int], inputs: Label | None, with_noise: bool) -> Traced:
        """Run a step as the reference, and perhaps again for its noise."""
        with self._in_step(step, is_repeated=with_noise) as steps:
            return steps.trace(step, ids, inputs, self._open.noisy if with_noise else None)

    def replay(self, given: Given, carried: Label | None, passes: Passes) -> Replayed:
        """Run a step as the target."""
        is_table = given.step in (EMBEDDING, self._open.survey.shape.layers)
        with self._in_step(given.step, is_repeated=passes.forced and passes.carried and not is_table) as steps:
            return steps.replay(given, carried, passes)

    def noise(self, given: Given) -> Errors:
        """What the reference loses in a step, if it is stored and run as the target is."""
        assert self._open.noisy is not None
        with self._in_step(given.step, is_repeated=False):
            return self._open.noisy.replay(given, None, FORCED).errors

    def remarks(self) -> Remarks:
        """What the runner has noticed."""
        return self._open.runner.intake.remarks

    def load_whole(self) -> Mismatch | None:
        try:
            self._open.runner.load_whole()
        except LoadError as error:
            return Mismatch(None, "load", None, str(error))
        return None

    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        return self._open.runner.loss(batches)

    @contextlib.contextmanager
    def _in_step(self, step: int, is_repeated: bool) -> Iterator[Steps]:
        """Set the rank up for a step. One that `is_repeated` keeps its weights for the next pass."""
        opened = self._open
        runner = opened.runner
        torch.set_num_threads(opened.post.leader_threads if runner.leads(step) else opened.post.threads)
        with contextlib.ExitStack() as settings:
            if is_repeated:
                settings.enter_context(runner.intake.kept.within(self._room_to_keep()))
            if not runner.side.is_megatron:
                settings.enter_context(cpu.unpretended())
            yield opened.steps
        if step == opened.survey.steps[-1]:  # a pipeline's later stages can use it
            heap.give_back_freed_memory()

    def _room_to_keep(self) -> int:
        """This rank's share of the memory that may hold experts between passes."""
        if self._device.type == "cuda":
            return int(torch.cuda.mem_get_info()[0] / 4)  # the other side's rank shares the GPU
        return int(free_memory() * KEEP_SHARE / self._open.post.neighbours)

    def _join(self, run: RunSpec, megatron: bool, number: int, meeting_point: str) -> None:
        """Enter the process groups that form at this meeting point, unless this rank is in them."""
        if meeting_point == self.meeting_point_for(run, megatron):
            return
        if self._groups and self._groups[-1]:
            importlib.import_module(MEGATRON_GROUPS).stop()
        if dist.is_initialized():
            dist.destroy_process_group()
        self._groups = _groups_of(run, megatron)
        self._meeting_point = meeting_point
        if megatron or run.all_ranks > 1:
            backend = "gloo" if self._device.type == "cpu" else "nccl"
            dist.init_process_group(backend, meeting_point, TIMEOUT, run.all_ranks, number)
        if megatron:
            importlib.import_module(MEGATRON_GROUPS).start(run, TIMEOUT)


def _groups_of(run: RunSpec, megatron: bool) -> tuple[Any, ...]:
    """What two runs must share to use the same process groups. The last is None where Megatron has none."""
    layout = run.layout
    sizes = (layout.tp, layout.pp, layout.vpp, layout.ep, layout.etp)
    return run.ranks, run.teams, sizes if megatron else None


def _framework(side: Side) -> Any:
    if side.format not in FRAMEWORKS:
        raise InputError(f"A {side.format} checkpoint cannot be run. Convert it to hf or megatron first.")
    require_frameworks(side.is_megatron)
    return importlib.import_module(FRAMEWORKS[side.format])
