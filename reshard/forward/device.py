"""Make a process fit to be a rank, on a GPU or on the CPU. torch is imported only when that is asked for."""

import importlib.util
import logging
import os
import socket
import warnings
from typing import Any

from reshard.errors import InputError
from reshard.forward.group import failure

FRAMEWORKS = {"torch": "torch", "transformers": "transformers", "megatron": "megatron-core"}


class Host:
    """Holds one rank, in a local process or a Ray actor."""

    def __init__(self, number: int, gpu: int | None) -> None:
        self._number, self._gpu = number, gpu
        self._rank: Any = None

    def call(self, method: str, args: tuple[Any, ...]) -> Any:
        """The method's result, or the ReshardError for the driver to raise."""
        try:
            if self._rank is None:
                self._rank = rank_class(self._gpu)(self._number, self._gpu)
            return getattr(self._rank, method)(*args)
        except Exception as error:
            return failure(self._number, error)


def rank_class(gpu: int | None) -> Any:
    """Import the frameworks, for this device."""
    require_frameworks()
    try:
        prepare(gpu)
        from reshard.forward.rank import Rank  # imports Megatron, which must follow prepare()
    except ModuleNotFoundError as error:  # megatron-core imports more than it declares: triton, in 0.21
        raise _lacking(str(error.name or error).partition(".")[0]) from error
    return Rank


def require_frameworks() -> None:
    if missing := [package for module, package in FRAMEWORKS.items() if importlib.util.find_spec(module) is None]:
        raise _lacking(", ".join(missing))


def _lacking(packages: str) -> InputError:
    return InputError(
        f"Running a model needs {packages}. Run `pip install 'reshard[verify]'` on {socket.gethostname()}."
    )


def count_gpus() -> int:
    _set_environment()
    import torch

    return int(torch.cuda.device_count())  # asks the driver, and does not start CUDA


def prepare(gpu: int | None) -> None:
    _set_environment()
    warnings.simplefilter("ignore")  # every rank would list the optional kernels that Megatron lacks
    logging.getLogger("megatron").setLevel(logging.ERROR)
    import torch

    from reshard.forward import cpu

    torch.set_grad_enabled(False)
    if gpu is None:
        cpu.install()
    else:
        torch.cuda.set_device(gpu)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        cpu.backport_python()
        if not has_transformer_engine():
            cpu.repair_missing_transformer_engine()
    warnings.simplefilter("ignore")  # again, since imports add filters of their own


def has_transformer_engine() -> bool:
    return importlib.util.find_spec("transformer_engine") is not None


def _set_environment() -> None:
    """These are read when torch and transformers are imported."""
    os.environ.update(TORCHDYNAMO_DISABLE="1", NVIDIA_TF32_OVERRIDE="0", TOKENIZERS_PARALLELISM="false")
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_OFFLINE="1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # ranks share cores, so an idle thread must not spin
