"""The files of a DeepSpeed step, by their paths from its folder."""

import re

from reshard.errors import InputError, some
from reshard.formats.format import Files
from reshard.storage import Reader

FORMAT = "deepspeed"
TITLE = "DeepSpeed"
TRACKERS = ("latest", "latest_universal")  # above the step's folder. A job reads the second under load_universal
MODEL = "mp_rank_00_model_states.pt"
MODEL_OF_RANK = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
ANY = re.compile(r"[^/]*mp_rank_[0-9]+_(model|optim)_states\.pt")
# The universal form has a folder for each parameter, with a file for the master, each moment and the step.
UNIVERSAL = "zero/"
SETTINGS = f"{UNIVERSAL}optimizer_state.pt"
MASTER = "fp32"
STEP = "step"
_PARALLEL = re.compile(r"(layer|expert)_[^/]*\.pt|[^/]*mp_rank_(?!00_)[0-9]+_[^/]*\.pt")
_ON_NVME = "offloaded_tensors/"


def detect(files: Files) -> bool:
    return any(map(ANY.fullmatch, files))


def universal_path(key: str, name: str) -> str:
    """The file of a parameter's master, step or moment. A moment may be given by its role."""
    return f"{UNIVERSAL}{key}/{name.removeprefix('#')}.pt"


def require_zero_alone(store: Reader, files: Files) -> None:
    if parallel := sorted(filter(_PARALLEL.fullmatch, files)):
        raise InputError(
            f"{store.url} holds {some(parallel)}, so it was saved with tensor, pipeline or expert parallelism, and "
            "reshard reads DeepSpeed's ZeRO alone. Export it with the trainer's own tool."
        )
    if any(path.startswith(_ON_NVME) for path in files):
        raise InputError(
            f"{store.url} was saved with NVMe offload, so its master weights are DeepSpeed's swap files in {_ON_NVME}, "
            "which reshard does not read. Load it in the job that wrote it, and call the engine's save_16bit_model."
        )
