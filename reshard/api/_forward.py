"""Run the forward check for a command, on local ranks or on Ray. Only those ranks import torch."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from reshard import gap_names, gaps
from reshard.api._sides import require_core_modules, side_of
from reshard.api.options import Options
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.target import WriteOptions
from reshard.errors import InputError
from reshard.families.resolved import Resolved
from reshard.formats.megatron import builds
from reshard.formats.megatron.args.gaps import of_target
from reshard.formats.megatron.args.loading import loading_args
from reshard.formats.registry import FORMATS
from reshard.forward.driver import check, preflight, sizing
from reshard.forward.driver.accepted import INSEPARABLE
from reshard.forward.driver.estimate import StoreLinks, Workload, estimate
from reshard.forward.driver.local import LocalGroup
from reshard.forward.driver.saved import as_saved
from reshard.forward.driver.session import Session
from reshard.forward.frameworks import missing_frameworks, require_frameworks
from reshard.forward.group import Capacity, Group
from reshard.forward.request import MEGATRON, RequestedEdits, Side
from reshard.layout import Layout
from reshard.loaders import CORE


def _differences(checkpoint: Checkpoint) -> list[gaps.Gap]:
    """All in which Megatron-LM and transformers may disagree about this model."""
    model = checkpoint.model
    build = builds.to_load(checkpoint, WriteOptions(Layout()))._replace(loader=CORE)
    return [*model.origin.gaps, *of_target(model, build, {}, same_job=False)]


def require_forward(options: Options) -> None:
    """Refuse options that rule a forward run out. On Ray only the ranks need the frameworks: see `dry_run`."""
    if options.request.from_master:
        raise InputError(
            "The forward check runs the source's own weights, not its master weights. Leave out --from-master, "
            "or check the bytes alone."
        )
    if gaps.is_accepted(gap_names.NOT_FINITE, options.request.accept):
        raise InputError(
            f"The forward check cannot leave out {gap_names.NOT_FINITE}, since NaN equals nothing. Use --verify bytes."
        )
    if options.executor != "ray":
        require_frameworks()


def open_group(
    executor: str, log: Callable[[str], None], device: str = "auto"
) -> contextlib.AbstractContextManager[Group]:
    if executor == "local":
        return LocalGroup(device)
    from reshard_actors.verifiers import ray_group  # Ray is slow to import

    return ray_group(log, device)


@dataclasses.dataclass
class ForwardCheck:
    """One command's forward check: its dry run before the work, and the comparison after it."""

    options: Options
    dtype: str
    prompt: str | None
    log: Callable[[str], None]
    _closing: contextlib.ExitStack | None = None  # within a `with` block
    _kept: Group | None = None  # the local ranks, once that block has started them

    def __enter__(self) -> Self:
        """Within the block, local ranks outlive the dry run, so that the frameworks are imported once."""
        self._closing = contextlib.ExitStack()
        return self

    def __exit__(self, *error: object) -> None:
        closing = self._closing
        self._closing = None
        self._kept = None
        if closing is not None:
            closing.close()

    def _group(self) -> contextlib.AbstractContextManager[Group]:
        executor = self.options.executor
        device = self.options.device
        if self._closing is None or executor != "local":  # on a cluster, the movers need the room meanwhile
            return open_group(executor, self.log, device)
        if self._kept is None:
            self._kept = self._closing.enter_context(open_group(executor, self.log, device))
        return contextlib.nullcontext(self._kept)

    def resolved(self, config: Mapping[str, Any], where: str) -> Resolved:
        """What transformers makes of a config. On Ray, no node is launched for this where the driver can say."""
        if self.options.executor == "local":
            require_frameworks()
        is_here = self.options.executor != "local" and not missing_frameworks()
        with LocalGroup("cpu") if is_here else self._group() as group:
            session = Session(group, 1, min(1, group.capacity().gpus))
            return Resolved(**session.first("resolved", config, where))

    def require_checkable(
        self,
        source: Checkpoint,
        to: str,
        layout: Layout | None,
        converting: bool = False,
        target: Checkpoint | None = None,
    ) -> None:
        """Refuse, before any weight is read, what the check could not run. `target` is given if it exists already.

        With `converting`, the source must also load and take the prompt. In `verify` the first is a finding, and B may
        have the tokenizer.
        """
        a = self._checkable_reference(source, to)
        if target is None:
            b = self._as_written(source, a, to, layout)
        else:
            if accept := self.options.request.accept:
                gaps.require_applicable([*_differences(source), *_differences(target)], accept)
            b, _ = as_saved(self._accepting(side_of(target, layout)))
            preflight.require_checkable(b, a.format, self.prompt)
        self.dry_run(a, b, converting)

    def _checkable_reference(self, source: Checkpoint, to: str) -> Side:
        """The source as the reference, if it can be compared with a checkpoint of that format."""
        a = self._reference(source)
        if to in MEGATRON:
            require_core_modules(source.model, builds.to_load(source, WriteOptions(a.layout)))
        preflight.require_checkable(a, to, self.prompt)
        return a

    def _reference(self, checkpoint: Checkpoint, layout: Layout | None = None) -> Side:
        """The checkpoint as a reference. What an export lost when it was made does not bar checking its conversions."""
        side = side_of(checkpoint, layout)
        if not side.is_megatron:
            separable = tuple(name for name in side.accepted if name not in INSEPARABLE)
            side = dataclasses.replace(side, accepted=separable)
        return self._accepting(side)

    def _accepting(self, side: Side) -> Side:
        asked = (name.replace("-", "_") for name in self.options.request.accept)
        return dataclasses.replace(side, accepted=(*side.accepted, *asked))

    def estimate(
        self, source: Checkpoint, to: str, layout: Layout, work: Workload, capacity: Capacity, links: StoreLinks | None
    ) -> dict[str, Any]:
        a = self._checkable_reference(source, to)
        b = self._as_written(source, a, to, layout)
        return estimate((a, b), work, self.dtype, capacity, links)

    def _as_written(self, source: Checkpoint, a: Side, to: str, layout: Layout | None) -> Side:
        """The side that converting the source will give, as far as its settings go."""
        writing = self.options.request.writing
        layout = layout or Layout()
        args = {}
        loader = CORE
        if to in MEGATRON:
            build = builds.to_write(source.model, writing, FORMATS[to].has_fixed_layout).build
            loader = build.loader
            args = loading_args(source, layout, build)
            args["transformer_impl"] = "local" if writing.layer_spec == "local" else "transformer_engine"
        return dataclasses.replace(
            a,
            format=to,
            layout=layout,
            megatron_args=args,
            loader=loader,
            adapter=None,
            arrays=None,
            edits=RequestedEdits(),
        )

    def dry_run(self, a: Side, b: Side, converting: bool) -> None:
        """Build both models without weights. This takes one rank for some seconds, and has no node launched for it."""
        log = self.log
        prompt = self.prompt
        megatron = a.is_megatron or b.is_megatron
        with self._group() as group:
            runs = sizing.plan_pair(a, b, self.dtype, group.capacity())
            if group.is_ready(runs.gpus(group.capacity()) or runs.ranks, megatron):
                log("Forward check: building both models without their weights")
                session, source = preflight.dry_run(group, a, b, runs, log)
                for side, run in zip((a, b), runs, strict=True):
                    preflight.require_room(session, side, run)
                if converting:
                    preflight.require_source(session, source, prompt)
                return
        if missing_frameworks(megatron):
            log("Forward check: nothing can be tried in advance, since no node is free for a rank yet")
            return
        log("Forward check: no node is free for a rank yet, so both models are built here, without their weights")
        with LocalGroup("cpu") as here:
            session, source = preflight.dry_run(here, a, b, runs, log)
            if converting:
                preflight.require_source(session, source, prompt)

    def run(self, a: Checkpoint, b: Checkpoint, layout: Layout | None = None) -> dict[str, Any]:
        """Whether B computes what A does. The layout is B's, or A's where only A runs on ranks."""
        for_b = FORMATS[b.format].ranks or not FORMATS[a.format].ranks
        target = self._accepting(side_of(b, layout if for_b else None, self.options.request.writing.loader))
        return self.compare(self._reference(a, None if for_b else layout), target)

    def compare(self, a: Side, b: Side) -> dict[str, Any]:
        """A difference is a result. docs/forward-check.md lists the keys."""
        with self._group() as group:
            return check.check(group, a, b, self.dtype, self.prompt, self.log)
