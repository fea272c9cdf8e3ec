"""What Megatron's kinds of attention share: heads, windows, sinks, the softmax's scale and plain RoPE."""

from collections.abc import Iterator
from typing import ClassVar, TypeVar

from reshard.blocks import yarn
from reshard.blocks.gqa import Gqa
from reshard.blocks.megatron import Args, MegatronBlock
from reshard.blocks.mla import Mla
from reshard.blocks.saved_args import MAX_LAYERS, Fields, SavedArgs
from reshard.gaps import Gap

A = TypeVar("A", bound=Gqa | Mla)


class Attention(MegatronBlock[A]):
    SCALINGS: tuple[str, ...] = ()  # the kinds of RoPE scaling that it computes
    STATEFUL: ClassVar[tuple[str, ...]] = ("self_attention.core_attention",)
    NAMES: ClassVar = {
        "heads": ("num_attention_heads", "num_attention_heads"),
        "kv_heads": ("num_key_value_heads", "num_query_groups"),
        "head_dim": ("head_dim", "kv_channels or qk_head_dim"),
        "rope_theta": ("rope_theta", "rotary_base"),
        "rope_fraction": ("partial_rotary_factor", "rotary_percent"),
        "rope_scaling": ("rope_scaling", "RoPE scaling arguments"),
        "sinks": ("the use of attention sinks", "softmax_type"),
        "window": ("sliding_window", "window_size"),
        "window_layers": ("the list of sliding layers in layer_types", "window_attn_skip_freq"),
        "attention_scale": ("the attention scale", "softmax_scale"),
    }

    def softmax_args(self) -> Args:
        arch = self.arch
        marks = [int(layer in arch.window_layers) for layer in range(arch.layers)]
        return {
            "softmax_type": "learnable" if arch.sinks else "vanilla",
            "softmax_scale": arch.attention_scale,
            # Hugging Face counts the token itself in the window, and Megatron does not.
            "window_size": (arch.window - 1, 0) if arch.window and any(marks) else None,
            "window_attn_skip_freq": marks if arch.window and any(marks) and not all(marks) else None,
        }

    def rope_args(self) -> Args:
        return {
            "position_embedding_type": "rope",
            "rotary_base": yarn.as_written(self.arch.rope_theta),
            "rotary_percent": self.arch.rope_fraction,
            "rotary_interleaved": False,
            "use_rope_scaling": False,
        }

    def rope_gaps(self) -> Iterator[Gap]:
        arch = self.arch
        scaling = arch.rope_scaling
        kind = scaling.get("rope_type")
        if kind not in (None, *self.SCALINGS):
            yield Gap(
                "rope_scaling",
                f"rope_scaling is of type {kind!r}, which Megatron lacks for this model: it uses unscaled positions.",
            )
        if kind == "yarn" and arch.rope_fraction != 1:
            yield Gap(
                "partial_rotary_factor",
                f"partial_rotary_factor is {arch.rope_fraction}, but Megatron's YaRN always rotates the whole head.",
            )
        if kind == "yarn" and yarn.factor_of(arch) < 1 and scaling.get("attention_factor", 1) != 1:
            yield Gap(
                "rope_scaling",
                f"rope_scaling's attention_factor is {scaling['attention_factor']}, but Megatron applies none "
                "where YaRN's factor is below 1.",
            )

    def without_flags(self) -> Iterator[Gap]:
        theta = self.arch.rope_theta
        if theta % 1:
            yield Gap(
                "rotary_base", f"rope_theta is {theta}, but Megatron-LM's --rotary-base takes whole numbers only."
            )

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        yield from super().from_args(saved)
        yield from saved.counts(heads="num_attention_heads")
        latent = saved.flag("multi_latent_attention")
        if saved.raw("qk_pos_emb_head_dim") != 0 if latent else saved.text("position_embedding_type") != "none":
            yield from saved.numbers(rope_theta="rotary_base", rope_fraction="rotary_percent")
        if saved.given("softmax_type"):
            yield "sinks", saved.text("softmax_type") == "learnable"
        if "softmax_scale" in saved:
            yield "attention_scale", saved.number("softmax_scale") or None
        yield from _window(saved)


def _window(saved: SavedArgs) -> Fields:
    layers = saved.count("num_layers", MAX_LAYERS)
    size = saved.raw("window_size")
    if "window_size" not in saved or not layers:
        return
    if size and not (isinstance(size, list | tuple) and [type(side) for side in size] == [int, int]):
        raise saved.damaged("window_size", "a pair of whole numbers")
    if size and size[1] > 0:
        raise saved.unsupported("window_size", "attention to later tokens")
    skip = saved.pattern("window_attn_skip_freq", layers) or [1] * layers
    marks = [(layer + 1) % skip for layer in range(layers)] if isinstance(skip, int) else skip
    windowed = tuple(layer for layer, mark in enumerate(marks) if mark and size and size[0] >= 0)
    yield from (("window", size[0] + 1 if windowed else 0), ("window_layers", windowed))
