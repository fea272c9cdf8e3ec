"""How Megatron Bridge holds sliding and full layers that differ."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks.megatron import BlockGap, MegatronBlock, Support, When
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Args, UnlessDefault
from reshard.blocks.sliding import Sliding, layer_lists
from reshard.layout import Layout
from reshard.sharding import Param

_THETA = "sliding_rotary_base"  # reshard's own name: Bridge saves a pair as rotary_base
_PROVIDERS_WORDS = ("interleaved_attn_pattern", "hybrid_attention_pattern", "full_attn_num_query_groups")


class MegatronSliding(MegatronBlock[Sliding]):
    SETTINGS = (
        UnlessDefault(_THETA, "sliding.theta"),
        UnlessDefault("sliding_rotary_percent", "sliding.sliding_fraction"),
        UnlessDefault("swa_num_attention_heads", "sliding.sliding_heads"),
        UnlessDefault("swa_num_query_groups", "sliding.sliding_kv_heads"),
        UnlessDefault("num_global_key_value_heads", "sliding.full_kv_heads"),
        UnlessDefault("global_head_dim", "sliding.full_head_dim"),
        UnlessDefault("global_rotary_percent", "sliding.full_fraction"),
        UnlessDefault("attention_k_eq_v", "sliding.keys_are_values"),
    )
    SUPPORT = Support(local_spec=False)

    def params(self) -> list[Param]:
        return []

    def amend(self, params: list[Param]) -> list[Param]:
        """Where heads differ in size, torch_dist stacks each kind of attention under a name of its own."""
        if not self.block.full_head_dim:
            return params
        module = "self_attention_sliding." if self.block.slides else "self_attention_global."
        return [dataclasses.replace(param, key=param.name.replace("self_attention.", module)) for param in params]

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if self.block.sliding_fraction and self.arch.mtp_layers and layout.pp > 1:  # it looks past its lists' ends
            return "Above PP 1, Megatron Bridge gives this model's MTP layers other heads. Use --pp 1, or --mtp drop."
        return None

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        if self.block.spare_token:
            yield from self._narrower_window(run)
        if self.block.sliding_fraction:
            yield from self._gaps_of_layer_lists(run)

    def _gaps_of_layer_lists(self, run: SavedArgs) -> Iterator[BlockGap]:
        """Those of a model whose layers each make their own RoPE, from lists."""
        arch = self.arch
        if arch.rope_scaling:
            sentence = "rope_scaling is for the full layers alone, which Megatron Bridge cannot compute."
            yield BlockGap(gap_names.ROPE_SCALING, When.LOADERS_MODEL, sentence)
            if not run.flag("use_rope_scaling"):
                yield BlockGap(gap_names.ROPE_SCALING, When.SAVED_RUN, sentence)
        borrows_a_full_base = any(layer not in arch.window_layers for layer in range(arch.mtp_layers))
        if borrows_a_full_base and self.block.theta != arch.rope_theta:
            sentence = "Megatron gives the first MTP layers the RoPE bases of the decoder's first layers."
            yield BlockGap(gap_names.MTP_LAYER, When.LOADERS_MODEL, f"{sentence} --mtp drop leaves them out.")
        if arch.window and run.raw("window_size") in ([arch.window, 0], (arch.window, 0)):
            sentence = "This Megatron Bridge's sliding window was one token wider than the config's."
            yield BlockGap(gap_names.WINDOW, When.SAVED_RUN, sentence)

    def _narrower_window(self, run: SavedArgs) -> Iterator[BlockGap]:
        sentence = "Megatron's sliding window is one token narrower than transformers'."
        yield BlockGap(gap_names.WINDOW, When.LOADERS_MODEL, sentence)
        if run.raw("window_size") == (self.arch.window - 2, 0):
            yield BlockGap(gap_names.WINDOW, When.SAVED_RUN, sentence)

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.given(_THETA)

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            return
        if value_dim := saved.count("v_head_dim"):
            yield "gqa.value_dim", value_dim

    @classmethod
    def from_provider(cls, args: Mapping[str, Any]) -> Args:
        if args.get(layer_lists.SLIDING_SIZES):
            return layer_lists.by_kind(SavedArgs(args))
        bases = args.get("rotary_base")
        if not isinstance(bases, list | tuple) or len(bases) != 2:
            return {}
        saved = SavedArgs(args)
        sliding_base, full_base = bases
        usual = {_THETA: sliding_base, "rotary_base": full_base, "window_attn_skip_freq": _sliding_marks(saved) or None}
        if type(args.get("window_size")) is int:
            usual["window_size"] = (args["window_size"] - 1, 0)
        if saved.given("full_attn_num_query_groups"):
            usual["num_query_groups"] = args["full_attn_num_query_groups"]
        if saved.text("_target_").endswith("Gemma3ModelProvider"):
            usual["rotary_seq_len_interpolation_factor"] = args.get("rope_scaling_factor")
        return usual | dict.fromkeys(_PROVIDERS_WORDS)  # as None, they do not count as unknown settings


def _sliding_marks(saved: SavedArgs) -> list[int]:
    """A provider has a mark for each layer, or the lengths of a run of sliding layers and of a run of full ones."""
    marks = saved.integers("hybrid_attention_pattern")
    runs = saved.integers("interleaved_attn_pattern")
    if len(runs) != 2 or sum(runs) <= 0:
        return marks
    sliding, full = runs
    return [int(layer % (sliding + full) < sliding) for layer in range(saved.layers)]


MEGATRON = MegatronSliding
