"""Hand opened checkpoints to the forward check, with none of our weight tables."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reshard.api.options import choice
from reshard.api.workers import executor_name
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.megatron.args.loading import loading_args
from reshard.formats.nanotron.read import ROPE_OVERRIDE
from reshard.forward import scope
from reshard.forward.request import Side
from reshard.layout import Layout
from reshard.progress import Progress


def side_of(checkpoint: Checkpoint, layout: Layout | None = None) -> Side:
    """The checkpoint at the layout asked for, or else as it was saved."""
    layout = running_layout(checkpoint, layout)
    model = checkpoint.model
    return Side(
        checkpoint.format,
        checkpoint.store,
        layout,
        model.config,
        model.side_files,
        loading_args(checkpoint, layout),
        adapter=checkpoint.adapter,
        rope_interleaved=checkpoint.settings.get(ROPE_OVERRIDE),
    )


def require_checkable(
    source: Checkpoint,
    to: str,
    prompt: str | None,
    *,
    layout: Layout | None,
    options: Mapping[str, Any],
    dtype: str,
    progress: Progress,
    converting: bool = False,
) -> None:
    """Refuse, before any weight is read, what the forward check could not run.

    With `converting`, the source must also load and take the prompt. In `verify` the first is a finding, and B may
    have the tokenizer.
    """
    from reshard.api.forward import rehearse_forward

    a = side_of(source)
    scope.require_checkable(a, to, prompt)
    local = choice("layer_spec", options.get("layer_spec")) == "local"
    args = {**a.megatron_args, "transformer_impl": "local" if local else "transformer_engine"}
    b = dataclasses.replace(a, format=to, layout=layout or Layout(), megatron_args=args, adapter=None)
    rehearse_forward(a, b, **_placement(options), dtype=dtype, prompt=prompt, converting=converting, log=progress.note)


def running_layout(checkpoint: Checkpoint, asked: Layout | None) -> Layout:
    saved = checkpoint.layout or Layout()
    if asked is None:
        return saved
    if checkpoint.format != "megatron-legacy":
        return asked
    if dataclasses.astuple(asked)[:5] != dataclasses.astuple(saved)[:5]:
        raise InputError(
            f"The rank files in {checkpoint.store.url} load only at {saved}, not at {asked}. "
            "Leave the layout out, or convert them to the one you want."
        )
    return saved


def require_forward(options: Mapping[str, Any]) -> None:
    from reshard.api import forward

    if options.get("from_master"):
        raise InputError(
            "The forward check runs the source's own weights, not its master weights. Leave out --from-master, "
            "or check the bytes alone."
        )
    forward.require_forward(executor_name(options))


def forward_result(
    a: Checkpoint,
    b: Checkpoint,
    layout: Layout | None,
    options: Mapping[str, Any],
    dtype: str,
    prompt: str | None,
    progress: Progress,
) -> dict[str, Any]:
    """The layout is B's, or A's where only A is a Megatron checkpoint."""
    from reshard.api.forward import check_forward

    for_b = b.format.startswith("megatron") or not a.format.startswith("megatron")
    sides = side_of(a, None if for_b else layout), side_of(b, layout if for_b else None)
    return check_forward(*sides, **_placement(options), dtype=dtype, prompt=prompt, log=progress.note)


def _placement(options: Mapping[str, Any]) -> dict[str, Any]:
    return {"executor": executor_name(options), "device": choice("device", options.get("device"))}
