"""Make a Megatron checkpoint look as if a training run had saved it."""

import shutil

import torch


def iteration(run):
    return next(run.glob("iter_*"))


def edit_args(run, carried=False, **changes):
    """In reshard's own output. The Hugging Face files and run_config.yaml go too, unless `carried`."""
    folder = iteration(run)
    for path in [*folder.glob("common.pt"), *folder.glob("mp_rank_*/*.pt")]:
        state = torch.load(path, weights_only=False)
        vars(state["args"]).update(changes)
        torch.save(state, path)
    (folder / "run_config.yaml").unlink(missing_ok=True)
    if not carried:
        shutil.rmtree(folder / "huggingface", ignore_errors=True)
    return run
