"""The folders of a Megatron run, and its tracker file."""

import re

from reshard.errors import InputError
from reshard.text import decoded

TRACKER = "latest_checkpointed_iteration.txt"
TRAIN_STATE = "latest_train_state.pt"  # where there is one, Megatron reads it instead of the tracker
RELEASE = "release"
SIDE_FILES = "huggingface/"
ITERATION_FOLDER = re.compile(r"iter_\d+|release")
RANK_FILE = re.compile(r"mp_rank_(\d{2,})(?:_(\d{3,}))?(?:_(\d{3,}))?/model_(?:optim_)?rng\.pt")


def iteration_folder(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def iteration_of(folder: str) -> int | None:
    """None for a name that Megatron would never look for."""
    found = re.fullmatch(r"iter_([0-9]{7,18})", folder)
    return int(found[1]) if found and iteration_folder(int(found[1])) == folder else None


def tracked_folder(tracker: bytes, name: str) -> str:
    text = decoded(tracker[:4096]).strip()
    if text == RELEASE:
        return text
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"{name} holds {text[:40]!r}. Write an iteration number or 'release' in it.")
    return iteration_folder(int(text))


def rank_file(tp: int, pp: int | None, ep: int | None) -> str:
    """None for a part that the layout does not have."""
    return f"mp_rank_{tp:02d}{''.join(f'_{n:03d}' for n in (pp, ep) if n is not None)}/model_optim_rng.pt"
