"""The Megatron-LM arguments that make it find one iteration's folder, or stop."""

import os
from typing import Any, NamedTuple

from reshard.containers.tracker import RELEASE, TRACKER, iteration_folder, iteration_of
from reshard.errors import InputError
from reshard.formats.megatron.folder import TRAIN_STATE
from reshard.formats.megatron.trackers import train_state_folder
from reshard.storage import Reader

STOP_IF_MISSING = {"exit_on_missing_checkpoint": True}  # or it trains from random weights


class _Tracked(NamedTuple):
    folder: str | None
    by: str


def locating_args(weights: Reader, pinned: bool) -> tuple[dict[str, Any], list[str]]:
    """The arguments and the warnings. Unless `pinned`, a job follows the tracker, so that a restart goes on."""
    notes = []
    if "://" in weights.url:
        notes.append(
            f"Megatron-LM takes {weights.url} for a path on disk, unless it is set up with --enable-msc, and will "
            "stop. Copy or mount the run's folder, and run `reshard args` on that."
        )
    run = weights.child("..")
    (above, _, folder) = weights.url.rpartition("/")
    step = iteration_of(folder)
    if step is None and folder != RELEASE:
        if not weights.remote and os.path.islink(weights.url):  # such as best -> iter_0000500
            return locating_args(weights.child(os.path.relpath(os.path.realpath(weights.url), weights.url)), pinned)
        notes.append(
            f"Megatron-LM needs a tracker and an iter_ folder, which {folder} is not, and will stop. "
            "Convert it with --to megatron first."
        )
        return {"load": weights.url} | STOP_IF_MISSING, notes
    tracked = _tracked(run)
    args = {"load": above or "/"} | STOP_IF_MISSING
    # --ckpt-step outranks the tracker, unless the step is 0 or the tracker says release.
    if step and tracked.folder != RELEASE:
        return args | {"ckpt_step": step if pinned or tracked.folder != folder else None}, notes
    if tracked.folder != folder:
        first = f"Remove {run.name(TRAIN_STATE)}, and write" if tracked.by == TRAIN_STATE else "Write"
        instead = f"{tracked.by} names {tracked.folder}" if tracked.folder else "there is no tracker"
        raise InputError(
            f"No flag makes Megatron-LM load {weights.url} while {instead}. {first} "
            f"{RELEASE if step is None else step} in {run.name(TRACKER)}, or convert this folder with --to megatron."
        )
    return args, notes


def _tracked(run: Reader) -> _Tracked:
    """What Megatron-LM makes of the trackers. It is stricter than we are with the text."""
    if (data := run.get(TRAIN_STATE)) is not None:
        return _Tracked(train_state_folder(run, len(data)), TRAIN_STATE)
    if (data := run.get(TRACKER)) is None:
        return _Tracked(None, TRACKER)
    text = data.strip()
    if text == RELEASE.encode():
        return _Tracked(RELEASE, TRACKER)
    if not (text.isdigit() and len(text) <= 18):
        raise InputError(
            f"Megatron-LM cannot read {run.name(TRACKER)}, which holds {data[:40]!r}. "
            f"Write an iteration number or {RELEASE} in it, as plain ASCII."
        )
    return _Tracked(iteration_folder(int(text)), TRACKER)
