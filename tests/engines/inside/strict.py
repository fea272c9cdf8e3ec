"""Watch a model's load_weights: which keys did nothing read, and which parameters did nothing fill?"""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engines.inside.findings import Findings

# Scales of activations and of the cache have defaults or go unread. The rest are made after loading.
OPTIONAL = re.compile(
    r"^vision_tower\.vision_model\.post_layernorm\.|"  # SGLang builds it for MiniMax-M3, and never calls it
    r"\.(_?[qkv]_scale|_?prob_scale|[qkv]_zero_point)$|g_idx|weight_shape$|input_(global_)?scale$|blockscale_swizzled$"
)
MARK = 0xFF  # in every byte, it is NaN in each floating type


class _Reads(TorchDispatchMode):
    """Notes the key of each tensor whose values an operation reads."""

    def __init__(self) -> None:
        super().__init__()
        self.offered: list[str] = []
        self.read: set[str | None] = set()

    def tagged(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for key, tensor in weights:
            own = tensor.clone()
            own.untyped_storage().key = key
            self.offered.append(key)
            yield key, own

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, torch.Tensor):
                    self.read.add(getattr(tensor.untyped_storage(), "key", None))
        return op(*args, **(kwargs or {}))


def _cells(parameter: torch.Tensor) -> torch.Tensor:
    """The bytes of each value. Packed integers may hold the mark by chance, so there a cell is a whole row."""
    size = parameter.element_size()
    if not parameter.is_floating_point() and parameter.ndim:
        size *= parameter.shape[-1]
    return parameter.data.reshape(-1).view(torch.uint8).view(-1, size)


def _mark(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Mark each parameter, and return what it is to hold if it stays unfilled: a scale its default, the others zero."""
    defaults = {}
    for name, parameter in model.named_parameters():
        if not parameter.numel() or parameter.is_meta or not parameter.is_contiguous() or OPTIONAL.search(name):
            continue
        cells = _cells(parameter)
        defaults[name] = cells.clone() if "scale" in name else torch.zeros_like(cells)
        cells.fill_(MARK)
    return defaults


def _unmark(model: torch.nn.Module, defaults: dict[str, torch.Tensor]) -> list[str]:
    """Name the parameters that still hold a mark, and put their defaults there."""
    unfilled = []
    for name, parameter in model.named_parameters():
        if name not in defaults:
            continue
        cells = _cells(parameter)
        left = (cells == MARK).all(1)
        if left.any():
            unfilled.append(f"{name} ({left.float().mean():.0%})")
            cells[left] = defaults[name][left]
    return unfilled


def _in_this_thread(pool, function, *args, **kwargs) -> Future:
    """SGLang loads in threads, which the watch does not reach."""
    done = Future()
    done.set_result(function(*args, **kwargs))
    return done


def watch(model: torch.nn.Module, findings: Findings) -> None:
    """Have the model's next load_weights write what it left into the findings."""
    findings.model = type(model).__name__
    load = model.load_weights

    def watched(weights, *args, **kwargs):
        del model.load_weights
        defaults = _mark(model)
        reads = _Reads()
        with reads, mock.patch.object(ThreadPoolExecutor, "submit", _in_this_thread):
            loaded = load(reads.tagged(weights), *args, **kwargs)
        findings.read = [key for key in reads.offered if key in reads.read]
        findings.unread = [key for key in reads.offered if key not in reads.read]
        findings.unfilled = _unmark(model, defaults)
        return loaded

    model.load_weights = watched
