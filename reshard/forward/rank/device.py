"""Make a process fit to be a rank, on a GPU or on the CPU. torch is imported only when that is asked for."""

import contextlib
import importlib
import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from reshard.errors import InputError, ReshardError, StorageError
from reshard.forward.frameworks import lacking, require_frameworks
from reshard.forward.group import Shelf, failure
from reshard.forward.modules.kinds import KINDS
from reshard.forward.rank import heap
from reshard.forward.rank.packages import TRANSFORMER_ENGINE, engine_fault, has_megatron, has_transformer_engine, hide
from reshard.gc import gc_paused


class Host:
    """Holds one rank, in a local process or a Ray actor."""

    def __init__(self, number: int, gpu: int | None, shelf: Shelf) -> None:
        self._number = number
        self._gpu = gpu
        self._shelf = shelf
        self._rank: Any = None

    def call(self, method: str, args: tuple[Any, ...]) -> Any:
        """The method's result, or the ReshardError for the driver to raise."""
        try:
            if self._rank is None:
                self._rank = rank_class(self._gpu)(self._gpu, self._shelf)
            return getattr(self._rank, method)(*args)
        except Exception as error:
            if self._gpu is not None and _is_out_of_gpu_memory(error):
                return StorageError(
                    f"GPU {self._gpu} of {socket.gethostname()} ran out of memory in the forward run "
                    f"({str(error)[:200]}). Stop whatever else uses that GPU, or use --device cpu."
                )
            return failure(self._number, error)


def _is_out_of_gpu_memory(error: Exception) -> bool:
    torch = sys.modules.get("torch")  # importing it may be what has failed
    return torch is not None and isinstance(error, torch.OutOfMemoryError)


def rank_class(gpu: int | None) -> Any:
    """Import the frameworks, for this device."""
    with _importing():
        _prepare(gpu)
        from reshard.forward.rank.rank import ForwardRank

        # What every rank would import on first use is imported here, where forked ranks share it.
        importlib.import_module("numpy.ma")
        importlib.import_module("transformers.models.auto.modeling_auto")
        if has_megatron():
            importlib.import_module("reshard.forward.rank.mcore.side").warm_up()
    warnings.simplefilter("ignore")  # again, since imports add filters of their own
    return ForwardRank


def count_gpus() -> int:
    """Count the GPUs in a child process: torch may start CUDA to count, and CUDA does not survive a fork."""
    with _importing():
        import torch
    child = os.fork()
    if child == 0:
        count = 0
        try:
            count = torch.cuda.device_count()
        finally:
            os._exit(count)
    _, status = os.waitpid(child, 0)
    return max(0, os.waitstatus_to_exitcode(status))


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    require_frameworks()
    _set_environment()
    warnings.simplefilter("ignore")  # every rank would list the optional kernels that Megatron lacks
    logging.getLogger("megatron").setLevel(logging.ERROR)
    try:
        with gc_paused():  # imports make millions of objects that all stay
            yield
    except ReshardError:
        raise
    except ModuleNotFoundError as error:  # megatron-core imports more than it declares: triton, in 0.21
        raise lacking([error.name or str(error)], socket.gethostname()) from error
    except Exception as error:
        raise InputError(
            f"torch, transformers and megatron-core cannot be imported on {socket.gethostname()}: "
            f"{type(error).__name__}: {str(error)[:300]}. Install 'reshard[verify]' there in a new environment."
        ) from error


def _prepare(gpu: int | None) -> None:
    for kind in KINDS:
        for package in kind.gpu_packages:
            hide(package)
    if gpu is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        hide(TRANSFORMER_ENGINE)
    import torch

    from reshard.forward.rank import cpu

    torch.set_grad_enabled(False)
    heap.keep_freed_memory()
    if gpu is None:
        cpu.install()
        return
    _take_gpu(gpu)
    cpu.backport_python()
    if engine_fault() or not has_transformer_engine():
        cpu.repair_missing_transformer_engine()


def _take_gpu(gpu: int) -> None:
    """Make this GPU the current one, with fp32 at its full precision."""
    import torch

    try:
        torch.cuda.set_device(gpu)
        torch.ones(1, device=f"cuda:{gpu}").add(1).item()  # a build that lacks this GPU's kernels fails only here
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}" if torch.version.cuda else "it is a CPU build"
        raise InputError(
            f"torch {torch.__version__} cannot use GPU {gpu} of {socket.gethostname()} ({cause}). Install a build of "
            "torch that suits its driver, or use --device cpu."
        ) from error
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False


def _set_environment() -> None:
    """Set the variables that are read when the frameworks are imported, or a model is built."""
    os.environ.update(TORCHDYNAMO_DISABLE="1", NVIDIA_TF32_OVERRIDE="0", TOKENIZERS_PARALLELISM="false")
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_OFFLINE="1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages make the first touch of a large weight cheap
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # ranks share cores, so an idle thread must not spin
    # oneDNN and torch each keep 1,024 bf16 kernels, one for each shape. Each expert gets another number of tokens, so
    # a rank would grow with every layer.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
    for name in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"):  # Megatron asserts that none is off
        os.environ.pop(name, None)
