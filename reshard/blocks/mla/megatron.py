"""How Megatron holds latent attention."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks import attention, yarn
from reshard.blocks.flag_forms import no_flag
from reshard.blocks.megatron import BlockGap, HybridRole, MegatronBlock, ModuleNames, When, undivided
from reshard.blocks.mla import Mla
from reshard.blocks.parameters import column_parallel, column_weight, norm, row_parallel
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Always, Args, Computed, Copied, Dimension, Nullable
from reshard.loaders import BRIDGE
from reshard.model import Arch
from reshard.sharding import Param, whole

NORM_EPS = 1e-6  # transformers keeps the latent norms at this, whatever the model's other norms use
_BETAS = {"beta_fast": gap_names.BETA_FAST, "beta_slow": gap_names.BETA_SLOW}  # keys of rope_scaling, and their gaps
_YARN = {key: key for key in (yarn.ORIGINAL, *_BETAS)}  # it has no choice of rounding
_LINEARS = ("proj", "q_proj", "q_down_proj", "q_up_proj", "kv_down_proj", "kv_up_proj")


class MegatronMla(MegatronBlock[Mla]):
    SETTINGS = (
        *attention.HEAD_SETTINGS,
        Computed("kv_channels", provided=True),
        Computed("qk_layernorm", "mla.bare", "the lack of latent norms", provided=True),
        *attention.SOFTMAX_SETTINGS,
        Always("multi_latent_attention", value=True, provided=True),
        Nullable("q_lora_rank", "q_rank", off=0, provided=True),
        Dimension("kv_lora_rank", "kv_rank", provided=True, needed=True),
        Dimension("qk_head_dim", "head_dim", "head_dim", provided=True, needed=True),
        Copied("qk_pos_emb_head_dim", "rope_dim", "qk_rope_head_dim", provided=True, needed=True),
        Dimension("v_head_dim", "v_dim", provided=True, needed=True),
        *attention.ROPE_SETTINGS,
        Always("rotary_interleaved", value=False),
        Always("use_rope_scaling", value=False),
        Computed("rope_type", provided=True),
        Computed("rotary_scaling_factor", provided=True),
        Computed("mscale", provided=True),
        Computed("mscale_all_dim", provided=True),
        Computed(yarn.ORIGINAL, default=4096, provided=True),
        Computed("beta_fast", flag=no_flag, provided=True),
        Computed("beta_slow", flag=no_flag, provided=True),
        attention.ROPE_FUSION,
    )
    MODULES = ModuleNames(
        registered=(
            *(f"self_attention.linear_{module}." for module in _LINEARS),
            "self_attention.q_layernorm.",
            "self_attention.kv_layernorm.",
        ),
        input_norm=attention.SEPARATE_NORM,
        stateful=(attention.CORE_ATTENTION,),
    )
    HYBRID = HybridRole("+")

    def params(self) -> list[Param]:
        block = self.block
        key_value_rows = block.heads * (block.head_dim + block.v_dim)
        out_shape = (block.hidden, block.heads * block.v_dim)
        return [
            *self._query_params(),
            *self._bottleneck("kv", block.kv_rank + block.rope_dim, block.kv_rank, key_value_rows),
            *row_parallel("self_attention.linear_proj", "attn.out", out_shape, block.out_bias),
        ]

    def _query_params(self) -> Iterator[Param]:
        block = self.block
        rows = block.heads * block.key_dim
        module = "self_attention.linear_q_proj"
        if block.query_norm:
            yield norm(f"{module}.layer_norm_weight", "attn.q_norm", block.hidden, "self_attention.q_layernorm.weight")
        if block.q_rank:
            yield from self._bottleneck("q", block.q_rank, block.q_rank, rows)
        else:
            yield column_weight(module, [whole("attn.q", rows)], block.hidden)

    def _bottleneck(self, part: str, down_rows: int, rank: int, up_rows: int) -> Iterator[Param]:
        """The projection of "q" or "kv" down to its latent, the latent's norm, and the projection up."""
        module = f"self_attention.linear_{part}"
        down = column_weight(f"{module}_down_proj", [whole(f"attn.{part}_down", down_rows)], self.block.hidden)
        yield dataclasses.replace(down, parallel="replicated", local_parallel="column")
        if not self.block.bare:
            local_name = f"self_attention.{part}_layernorm.weight"
            yield norm(f"{module}_up_proj.layer_norm_weight", f"attn.{part}_down_norm", rank, local_name)
        yield from column_parallel(f"{module}_up_proj", [whole(f"attn.{part}_up", up_rows)], rank)

    def aliases(self, named: Mapping[str, Param]) -> dict[str, Param]:
        """With mla_down_proj_fusion, a rank file holds both down projections and the norm before them in one module."""
        if not self.block.q_rank:
            return {}
        module = "self_attention.linear_qkv_down_proj"
        q_down = named["self_attention.linear_q_down_proj.weight"]
        kv_down = named["self_attention.linear_kv_down_proj.weight"]
        fused = Param(f"{module}.weight", q_down.sections + kv_down.sections, q_down.columns)
        return {fused.name: fused, f"{module}.layer_norm_weight": named["input_layernorm.weight"]}

    def query_weights(self) -> list[str] | None:
        return ["attn.q_up" if self.block.q_rank else "attn.q"]

    def tp_fault(self, tp: int, te: bool) -> str | None:
        block = self.block
        sizes = {"attention heads": block.heads}
        if not te:  # the local spec cuts the down projections
            sizes["query latents"] = block.q_rank
            sizes["key and value latents"] = block.kv_rank + block.rope_dim
        return undivided(tp, sizes)

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        block = self.block
        replaced = any(isinstance(other, Mla) and type(other) is not Mla for other in self.arch.blocks)
        if not (self.loader == BRIDGE or replaced or block.bare):  # Bridge's modules have an epsilon of their own
            yield from epsilon_gaps(self.arch, NORM_EPS)
        if not (block.q_rank or block.query_norm or block.bare):
            yield BlockGap(
                gap_names.Q_LORA_RANK,
                When.NEWEST_MODULES,
                "q_lora_rank is null, and megatron-core 0.21 then puts a norm before the query projection that the "
                "model lacks. Only 0.16, or a layer spec without that norm, computes this model.",
            )
        yield from attention.rope_gaps(self.arch, scalings=("yarn",))
        if self.arch.rope_scaling.get("rope_type") == "yarn":
            yield from self._yarn_gaps()

    def _yarn_gaps(self) -> Iterator[BlockGap]:
        scaling = self.arch.rope_scaling
        if not scaling.get("truncate", True):
            yield BlockGap(
                gap_names.ROPE_SCALING,
                When.MEGATRON_ROPE,
                "rope_scaling's truncate is false, but Megatron's latent attention always rounds YaRN's range.",
            )
        usual = {name: yarn.DEFAULTS[name] for name in _BETAS}
        betas = {name: scaling.get(name) or usual[name] for name in _BETAS}
        if betas == usual or self._blend_alike(betas, usual):
            return
        for name, value in betas.items():
            if value != usual[name]:
                yield BlockGap(
                    _BETAS[name],
                    When.COMMAND_LINE,
                    f"rope_scaling's {name} is {value}, but Megatron-LM has no flag for it with latent attention and "
                    f"uses {usual[name]}. Set MLATransformerConfig.{name} in your script, or convert with a --loader "
                    "that builds the model from its config: bridge, swift or verl.",
                )

    def _blend_alike(self, betas: Mapping[str, float], others: Mapping[str, float]) -> bool:
        """Whether two pairs of betas give the same frequencies, as they may once YaRN has rounded its range."""
        if self.arch.rope_theta <= 1:  # the range is a logarithm to this base
            return False
        size = self.block.rope_dim
        return yarn.blended_pairs(self.arch, size, **betas) == yarn.blended_pairs(self.arch, size, **others)

    def computed_args(self) -> Args:
        args = attention.computed_args(self.arch)
        args["kv_channels"] = self.block.v_dim
        args["qk_layernorm"] = not self.block.bare
        if self.arch.rope_scaling.get("rope_type") == "yarn":
            return args | {"rope_type": "yarn"} | yarn.args(self.arch, _YARN, scales_softmax=True)
        # Megatron derives the softmax scale from these with YaRN off too, and fuses only YaRN.
        unscaled = {"rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0, "apply_rope_fusion": False}
        return args | {"rope_type": "rope"} | unscaled

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.flag("multi_latent_attention")

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            if saved.given("multi_latent_attention"):
                yield "kv_rank", 0
            return
        _refuse_unsupported(saved)
        yield from attention.computed_fields(saved, has_rope=saved.raw("qk_pos_emb_head_dim") != 0)
        if heads := saved.count("num_attention_heads"):
            yield "kv_heads", heads
        yield "q_rank", 0  # unless its row reads one
        if saved.raw("qk_layernorm") is False:
            yield "mla.bare", True
        if saved.text("rope_type") in ("", "yarn"):
            yield "rope_scaling", yarn.from_args(saved, _YARN)
        else:
            yield "rope_scaling", {}

    @classmethod
    def from_keys(cls, keys: Iterable[str]) -> Fields:
        """megatron-core 0.21 has this norm, and 0.16 does not."""
        if any(".linear_q_proj.layer_norm_" in key for key in keys):
            yield "mla.query_norm", True

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        if not args.get("multi_latent_attention"):
            return {}
        return super().provider(args) | {
            "q_lora_rank": args.get("q_lora_rank"),  # absent, it would be 512
            "_target_": "megatron.bridge.models.mla_provider.MLAModelProvider",
        }


def _refuse_unsupported(saved: SavedArgs) -> None:
    if saved.flag("attention_output_gate"):
        raise saved.unsupported("attention_output_gate", "gated latent attention")
    correction = yarn.magnitude(saved.number("rotary_scaling_factor"), saved.number("mscale_all_dim"))
    if saved.text("rope_type") == "rope" and correction != 1:
        raise saved.unsupported("mscale_all_dim", "YaRN's attention scale without its positions")


def epsilon_matters(one: float, other: float) -> bool:
    """Whether two epsilons of the latent norms give different models.

    Up to 1e-5 the effect is below bf16's rounding: benchmarks/latent_epsilon.py measures it.
    """
    return one != other and max(one, other) > 1e-5


def epsilon_gaps(arch: Arch, wanted: float) -> Iterator[BlockGap]:
    """The gap of latent norms whose epsilon should not be the model's.

    megatron-core 0.21 has attention_latent_norm_epsilon, but only DeepSeek-V4's attention reads it.
    """
    if epsilon_matters(arch.norm_eps, wanted):
        yield BlockGap(
            gap_names.RMS_NORM_EPS,
            When.ALWAYS,
            f"rms_norm_eps is {arch.norm_eps}, which Megatron also gives the latent norms, where transformers "
            f"uses {wanted}.",
        )


MEGATRON = MegatronMla
