"""How Megatron holds a router and its experts."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from reshard.blocks.megatron import Args, MegatronBlock, as_named, given
from reshard.blocks.mlp.megatron import mlp_params
from reshard.blocks.moe import Moe
from reshard.blocks.saved_args import MAX_LAYERS, Fields, SavedArgs
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.loaders import SWIFT
from reshard.sharding import Param, plain

_PROVIDED = """
    moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_shared_expert_gate moe_grouped_gemm
    moe_router_topk moe_router_score_function moe_router_pre_softmax moe_router_enable_expert_bias moe_router_dtype
    moe_router_num_groups moe_router_group_topk moe_router_topk_scaling_factor
"""
_OTHERS = {
    "router.table": "mlp.router.tid2eid",
    "latent.down": "mlp.fc1_latent_proj.weight",
    "latent.up": "mlp.fc2_latent_proj.weight",
    "latent.input_norm": "mlp.pre_expert_norm.weight",
    "latent.output_norm": "mlp.experts.post_expert_norm.weight",
}
_NORMALISED = ("sigmoid", "sqrtsoftplus")  # Megatron divides these scores by their sum, if there are several


class Megatron(MegatronBlock[Moe]):
    REGISTERED = tuple(
        f"mlp.{start}"
        for start in (
            "router.",
            "fc1_latent",
            "fc2_latent",
            "experts.",
            "shared_experts.gate_",
            "shared_experts.linear_",
        )
    )
    LETTER = "E"
    NO_FLAG = ("hash_moe_vocab_size",)  # Megatron-LM takes the tokenizer's
    BUFFERS = ("router.score_bias", "router.expert_bias", "router.table", "router.tid2eid")
    SETTINGS: ClassVar = {
        "latent": "moe_latent_size",
        "hash_layers": "moe_num_hash_layers",
        "scales_input": "moe_apply_probs_on_input",
    }
    INPUT_NORM = ("pre_mlp_layernorm.weight", "pre_mlp_layernorm.weight")
    NAMES: ClassVar = {
        "router_bias": ("the router's bias", "add_bias_linear"),
        "moe_layers": ("the list of MoE layers", "moe_layer_freq"),
        "experts": ("num_experts", "num_experts"),
        "top_k": ("num_experts_per_tok", "moe_router_topk"),
        "expert_ffn": ("moe_intermediate_size", "moe_ffn_hidden_size"),
        "shared_ffn": ("the shared experts' width", "moe_shared_expert_intermediate_size"),
        "shared_gate": ("the shared expert's gate", "moe_shared_expert_gate"),
        "score_bias": ("the experts' score bias", "moe_router_enable_expert_bias"),
        "scoring": ("scoring_func", "moe_router_score_function"),
        "normalise_top_k": ("norm_topk_prob", "moe_router_pre_softmax"),
        "groups": ("n_group", "moe_router_num_groups"),
        "top_groups": ("topk_group", "moe_router_group_topk"),
        "routed_scale": ("routed_scaling_factor", "moe_router_topk_scaling_factor"),
    }

    def params(self) -> list[Param]:
        block = self.block
        params = [plain("mlp.router.weight", "router", (block.experts, block.hidden))]
        if block.router_bias:
            params.append(plain("mlp.router.bias", "router.bias", (block.experts,)))
        if block.score_bias:
            params.append(plain("mlp.router.expert_bias", "router.score_bias", (block.experts,)))
        if block.shared_ffn:
            params += mlp_params(block.shared, "mlp.shared_experts.", "shared.")
        if block.shared_gate:
            params.append(plain("mlp.shared_experts.gate_weight", "shared.weighting", (1, block.hidden)))
        return params + as_named(block, _OTHERS, stateful="down up input_norm")

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if self.block.latent and self.loader == SWIFT:
            return "ms-swift cannot build experts in a latent space. Use --loader bridge."
        if starts and starts[0] < self.block.hash_layers:
            return (
                f"The first {self.block.hash_layers} layers choose experts by token, and only the first pipeline stage "
                "has the tokens. Give that stage more layers."
            )
        return None

    def expert_params(self) -> list[Param]:
        return mlp_params(self.block.expert, "", "")

    def tp_sizes(self, te: bool) -> dict[str, int]:
        return {"shared expert columns": self.block.shared_ffn}

    def args(self) -> Args:
        arch = self.arch
        marks = [int(layer in arch.moe_layers) for layer in range(arch.layers)]
        return {
            "num_experts": arch.experts,
            "moe_layer_freq": 1 if all(marks) else marks,  # any list makes Megatron ask for per-layer keys
            "moe_ffn_hidden_size": arch.expert_ffn,
            "moe_shared_expert_intermediate_size": arch.shared_ffn or None,
            "moe_shared_expert_gate": arch.shared_gate,
            "moe_router_topk": arch.top_k,
            "moe_router_score_function": arch.scoring,
            "moe_router_pre_softmax": arch.scoring == "softmax" and not arch.normalise_top_k,
            "moe_router_enable_expert_bias": arch.score_bias,
            "moe_router_num_groups": arch.groups if arch.groups > 1 else None,
            "moe_router_group_topk": arch.top_groups if arch.groups > 1 else None,
            "moe_router_topk_scaling_factor": arch.routed_scale if arch.routed_scale != 1 else None,
            "moe_router_dtype": "fp32" if arch.score_bias else None,  # bf16 cannot tell the biased scores apart
            **({"bias_dropout_fusion": False} if arch.mlp_bias else {}),  # grouped experts with biases refuse it
            **({"hash_moe_vocab_size": arch.vocab} if self.block.hash_layers else {}),
            **super().args(),
        }

    def gaps(self) -> Iterator[Gap]:
        arch = self.arch
        if arch.scoring in _NORMALISED and arch.normalise_top_k != (arch.top_k > 1):
            yield Gap(
                "norm_topk_prob",
                f"norm_topk_prob is {str(arch.normalise_top_k).lower()}, but Megatron normalises {arch.scoring} scores "
                "exactly when a token has more than one expert.",
            )
        if arch.scoring == "softmax" and arch.top_k == 1 and arch.normalise_top_k:
            yield Gap(
                "norm_topk_prob",
                "Each token has one expert with a weight of 1, which Megatron's softmax router refuses.",
            )
        if arch.scoring == "softmax" and arch.score_bias:
            yield Gap(
                "scoring_func",
                "The router adds a bias to softmax scores, which Megatron does for sigmoid scores only.",
            )
        ranked_by = 2 if arch.score_bias else 1
        megatron_ranks_by = arch.top_k // arch.top_groups
        if arch.top_groups < arch.groups and ranked_by != megatron_ranks_by:
            yield Gap(
                "topk_group",
                f"The model ranks a group of experts by its best {ranked_by}, but Megatron by its best "
                f"{megatron_ranks_by} (num_experts_per_tok // topk_group), so some tokens go to other experts.",
            )

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        layers = saved.count("num_layers", MAX_LAYERS)
        experts = saved.count("num_experts")
        if "num_experts" not in saved or not layers:
            return
        period = (experts and saved.pattern("moe_layer_freq", layers)) or 1
        marks = [layer % period == 0 for layer in range(layers)] if isinstance(period, int) else period
        routed = tuple(layer for layer, mark in enumerate(marks) if mark and experts)
        yield "experts", experts if routed else 0
        if not routed:
            return
        yield "moe_layers", routed
        yield from super().from_args(saved)
        yield from saved.counts(top_k="moe_router_topk", expert_ffn="ffn_hidden_size")
        yield from saved.counts(expert_ffn="moe_ffn_hidden_size")
        yield from saved.flags(
            router_bias="add_bias_linear",
            shared_gate="moe_shared_expert_gate",
            score_bias="moe_router_enable_expert_bias",
        )
        if "moe_shared_expert_intermediate_size" in saved:
            yield "shared_ffn", saved.count("moe_shared_expert_intermediate_size")
        if "moe_router_topk_scaling_factor" in saved:
            yield "routed_scale", saved.number("moe_router_topk_scaling_factor") or 1.0
        if saved.given("moe_router_score_function"):
            yield "scoring", saved.text("moe_router_score_function")
        if saved.text("moe_router_score_function") in _NORMALISED:
            yield "normalise_top_k", saved.count("moe_router_topk") != 1
        elif saved.given("moe_router_pre_softmax"):
            yield "normalise_top_k", not saved.flag("moe_router_pre_softmax")
        yield from _groups(saved)

    @classmethod
    def needed(cls, saved: SavedArgs) -> list[str]:
        experts = dict(cls.from_args(saved)).get("experts")
        return ["top_k"] if experts else []

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        return given(args, _PROVIDED)


def _groups(saved: SavedArgs) -> Fields:
    if devices := saved.count("moe_router_topk_limited_devices"):  # the older form: a group is an EP rank
        yield from (("groups", saved.count("expert_model_parallel_size") or 1), ("top_groups", devices))
    elif "moe_router_group_topk" in saved:
        top = saved.count("moe_router_group_topk")
        yield from (("groups", (top and saved.count("moe_router_num_groups")) or 1), ("top_groups", top or 1))
