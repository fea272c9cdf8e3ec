"""A pretend CUDA device: real values and real gloo on the CPU, under CUDA's and NCCL's rules about where tensors are.

A mark on a tensor's storage says that it is on the GPU, so views share it. A process has one GPU, the current one.
"""

import contextlib

import torch
import torch._dynamo  # it must see the real torch.cuda classes
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reshard.forward.rank.cpu import _nothing, _set, _Stream
from tests.oracle.ranks.stand_ins import GPU

Tensor, aten = torch.Tensor, torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be on the CPU


class State:
    index = 0
    free = 70 << 30
    inherited = False  # a composite such as one_hot makes its temporaries where its input is


def install(count):
    torch.set_num_threads(1)  # ranks are forked, which a started thread pool does not survive
    stream = type("Stream", (_Stream,), {"cuda_stream": 0})
    _set(
        torch.cuda,
        device_count=lambda: count,
        current_device=lambda: State.index,
        set_device=lambda index: _set(State, index=range(count)[index]),
        synchronize=_nothing,
        empty_cache=_nothing,
        mem_get_info=lambda *args: (State.free, GPU.total_memory),
        get_device_properties=lambda *args: GPU,
        get_device_capability=lambda *args: (GPU.major, GPU.minor),
        Stream=stream,
        Event=stream,
        current_stream=stream,
        stream=lambda stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
    )
    _set(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)
    for owner in (torch.cuda, torch.cuda.random):
        _set(owner, get_rng_state=lambda *args, **kwargs: torch.get_rng_state(), set_rng_state=_nothing)
    Tensor.record_stream = _nothing
    start = dist.init_process_group
    dist.init_process_group = lambda backend, *args, **kwargs: start({"nccl": "gloo"}[backend], *args, **kwargs)
    dist.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"
    _Places().__enter__()
    _Rules().__enter__()


def _here():
    with torch._C.DisableTorchFunction():
        return torch.device("cuda", State.index)


def _on_gpu(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and getattr(value.untyped_storage(), "gpu", False)


def _mark(tensor, gpu):
    tensor.untyped_storage().gpu = gpu
    return tensor


def _is_cuda(place):
    name = f"cuda:{place}" if type(place) is int else str(place) if isinstance(place, str | torch.device) else ""
    if name.startswith("cuda") and name not in ("cuda", str(_here())):
        raise RuntimeError(f"{name} belongs to another rank")
    return name.startswith("cuda")


class _Places(TorchFunctionMode):
    """Answers .device, and turns a move to or from CUDA into a marked copy."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.device:
            return func("cuda", args[0]) if args and type(args[0]) is int else func(*args, **kwargs)
        if func is torch._C._nn._parse_to:
            return func(*(f"cuda:{arg}" if type(arg) is int else arg for arg in args), **kwargs)
        if args and _on_gpu(args[0]):
            if (name := getattr(getattr(func, "__self__", None), "__name__", None)) in ("device", "is_cuda", "is_cpu"):
                return {"device": _here(), "is_cuda": True, "is_cpu": False}[name]
            if func in (Tensor.numpy, Tensor.__array__):
                raise TypeError(f"can't convert {_here()} device type tensor to numpy")
        if func in (Tensor.cuda, Tensor.cpu):
            func, args, kwargs = Tensor.to, (args[0], "cuda" if func is Tensor.cuda else "cpu"), {}
        place = kwargs.get("device")
        if place is None and func in _device._device_constructors():
            place = _device.CURRENT_DEVICE
        other = args[1] if func in (Tensor.to, Tensor.type_as) and len(args) > 1 else None
        if isinstance(other, Tensor):
            place = _here() if _on_gpu(other) else other.device
        elif isinstance(other, str | int | torch.device):
            place, args = other, ((args[0], "cpu", *args[2:]) if _is_cuda(other) else args)
        elif _is_cuda(place):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        State.inherited = place is None and any(map(_on_gpu, args))
        out = func(*args, **kwargs)
        State.inherited = False
        if place is not None and isinstance(out, Tensor) and not out.is_meta and _on_gpu(out) != _is_cuda(place):
            shared = args and isinstance(args[0], Tensor) and args[0].untyped_storage() is out.untyped_storage()
            out = _mark(out.clone() if shared else out, _is_cuda(place))
        return out


class _Rules(TorchDispatchMode):
    """Refuses what CUDA and NCCL refuse, and marks the results."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            gpu = any(map(_on_gpu, given)) if given else State.inherited
            if op.namespace == "c10d":
                if not all(map(_on_gpu, given)) and "barrier" not in op.__name__:
                    raise RuntimeError(f"No backend type associated with device type cpu ({op})")
                if not all(tensor.is_contiguous() for tensor in given):
                    raise RuntimeError(f"Tensors must be contiguous ({op})")
            elif op.overloadpacket in (aten.copy_, aten.set_):
                return op(*args, **(kwargs or {}))
            elif gpu:
                checked = [args[0], *args[2:3]] if op.overloadpacket in INDEXING else given
                if any(isinstance(t, Tensor) and not _on_gpu(t) and (t.ndim or t.is_meta) for t in checked):
                    raise RuntimeError(f"Expected all tensors to be on the same device ({op})")
            out = op(*args, **(kwargs or {}))
            for leaf in tree_leaves(out) if gpu else ():
                if isinstance(leaf, Tensor) and not leaf.is_meta:
                    _mark(leaf, True)
            return out
