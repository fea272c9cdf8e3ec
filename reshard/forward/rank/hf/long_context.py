"""Far positions and the edges of windows, in transformers."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from reshard.forward.rank.long_context import QUERIES, Prober, output_of
from reshard.forward.rank.runner import replacing
from reshard.forward.rank.tensors import Tensor, first_output
from reshard.forward.records import LongContext

PICKS = "prev_topk_indices"  # a layer that is given these returns its own too


class HfProber(Prober):
    framework = "transformers"

    def __init__(self, plan: LongContext, body: Any, layer_inputs: Callable[..., list[Any]], device: Any) -> None:
        """`layer_inputs` gives what the decoder, `body`, passes to each layer when it is called so."""
        super().__init__(plan, device)
        self._body = body
        self._layer_inputs = layer_inputs
        self._far_calls: dict[float, list[Any]] = {}  # by the positions' scale
        self._masks: dict[int, list[Tensor]] = {}  # by the sequence's length, and then by layer

    def _attend_far(self, number: int, layer: Any, attention: Any, rows: Tensor, scale: float) -> Tensor:
        if scale not in self._far_calls:
            # The masks stay those of neighbours: transformers would take gaps in the positions for packed sequences.
            with self._turned_far(self._body, scale):
                self._far_calls[scale] = self._layer_inputs(inputs_embeds=self._embeddings(len(rows)))
        first, args, kwargs = self._far_calls[scale][number]
        kwargs = dict(kwargs)
        if PICKS in kwargs:
            kwargs[PICKS] = self._picks
        # Some models scale their queries by position. Llama 4 asks the cache for that, and the others are told.
        if kwargs.get("position_ids") is not None:
            kwargs["position_ids"] = self._positions[None]
        if getattr(attention, "attn_temperature_tuning", False):
            kwargs["cache"] = _EarlierTokens(self._positions - torch.arange(len(rows), device=self._device))
        with self._turned_far(layer, scale):
            return first_output(output_of(attention, lambda: layer(rows.view(first.shape), *args, **kwargs)))

    def _count_visible(self, number: int, attention: Any, length: int) -> list[int]:
        """Eager attention hides what its mask does, and nothing else."""
        if length not in self._masks:
            # The positions are given, since late ones would set off a dynamic scaling. No mask depends on them.
            positions = torch.arange(QUERIES, device=self._device)[None]
            earlier = _EarlierTokens(length - QUERIES)
            calls = self._layer_inputs(inputs_embeds=self._embeddings(QUERIES), position_ids=positions, cache=earlier)
            self._masks[length] = [call.kwargs.get("attention_mask") for call in calls]
        mask = self._masks[length][number]
        if mask is None:  # attention that is not causal
            return [length] * QUERIES
        return list((mask[0, 0] == 0).sum(-1).tolist())

    def _embeddings(self, rows: int) -> Tensor:
        """Masks and rotary tables take only their shape, type and device from these."""
        return torch.zeros(1, rows, self._body.config.hidden_size, dtype=self._body.dtype, device=self._device)

    @contextlib.contextmanager
    def _turned_far(self, owner: Any, scale: float) -> Iterator[None]:
        """Have any rotary module of this one turn each row as it would at that row's far position."""
        with contextlib.ExitStack() as changes:
            for name, rotary in owner.named_modules():
                if name.endswith("rotary_emb"):
                    changes.enter_context(replacing(rotary, "forward", partial(self._far_table, rotary, scale)))
            yield

    def _far_table(
        self, rotary: Any, scale: float, like: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        fresh = type(rotary)(rotary.config).to(self._device)  # a dynamic scaling would stay with the model's own
        rows = position_ids.clamp(0, len(self._positions) - 1)
        return fresh(like, self._positions[rows] * scale, *args, **kwargs)


class _EarlierTokens(DynamicCache):  # type: ignore[misc]
    """A cache that says how many tokens have gone before, and holds none of them."""

    def __init__(self, count: Any) -> None:
        super().__init__()
        self._count = count

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._count

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._count + query_length, 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values
