"""Describe an opened checkpoint as one side of the forward check, with none of our weight tables."""

import dataclasses

from reshard import gaps
from reshard.checkpoint.checkpoint import ADAPTER, Checkpoint, Description
from reshard.checkpoint.record import record_of, recorded_accepts
from reshard.checkpoint.saved_run import Saver
from reshard.checkpoint.target import WriteOptions
from reshard.containers.unpickle import fields
from reshard.edits.fill import FILL_FROM
from reshard.errors import InputError
from reshard.formats.hf.format import HF
from reshard.formats.megatron import builds
from reshard.formats.megatron.args.flags import flags
from reshard.formats.megatron.args.gaps import computed_differently, rope_gaps
from reshard.formats.megatron.args.loading import loading_args
from reshard.formats.registry import running_layout
from reshard.forward.request import RequestedEdits, Side, Sizes
from reshard.layout import Layout
from reshard.loaders import CORE, LOADERS, SLIME, SWIFT, Build
from reshard.model import Arch


def side_of(checkpoint: Checkpoint, layout: Layout | None = None, loader: str | None = None) -> Side:
    """The checkpoint at the layout and for the loader asked for, or else as it was saved."""
    model = checkpoint.model
    format = HF.name if checkpoint.arrays else checkpoint.format
    _require_runnable(checkpoint, format)
    is_guessed = model.family.guess is not None
    side = Side(
        format=format,
        store=checkpoint.store,
        layout=running_layout(checkpoint, layout),
        config=model.config,
        side_files=model.side_files,
        sizes=_sizes(model.arch),
        has_multipliers=_has_multipliers(model.arch),
        adapter=checkpoint.stores().get(ADAPTER),
        rope_interleaved=checkpoint.rope_override,
        unmapped=model.origin.unmapped,
        unknown_keys=tuple(model.arch.unmapped) if model.config else (),
        arrays=checkpoint.arrays,
        edits=_requested_edits(checkpoint),
        accepted=() if is_guessed else tuple(recorded_accepts(checkpoint.store)),
        is_guessed=is_guessed,
    )
    if side.is_megatron:
        return _with_megatron_args(side, checkpoint, loader)
    return side


def _require_runnable(checkpoint: Checkpoint, format: str) -> None:
    model = checkpoint.model
    if model.formats and not model.arch.layers:
        raise InputError(f"Only a model with a family can be run from Hugging Face. {model.formats.reason}")
    if checkpoint.unrunnable:
        raise InputError(
            f"The forward check cannot run {checkpoint.store.url}: {checkpoint.unrunnable}. Use --verify bytes. With a "
            "Hugging Face copy of this model, `reshard verify HF_DIR DST --level forward` then checks the output."
        )
    if checkpoint.edits and format != HF.name:
        named = " and ".join(f"--{name.replace('_', '-')}" for name in checkpoint.edits)
        raise InputError(
            f"The forward check applies {named} only to a model that transformers runs. Use --verify bytes, or export "
            f"{checkpoint.store.url} with --to hf and edit that."
        )


def _sizes(arch: Arch) -> Sizes:
    return Sizes(
        layers=arch.layers,
        hidden=arch.hidden,
        heads=arch.heads,
        kv_heads=arch.kv_heads,
        head_dim=arch.head_dim,
        ffn=arch.ffn,
        vocabulary=arch.vocab,
        tied=arch.tied,
        experts=arch.experts,
        expert_ffn=arch.expert_ffn,
        mtp_layers=arch.mtp_layers,
    )


def _has_multipliers(arch: Arch) -> bool:
    scales = (arch.embedding_scale, arch.residual_scale, arch.logit_divisor)
    return arch.attention_scale is not None or any(scale != 1 for scale in scales)


def _requested_edits(checkpoint: Checkpoint) -> RequestedEdits:
    base = checkpoint.overlays.get(FILL_FROM)
    return RequestedEdits(
        layers=checkpoint.edits.get("layers", ()),
        resized="vocab_size" in checkpoint.edits,
        base=(base.store, base.config) if base else None,
    )


def _with_megatron_args(side: Side, checkpoint: Checkpoint, loader: str | None) -> Side:
    """A Megatron checkpoint's side, with the arguments and the flags under which its loader would build it."""
    build = builds.to_load(checkpoint, WriteOptions(side.layout))
    require_core_modules(checkpoint.model, build)
    args = loading_args(checkpoint, side.layout, build)
    if loader not in LOADERS:  # none, or an engine, whose checkpoint transformers runs
        loader = _recorded_loader(checkpoint) or build.loader
    return dataclasses.replace(
        side,
        megatron_args=args,
        loader=loader,
        flags=tuple(flags(args)) if _is_built_from_flags(checkpoint, loader) else None,
        accepted=(*side.accepted, *_in_loaders_code(checkpoint, build._replace(loader=loader))),
    )


def require_core_modules(model: Description, build: Build) -> None:
    if model.arch.layers and not model.family.in_core:
        raise InputError(
            f"The forward check runs megatron-core, and {model.family.model_type} needs modules that only "
            f"{LOADERS[build.loader].title} has. Use --verify bytes."
        )


def _recorded_loader(checkpoint: Checkpoint) -> str | None:
    """The loader that reshard wrote it for. Its arguments name that only where loaders hold tensors differently."""
    loader = fields(record_of(checkpoint.store).get("options")).get("loader")
    return loader if isinstance(loader, str) and loader in LOADERS else None


def _in_loaders_code(checkpoint: Checkpoint, build: Build) -> list[str]:
    """What megatron-core alone computes differently, and this loader mends in code that the check does not run."""
    arch = checkpoint.model.arch
    if build.loader == CORE or not arch.layers:
        return []
    unmended = gaps.names(computed_differently(arch, build))
    mended = [gap for gap in computed_differently(arch, build._replace(loader=CORE)) if gap.name not in unmended]
    if build.loader == SWIFT:
        mended += rope_gaps(arch)
    return gaps.names(mended)


def _is_built_from_flags(checkpoint: Checkpoint, loader: str) -> bool:
    """Whether flags give the loader its model. The others build it in code, and save only some arguments."""
    return loader in (CORE, SLIME) and checkpoint.saved_run.saver is Saver.MEGATRON_LM
