"""The names of the files in a Megatron run. Its tracker and iteration folders are in containers/tracker.py."""

import re

TRAIN_STATE = "latest_train_state.pt"  # where there is one, Megatron reads it instead of the tracker
SIDE_FILES = "huggingface/"
TOKENIZER_FILES = "tokenizer/"
RANK_FILE = re.compile(r"mp_rank_(\d{2,})(?:_(\d{3,}))?(?:_(\d{3,}))?/model_(?:optim_)?rng\.pt")


def written_iteration(iteration: int) -> int:
    """The one that a target gets. Older loaders refuse 0, and ms-swift refuses "release"."""
    return iteration or 1


def rank_file(tp: int, pp: int | None, ep: int | None) -> str:
    """The path of one rank's file. Give None for a part that the layout does not have."""
    folder = f"mp_rank_{tp:02d}"
    if pp is not None:
        folder += f"_{pp:03d}"
    if ep is not None:
        folder += f"_{ep:03d}"
    return f"{folder}/model_optim_rng.pt"
