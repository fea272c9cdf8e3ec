"""Tables inside a layer, such as Qwen4's 95 GiB of n-grams. Only the rows that the prompt looks up are fetched."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from reshard.forward.rank.hf.weights import TensorPart
from reshard.forward.rank.loads import WeightLoad
from reshard.forward.rank.runner import replacing
from reshard.forward.rank.tensors import Tensor

Fetch = Callable[[WeightLoad], dict[str, Tensor]]


def tables_in(layers: Any) -> dict[str, Any]:
    """By the name of its weight, each embedding inside one of a decoder's layers."""
    modules = layers.named_modules(prefix="model.layers")
    return {f"{path}.weight": module for path, module in modules if isinstance(module, torch.nn.Embedding)}


@contextlib.contextmanager
def on_demand(tables: Mapping[str, Any], fetch: Fetch) -> Iterator[None]:
    """Within the block, these tables fetch the rows that they are asked for."""
    with contextlib.ExitStack() as stack:
        for name, table in tables.items():
            stack.enter_context(replacing(table, "forward", partial(_look_up, name, fetch)))
        yield


def _look_up(name: str, fetch: Fetch, ids: Tensor) -> Tensor:
    rows, places = ids.unique(return_inverse=True)
    return fetch(WeightLoad((name,), picked=tuple(rows.tolist())))[name][places]


def locate(rows: tuple[int, ...], lengths: Mapping[str, int]) -> list[tuple[str, TensorPart]]:
    """Where each row is, in a table that is stored as tensors of these lengths, one above the other."""
    names = list(lengths)
    starts = [0, *itertools.accumulate(lengths.values())]
    places = []
    for row in rows:
        index = bisect.bisect_right(starts, row, hi=len(names)) - 1
        first = row - starts[index]
        places.append((names[index], TensorPart(rows=range(first, first + 1))))
    return places
