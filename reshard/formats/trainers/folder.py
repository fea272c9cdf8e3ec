"""The folder that a trainer saves: the step that its name gives, and the model's own small files in it."""

import re
from collections.abc import Mapping

from reshard.checkpoint.side_files import CONFIG, LEFTOVERS, SideFiles
from reshard.storage import FileInfo, Reader

COMPANIONS = ("huggingface", ".hf_metadata")  # the subfolders in which trainers keep the config and the tokenizer
_STEP = re.compile(r"(?:global_step_?|checkpoint-|step[-_]|epoch_[0-9]+_step_|iter_|)([0-9]{1,18})")
_OF_THE_RUN = re.compile(
    r"latest|zero_to_\w+\.py|(trainer_state|fsdp_config|lora_train_meta|fqn_to_\w+|transformer_config)\.json"
)


def step_number(folder: str) -> int | None:
    """The step in a folder's name, as any trainer writes it."""
    match = _STEP.fullmatch(folder)
    return int(match[1]) if match else None


def step_of(url: str) -> int | None:
    """The step of a folder of weights, from its name or the two above it. A bare number there could be anything."""
    for name in reversed(url.split("/")[-3:]):
        step = step_number(name)
        if step is not None and not name.isdigit():
            return step
    return None


def side_files_in(store: Reader, files: Mapping[str, FileInfo]) -> SideFiles:
    """The model's own small files, in a folder that a trainer has saved. Without a config there are none."""
    for folder in (*(f"{name}/" for name in COMPANIONS), ""):
        if folder + CONFIG in files:
            side_files = SideFiles.among(store, files, folder)
            of_the_run = [name for name in side_files if _OF_THE_RUN.fullmatch(name)]
            return side_files.without(of_the_run, LEFTOVERS)
    return SideFiles()
