"""Far positions and the edges of windows, in megatron-core."""

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer.enums import AttnMaskType

from reshard.forward.rank.long_context import QUERIES, Prober, output_of
from reshard.forward.rank.mcore.picks import holding_picks, sharing_core
from reshard.forward.rank.runner import replacing
from reshard.forward.rank.tensors import Tensor, first_output
from reshard.forward.records import LongContext

CHANNELS = 8  # of the one head that counts tokens


class MegatronProber(Prober):
    framework = "megatron"

    def __init__(self, plan: LongContext, chunk: Any, mask: Callable[[int], Tensor], device: Any) -> None:
        """`mask` gives the model's mask for so many tokens."""
        super().__init__(plan, device)
        self._rotary = getattr(chunk, "rotary_pos_emb", None)  # latent attention has its own
        self._mask = mask(plan.rows)

    def _attend_far(self, number: int, layer: Any, attention: Any, rows: Tensor, scale: float) -> Tensor:
        table = None
        if self._rotary is not None:
            table = first_output(self._far_table(self._rotary, scale, len(rows)))
        with contextlib.ExitStack() as changes:
            for module in attention.modules():
                if isinstance(module, RotaryEmbedding):
                    changes.enter_context(replacing(module, "forward", partial(self._far_table, module, scale)))
            core = sharing_core(attention)
            if core is not None:
                changes.enter_context(holding_picks(core, {core.source_layer: self._picks}))
            run = partial(layer, rows[:, None], attention_mask=self._mask, rotary_pos_emb=table)
            values, bias = output_of(attention, run)
        return values if bias is None else values + bias

    def _far_table(self, rotary: Any, scale: float, rows: int, **options: Any) -> Any:
        """The angles of the first rows, as the module gives them. It adds its offset to 0, 1, 2 and so on."""
        offsets = self._positions[:rows] - torch.arange(rows, device=self._device)
        table = rotary.get_emb(rows, offsets)
        if isinstance(table, tuple):  # YaRN's comes with a factor
            return table[0] * scale, *table[1:]
        return table * scale

    def _count_visible(self, number: int, attention: Any, length: int) -> list[int]:
        """With queries of zero, each token that is seen gets the same weight. The values pick out a token's own."""
        queries = torch.zeros(QUERIES, 1, 1, CHANNELS, device=self._device)
        keys = torch.zeros(length, 1, 1, CHANNELS, device=self._device)
        values = torch.zeros_like(keys)
        values[-QUERIES:, 0, 0] = torch.eye(QUERIES, CHANNELS, device=self._device)
        mask = None
        if self._mask is not None:
            mask = torch.ones(1, 1, QUERIES, length, dtype=torch.bool, device=self._device).triu(length - QUERIES + 1)
        # Transformer Engine would otherwise take the queries for the sequence's first.
        output = _one_head(attention)(queries, keys, values, mask, attn_mask_type=AttnMaskType.causal_bottom_right)
        return [round(1 / weight) for weight in output[:, 0].diagonal().tolist()]


def _one_head(attention: Any) -> Any:
    """The layer's core attention once more, in fp32, with one narrow head for each rank and no sink."""
    core = attention.core_attention
    config = copy.copy(core.config)
    config.num_attention_heads = config.num_query_groups = attention.pg_collection.tp.size()
    config.kv_channels = CHANNELS
    config.softmax_type = "vanilla"
    config.bf16 = False
    return type(core)(
        config=config,
        layer_number=attention.layer_number,
        attn_mask_type=attention.attn_mask_type,
        attention_type=attention.attention_type,
        pg_collection=attention.pg_collection,
    ).eval()
