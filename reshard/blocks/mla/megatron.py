"""How Megatron holds latent attention."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from reshard.blocks import yarn
from reshard.blocks.attention import Attention
from reshard.blocks.megatron import Args, column_parallel, given, norm, row_parallel
from reshard.blocks.mla import Mla
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.gaps import Gap
from reshard.loaders import BRIDGE
from reshard.sharding import Param, whole

NORM_EPS = 1e-6  # transformers keeps the latent norms at this, whatever the model's other norms use
_YARN = {name: name for name in yarn.DEFAULTS if name != "truncate"}  # it has no choice of rounding
_LINEARS = ("proj", "q_proj", "q_down_proj", "q_up_proj", "kv_down_proj", "kv_up_proj")


def epsilon_matters(one: float, other: float) -> bool:
    """For the latent norms. Up to 1e-5 the effect is below bf16's rounding: docs/settings.md has the measurement."""
    return one != other and max(one, other) > 1e-5


class Megatron(Attention[Mla]):
    REGISTERED = (
        *(f"self_attention.linear_{module}." for module in _LINEARS),
        *(f"self_attention.{x}_layernorm." for x in ("q", "kv")),
    )
    INPUT_NORM = ("input_layernorm.weight", "input_layernorm.weight")
    LETTER = "+"
    SCALINGS = ("yarn",)
    NO_FLAG = ("beta_fast", "beta_slow")
    NAMES: ClassVar = {
        "kv_rank": ("kv_lora_rank", "kv_lora_rank"),
        "q_rank": ("q_lora_rank", "q_lora_rank"),
        "rope_dim": ("qk_rope_head_dim", "qk_pos_emb_head_dim"),
        "v_dim": ("v_head_dim", "v_head_dim"),
        "mla.bare": ("the lack of latent norms", "qk_layernorm"),
    }

    def params(self) -> list[Param]:
        block = self.block
        queries = self.block.heads * self.block.key_dim
        fused = "self_attention.linear_q_proj.layer_norm_weight"
        return [
            *[norm(fused, "attn.q_norm", block.hidden, "self_attention.q_layernorm.weight")] * block.query_norm,
            *(
                self._bottleneck("q", block.q_rank, block.q_rank, queries)
                if block.q_rank
                else column_parallel("self_attention.linear_q_proj", [whole("attn.q", queries)], block.hidden)
            ),
            *self._bottleneck(
                "kv", block.kv_rank + block.rope_dim, block.kv_rank, block.heads * (block.head_dim + block.v_dim)
            ),
            *row_parallel(
                "self_attention.linear_proj", "attn.out", (block.hidden, block.heads * block.v_dim), block.out_bias
            ),
        ]

    def _bottleneck(self, x: str, down: int, rank: int, up: int) -> Iterator[Param]:
        module = f"self_attention.linear_{x}"
        own = f"self_attention.{x}_layernorm.weight"
        (first,) = column_parallel(f"{module}_down_proj", [whole(f"attn.{x}_down", down)], self.block.hidden)
        yield dataclasses.replace(first, parallel="replicated", local_parallel="column")
        if not self.block.bare:
            yield norm(f"{module}_up_proj.layer_norm_weight", f"attn.{x}_down_norm", rank, own)
        yield from column_parallel(f"{module}_up_proj", [whole(f"attn.{x}_up", up)], rank)

    def aliases(self, named: Mapping[str, Param]) -> dict[str, Param]:
        """With mla_down_proj_fusion, a rank file holds both down projections and the norm before them in one module."""
        if not self.block.q_rank:
            return {}
        module = "self_attention.linear_qkv_down_proj"
        q, kv = (named[f"self_attention.linear_{x}_down_proj.weight"] for x in ("q", "kv"))
        fused = Param(f"{module}.weight", q.sections + kv.sections, q.columns)
        return {fused.name: fused, f"{module}.layer_norm_weight": named["input_layernorm.weight"]}

    def tp_sizes(self, te: bool) -> dict[str, int]:
        block = self.block
        latents = {"query latents": block.q_rank, "key and value latents": block.kv_rank + block.rope_dim}
        return {"attention heads": block.heads, **({} if te else latents)}

    def args(self) -> Args:
        block = self.block
        scaled = self.arch.rope_scaling.get("rope_type") == "yarn"
        # Megatron derives the softmax scale from these with YaRN off too, and fuses only YaRN.
        unscaled = {"rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0, "apply_rope_fusion": False}
        return {
            "num_attention_heads": block.heads,
            "group_query_attention": self.arch.kv_heads != block.heads,
            "num_query_groups": self.arch.kv_heads,
            "kv_channels": block.v_dim,
            "qk_layernorm": not block.bare,
            **self.softmax_args(),
            "multi_latent_attention": True,
            "q_lora_rank": block.q_rank or None,
            "kv_lora_rank": block.kv_rank,
            "qk_head_dim": block.head_dim,
            "qk_pos_emb_head_dim": block.rope_dim,
            "v_head_dim": block.v_dim,
            **self.rope_args(),
            "rope_type": "yarn" if scaled else "rope",
            **(yarn.args(self.arch, _YARN, scales_softmax=True) if scaled else unscaled),
        }

    def query_weights(self) -> list[str] | None:
        return ["attn.q_up" if self.block.q_rank else "attn.q"]

    def gaps(self) -> Iterator[Gap]:
        replaced = any(isinstance(block, Mla) and type(block) is not Mla for block in self.arch.blocks)
        if not (self.loader == BRIDGE or replaced or self.block.bare):  # Bridge's modules have an epsilon of their own
            yield from self.epsilon_gaps(NORM_EPS)

    def epsilon_gaps(self, wanted: float) -> Iterator[Gap]:
        """megatron-core 0.21 has attention_latent_norm_epsilon, but only DeepSeek-V4's attention reads it."""
        if epsilon_matters(self.arch.norm_eps, wanted):
            yield Gap(
                "rms_norm_eps",
                f"rms_norm_eps is {self.arch.norm_eps}, which Megatron also gives the latent norms, where transformers "
                f"uses {wanted}.",
            )

    def module_gaps(self) -> Iterator[Gap]:
        if not (self.block.q_rank or self.block.query_norm or self.block.bare):
            yield Gap(
                "q_lora_rank",
                "q_lora_rank is null, and megatron-core 0.21 then puts a norm before the query projection that the "
                "model lacks. Only 0.16, or a layer spec without that norm, computes this model.",
            )

    def rope_gaps(self) -> Iterator[Gap]:
        yield from super().rope_gaps()
        if self.arch.rope_scaling.get("rope_type") == "yarn" and not self.arch.rope_scaling.get("truncate", True):
            yield Gap(
                "rope_scaling",
                "rope_scaling's truncate is false, but Megatron's latent attention always rounds YaRN's range.",
            )

    def without_flags(self) -> Iterator[Gap]:
        yield from super().without_flags()
        scaling = self.arch.rope_scaling
        if scaling.get("rope_type") != "yarn":
            return
        usual = {name: yarn.DEFAULTS[name] for name in self.NO_FLAG}
        betas = {name: scaling.get(name) or value for name, value in usual.items()}
        size = self.block.rope_dim
        if betas == usual or yarn.blended_pairs(self.arch, size, **betas) == yarn.blended_pairs(
            self.arch, size, **usual
        ):
            return
        for name, value in betas.items():
            if value != usual[name]:
                yield Gap(
                    name,
                    f"rope_scaling's {name} is {value}, but Megatron-LM has no flag for it with latent attention and "
                    f"uses {usual[name]}. Set MLATransformerConfig.{name} in your script, or convert with a --loader "
                    "that builds the model from its config: bridge, swift or verl.",
                )

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        if not saved.flag("multi_latent_attention"):
            yield from [("kv_rank", 0)] * saved.given("multi_latent_attention")
            return
        if saved.flag("attention_output_gate"):
            raise saved.unsupported("attention_output_gate", "gated latent attention")
        heated = yarn.magnitude(saved.number("rotary_scaling_factor"), saved.number("mscale_all_dim")) != 1
        if saved.text("rope_type") == "rope" and heated:
            raise saved.unsupported("mscale_all_dim", "YaRN's attention scale without its positions")
        yield from super().from_args(saved)
        yield from saved.counts(kv_heads="num_attention_heads", kv_rank="kv_lora_rank", v_dim="v_head_dim")
        yield from saved.counts(head_dim="qk_head_dim")
        yield from [("rope_dim", saved.count("qk_pos_emb_head_dim"))] * saved.given("qk_pos_emb_head_dim")
        yield "q_rank", saved.count("q_lora_rank")
        yield from [("mla.bare", True)] * (saved.raw("qk_layernorm") is False)
        yield "rope_scaling", yarn.from_args(saved, _YARN) if (saved.text("rope_type") or "yarn") == "yarn" else {}

    @classmethod
    def from_keys(cls, keys: Iterable[str]) -> Fields:
        """megatron-core 0.21 has this norm, and 0.16 does not."""
        if any(".linear_q_proj.layer_norm_" in key for key in keys):
            yield "mla.query_norm", True

    @classmethod
    def needed(cls, saved: SavedArgs) -> list[str]:
        return ["kv_rank", "rope_dim", "v_dim"] * saved.flag("multi_latent_attention")

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        if not args.get("multi_latent_attention"):
            return {}
        return {
            **given(args, "kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rope_type"),
            **given(args, f"rotary_scaling_factor mscale mscale_all_dim {' '.join(_YARN)}"),
            "q_lora_rank": args.get("q_lora_rank"),  # absent, it would be 512
            "_target_": "megatron.bridge.models.mla_provider.MLAModelProvider",
        }
