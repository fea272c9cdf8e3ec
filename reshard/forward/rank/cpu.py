"""Let an unmodified megatron-core run without a GPU.

The patches hold for the whole process, so only a process made for the purpose may call install(). They change torch,
and some module globals that Megatron leaves wrong when Transformer Engine is absent. No Megatron function is replaced.
"""

import contextlib
import os
import sys
import typing
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from reshard.forward.rank.packages import has_megatron

_installed = False


def install(transformer_engine: bool = False) -> None:
    """Call before Megatron is imported, on the thread that will run it. A second call does nothing."""
    global _installed
    if _installed:
        return
    _installed = True
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torch.compile trips over the patched functions
    import torch._dynamo  # noqa: F401  (it must see the real torch.cuda classes)

    _pretend_cuda()
    _accept_tensor_splits()
    backport_python()
    if not transformer_engine:
        repair_missing_transformer_engine()


@contextlib.contextmanager
def unpretended() -> Iterator[None]:
    """A block that never names a GPU, and so need not pay for having each call of torch looked at."""
    if not isinstance(torch.overrides._get_current_function_mode(), _OnCpu):
        yield
        return
    with torch.overrides._pop_mode_temporarily():
        yield


def backport_python() -> None:
    """Newer Megatron releases use two features of Python 3.12."""
    if sys.version_info < (3, 12):
        warn = warnings.warn
        _set(typing, override=lambda method: method)
        _set(warnings, warn=lambda *args, skip_file_prefixes=(), **kwargs: warn(*args, **kwargs))


def repair_missing_transformer_engine() -> None:
    if not has_megatron():
        return
    from megatron.core.tensor_parallel import inference_layers
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 never defines it
    _set(multi_latent_attention, HAVE_TE=False, QuantizedTensor=())  # 0.16 says True; 0.21 gives isinstance a None
    for name in ("InferenceColumnParallelLinear", "InferenceLayerNormColumnParallelLinear"):  # and these, as mocks
        if not isinstance(getattr(inference_layers, name, object), type):
            setattr(inference_layers, name, ())


def _pretend_cuda() -> None:
    _set(
        torch.cuda,
        current_device=_current_device,
        synchronize=_nothing,
        Stream=_Stream,
        current_stream=_Stream,
        stream=lambda stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
    )
    _set(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)
    for owner in (torch.cuda, torch.cuda.random):
        _set(owner, get_rng_state=lambda *args, **kwargs: torch.get_rng_state(), set_rng_state=_nothing)
    kind = torch.Tensor.type

    def cuda_kind(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Megatron's optimizers recognise a parameter by names such as torch.cuda.FloatTensor."""
        name = kind(tensor, *args, **kwargs)
        return f"torch.cuda.{name.rpartition('.')[2]}" if isinstance(name, str) else name

    _set(torch.Tensor, cuda=lambda tensor, *args, **kwargs: tensor, type=cuda_kind)
    _OnCpu().__enter__()


def _accept_tensor_splits() -> None:
    """Megatron makes lists of its split sizes only while it copies them from a GPU."""
    exchange = torch.distributed.all_to_all_single

    def all_to_all_single(
        output: Any, input: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, **kwargs: Any
    ) -> Any:
        return exchange(output, input, _listed(output_split_sizes), _listed(input_split_sizes), **kwargs)

    _set(torch.distributed, all_to_all_single=all_to_all_single)


def _listed(sizes: Any) -> Any:
    return sizes.tolist() if torch.is_tensor(sizes) else sizes


def _current_device() -> Any:
    # Some callers need an index, which _OnCpu then rewrites. Where no mode is active, nothing would.
    return 0 if torch._C._len_torch_function_stack() else torch.device("cpu")


def _means_cuda(value: Any) -> bool:
    if isinstance(value, torch.device):
        return bool(value.type == "cuda")
    return type(value) is int or (isinstance(value, str) and value.partition(":")[0] == "cuda")


class _OnCpu(TorchFunctionMode):  # type: ignore[misc]
    """Reads every CUDA device as the CPU."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and _means_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        if func is torch.device and args and _means_cuda(args[0]):
            args = ("cpu",)
        elif func is torch.Tensor.to or func is torch._C._nn._parse_to:
            args = tuple("cpu" if _means_cuda(arg) else arg for arg in args)
        return func(*args, **(kwargs or {}))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Stream:
    """A stream or an event. Work on a CPU is in order already."""

    __init__ = wait_stream = wait_event = synchronize = record = wait = _nothing

    def record_event(self, *args: Any) -> "_Stream":
        return self


def _set(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(owner, name, value)
