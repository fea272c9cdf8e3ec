"""Hand opened checkpoints to the forward check, with none of our weight tables. Only its ranks import torch."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Self

from reshard import gaps
from reshard.api.options import Options
from reshard.checkpoint.checkpoint import ADAPTER, Checkpoint
from reshard.checkpoint.record import record_of, recorded_accepts
from reshard.checkpoint.saved_run import Saver
from reshard.checkpoint.target import WriteOptions
from reshard.containers.unpickle import fields
from reshard.edits.fill import FILL_FROM
from reshard.errors import InputError
from reshard.formats.hf.format import HF
from reshard.formats.megatron import builds
from reshard.formats.megatron.args.flags import flags
from reshard.formats.megatron.args.gaps import computed_differently, of_target, rope_gaps
from reshard.formats.megatron.args.loading import loading_args
from reshard.formats.nanotron.read import ROPE_OVERRIDE
from reshard.formats.registry import FORMATS, running_layout
from reshard.forward.driver import check, preflight, sizing
from reshard.forward.driver.accepted import INSEPARABLE
from reshard.forward.driver.estimate import estimate
from reshard.forward.driver.local import LocalGroup
from reshard.forward.driver.saved import as_saved
from reshard.forward.group import Capacity, Group
from reshard.forward.rank.device import missing_frameworks, require_frameworks
from reshard.forward.request import MEGATRON, Edits, Side
from reshard.layout import Layout
from reshard.loaders import CORE, LOADERS, SLIME, SWIFT, Build


def side_of(checkpoint: Checkpoint, layout: Layout | None = None, loader: str | None = None) -> Side:
    """The checkpoint at the layout and for the loader asked for, or else as it was saved."""
    if checkpoint.model.formats and not checkpoint.model.arch.layers:
        raise InputError(f"Only a model with a family can be run from Hugging Face. {checkpoint.model.formats.reason}")
    format = HF.name if checkpoint.arrays else checkpoint.format
    edits = checkpoint.edits
    if edits and format != HF.name and not checkpoint.unrunnable:
        named = " and ".join(f"--{name.replace('_', '-')}" for name in edits)
        raise InputError(
            f"The forward check applies {named} only to a model that transformers runs. Use --verify bytes, or export "
            f"{checkpoint.store.url} with --to hf and edit that."
        )
    if checkpoint.unrunnable:
        raise InputError(
            f"The forward check cannot run {checkpoint.store.url}: {checkpoint.unrunnable}. Use --verify bytes. With a "
            "Hugging Face copy of this model, `reshard verify HF_DIR DST --level forward` then judges the output."
        )
    layout = running_layout(checkpoint, layout)
    model = checkpoint.model
    build = builds.to_load(checkpoint, WriteOptions(layout))
    if model.arch.layers and not model.family.in_core:
        raise InputError(
            f"The forward check runs megatron-core, and {model.family.model_type} needs modules that only "
            f"{LOADERS[build.loader].title} has. Use --verify bytes."
        )
    base = checkpoint.overlays.get(FILL_FROM)
    args = loading_args(checkpoint, layout, build)
    if loader not in LOADERS:  # none, or an engine, whose checkpoint transformers runs
        loader = _recorded_loader(checkpoint) or build.loader
    return Side(
        format,
        checkpoint.store,
        layout,
        model.config,
        model.side_files,
        args,
        adapter=checkpoint.stores().get(ADAPTER),
        rope_interleaved=checkpoint.saved_run.args.get(ROPE_OVERRIDE),
        unmapped=model.origin.unmapped,
        unknown_keys=tuple(model.arch.unmapped) if model.config else (),
        arrays=checkpoint.arrays,
        edits=Edits(edits.get("layers", ()), "vocab_size" in edits, base and (base.store, base.config)),
        flags=tuple(flags(args)) if _is_built_from_flags(checkpoint, loader) else None,
        accepted=(*recorded_accepts(checkpoint.store), *_in_loaders_code(checkpoint, build._replace(loader=loader))),
    )


def _recorded_loader(checkpoint: Checkpoint) -> str | None:
    """The arguments name it only where loaders hold the tensors differently."""
    loader = fields(record_of(checkpoint.store).get("options")).get("loader")
    return loader if isinstance(loader, str) and loader in LOADERS else None


def _in_loaders_code(checkpoint: Checkpoint, build: Build) -> list[str]:
    """What megatron-core alone computes differently, and this loader mends in code that the check does not run."""
    arch = checkpoint.model.arch
    if build.loader == CORE or not arch.layers or not FORMATS[checkpoint.format].ranks:
        return []
    own = gaps.names(computed_differently(arch, build))
    mended = [gap for gap in computed_differently(arch, build._replace(loader=CORE)) if gap.name not in own]
    if build.loader == SWIFT:
        mended += rope_gaps(arch)
    return gaps.names(mended)


def _differences(checkpoint: Checkpoint) -> list[gaps.Gap]:
    """All in which Megatron-LM and transformers may disagree about this model."""
    model = checkpoint.model
    build = builds.to_load(checkpoint, WriteOptions(Layout()))._replace(loader=CORE)
    return [*model.origin.gaps, *of_target(model, build, {}, same_job=False)]


def _is_built_from_flags(checkpoint: Checkpoint, loader: str) -> bool:
    """The other loaders build their model in code, and save no whole arguments or only their own."""
    return loader in (CORE, SLIME) and checkpoint.saved_run.saver is Saver.MEGATRON_LM


def require_forward(options: Options) -> None:
    """On Ray only the ranks need the frameworks: see `dry_run`."""
    if options.request.from_master:
        raise InputError(
            "The forward check runs the source's own weights, not its master weights. Leave out --from-master, "
            "or check the bytes alone."
        )
    if gaps.is_accepted(gaps.NOT_FINITE, options.request.accept):
        raise InputError(
            f"The forward check cannot leave out {gaps.NOT_FINITE}, since NaN equals nothing. Use --verify bytes."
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


@dataclasses.dataclass(frozen=True)
class ForwardCheck:
    options: Options
    dtype: str
    prompt: str | None
    log: Callable[[str], None]
    _kept: dict[str, Group] = dataclasses.field(default_factory=dict)
    _closing: list[contextlib.ExitStack] = dataclasses.field(default_factory=list)

    def __enter__(self) -> Self:
        """Within the block, local ranks outlive the dry run, so that the frameworks are imported once."""
        self._closing.append(contextlib.ExitStack())
        return self

    def __exit__(self, *error: object) -> None:
        self._kept.clear()
        self._closing.pop().close()

    def _group(self) -> contextlib.AbstractContextManager[Group]:
        executor = self.options.executor
        device = self.options.device
        if not self._closing or executor != "local":  # on a cluster, the movers need the room meanwhile
            return open_group(executor, self.log, device)
        if not self._kept:
            self._kept[executor] = self._closing[0].enter_context(open_group(executor, self.log, device))
        return contextlib.nullcontext(self._kept[executor])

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
        a = self._reference(source)
        preflight.require_checkable(a, to, self.prompt)
        if target is None:
            b = self._as_written(source, a, to, layout)
        else:
            if accept := self.options.request.accept:
                gaps.require_applicable([*_differences(source), *_differences(target)], accept)
            b, _ = as_saved(self._accepting(side_of(target, layout)))
            preflight.require_checkable(b, a.format, self.prompt)
        self.dry_run(a, b, converting)

    def _reference(self, checkpoint: Checkpoint, layout: Layout | None = None) -> Side:
        """What an export lost when it was made does not keep it from being checked against its own conversions."""
        side = side_of(checkpoint, layout)
        if side.format not in MEGATRON:
            separable = tuple(name for name in side.accepted if name not in INSEPARABLE)
            side = dataclasses.replace(side, accepted=separable)
        return self._accepting(side)

    def _accepting(self, side: Side) -> Side:
        asked = (name.replace("-", "_") for name in self.options.request.accept)
        return dataclasses.replace(side, accepted=(*side.accepted, *asked))

    def estimate(
        self, source: Checkpoint, to: str, layout: Layout, written: int, values: int, capacity: Capacity
    ) -> dict[str, Any]:
        a = self._reference(source)
        preflight.require_checkable(a, to, self.prompt)
        sides = a, self._as_written(source, a, to, layout)
        return estimate(sides, (source.nbytes, written), values, self.dtype, capacity)

    def _as_written(self, source: Checkpoint, a: Side, to: str, layout: Layout | None) -> Side:
        local = self.options.request.writing.layer_spec == "local"
        args = a.megatron_args
        if FORMATS[to].ranks:
            build = builds.to_write(source.model, self.options.request.writing, FORMATS[to].has_fixed_layout).build
            args = loading_args(source, layout or Layout(), build)
        args = {**args, "transformer_impl": "local" if local else "transformer_engine"}
        return dataclasses.replace(
            a, format=to, layout=layout or Layout(), megatron_args=args, adapter=None, arrays=None, edits=Edits()
        )

    def dry_run(self, a: Side, b: Side, converting: bool) -> None:
        """This takes one rank for some seconds, and has no node launched for it."""
        log = self.log
        prompt = self.prompt
        with self._group() as group:
            runs = sizing.plan_pair(a, b, self.dtype, group.capacity())
            if group.is_ready(max(run.ranks for run in runs)):
                log("Forward check: building both models without their weights")
                session = preflight.dry_run(group, a, b, runs, log)
                for side, run in zip((a, b), runs, strict=True):
                    preflight.require_room(session, side, run)
                if converting:
                    preflight.require_source(session, a, prompt)
                return
        if missing_frameworks():
            log("Forward check: nothing can be tried in advance, since no node is free for a rank yet")
            return
        log("Forward check: no node is free for a rank yet, so both models are built here, without their weights")
        with LocalGroup("cpu") as here:
            session = preflight.dry_run(here, a, b, runs, log)
            if converting:
                preflight.require_source(session, a, prompt)

    def run(self, a: Checkpoint, b: Checkpoint, layout: Layout | None = None) -> dict[str, Any]:
        """Whether B computes what A does. The layout is B's, or A's where only A runs on ranks."""
        for_b = FORMATS[b.format].ranks or not FORMATS[a.format].ranks
        target = self._accepting(side_of(b, layout if for_b else None, self.options.request.writing.loader))
        return self.compare(self._reference(a, None if for_b else layout), target)

    def compare(self, a: Side, b: Side) -> dict[str, Any]:
        """A difference is a result. docs/forward-check.md lists the keys."""
        with self._group() as group:
            return check.check(group, a, b, self.dtype, self.prompt, self.log)
