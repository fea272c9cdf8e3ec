"""Sparse attention's choice of tokens, which a layer with no indexer takes from an earlier one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from reshard.forward.rank.runner import replacing
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor


def sharing_core(owner: Any) -> Any:
    """The core attention in this module that shares a choice of tokens with other layers, or None."""
    return next((module for module in owner.modules() if getattr(module, "index_share", False)), None)


def holding_picks(core: Any, picks: dict[int, Tensor]) -> contextlib.AbstractContextManager[None]:
    """Have a core take its choice from `picks`, and leave its own there. Each is under the layer that made it."""
    return replacing(core, "_get_index_share_topk_holder", lambda *args, **kwargs: picks)


@contextlib.contextmanager
def sharing_picks(layer: Any, tap: Tap, device: Any) -> Iterator[None]:
    """Give sparse attention an earlier layer's choice of tokens, perhaps from another rank, and note its own."""
    core = sharing_core(layer)
    if core is None:
        yield
        return
    picks = {}
    if core.skip_topk:
        picks[core.source_layer] = torch.tensor(tap.picks, device=device)[None]
    with holding_picks(core, picks):
        yield
    tap.pick(picks[core.source_layer])
