"""How Megatron holds a router and its experts."""

from collections.abc import Iterator

from reshard import gap_names
from reshard.blocks.flag_forms import no_flag, on_by_default
from reshard.blocks.megatron import BlockGap, HybridRole, InputNorm, MegatronBlock, ModuleNames, When, undivided
from reshard.blocks.mlp.megatron import mlp_params
from reshard.blocks.moe import Moe
from reshard.blocks.parameters import as_named
from reshard.blocks.saved_args import Fields, SavedArgs, marked_layers, marks_of
from reshard.blocks.settings import Args, Computed, Copied, Dimension, Nullable, UnlessDefault
from reshard.layout import Layout
from reshard.loaders import SWIFT
from reshard.sharding import Param, plain

_NAMES = {
    "router.table": "router.tid2eid",
    "latent.down": "fc1_latent_proj.weight",
    "latent.up": "fc2_latent_proj.weight",
    "latent.input_norm": "pre_expert_norm.weight",
    "latent.output_norm": "experts.post_expert_norm.weight",
    "latent.sum_norm": "routed_expert_norm.weight",
}
_ORDER = "router. fc1_latent fc2_latent experts. shared_experts.gate_ shared_experts.linear_ routed_expert_norm."
_NORMALISED = ("sigmoid", "sqrtsoftplus")  # Megatron divides these scores by their sum, if there are several
_OWN_ROUTERS = ("beam", "muse")  # the values of Build.style under which the loader routes by its own code


class MegatronMoe(MegatronBlock[Moe]):
    SETTINGS = (
        Copied("num_experts", "experts"),
        Computed("moe_layer_freq", "moe_layers", "the list of MoE layers", default=1, provided=True),
        Dimension("moe_ffn_hidden_size", "expert_ffn", "moe_intermediate_size", provided=True),
        Nullable(
            "moe_shared_expert_intermediate_size", "shared_ffn", "the shared experts' width", off=0, provided=True
        ),
        Copied("moe_shared_expert_gate", "shared_gate", "the shared expert's gate", provided=True),
        Dimension("moe_router_topk", "top_k", "num_experts_per_tok", provided=True, needed=True),
        Copied("moe_router_score_function", "scoring", "scoring_func", default="softmax", provided=True),
        Computed("moe_router_pre_softmax", "normalise_top_k", "norm_topk_prob", provided=True),
        Copied("moe_router_enable_expert_bias", "score_bias", "the experts' score bias", provided=True),
        Computed("moe_router_num_groups", "groups", "n_group", provided=True),
        Computed("moe_router_group_topk", "top_groups", "topk_group", provided=True),
        Nullable("moe_router_topk_scaling_factor", "routed_scale", "routed_scaling_factor", off=1.0, provided=True),
        Computed("moe_router_dtype", provided=True),
        Computed("add_bias_linear", "router_bias", "the router's bias"),
        Computed("bias_dropout_fusion", flag=on_by_default, provided=True),
        Computed("hash_moe_vocab_size", flag=no_flag),  # Megatron-LM takes the tokenizer's
        UnlessDefault("moe_latent_size", "moe.latent"),
        UnlessDefault("moe_num_hash_layers", "moe.hash_layers"),
        UnlessDefault("moe_apply_probs_on_input", "moe.scales_input"),
    )
    MODULES = ModuleNames(
        registered=tuple(f"mlp.{start}" for start in _ORDER.split()),
        input_norm=InputNorm(te="pre_mlp_layernorm.weight", local="pre_mlp_layernorm.weight"),
        buffers=("router.score_bias", "router.expert_bias", "router.table", "router.tid2eid"),
    )
    HYBRID = HybridRole("E")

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
        return params + as_named(block, _NAMES, "mlp.", stateful=("down", "up", "input_norm"))

    def expert_params(self) -> list[Param]:
        return mlp_params(self.block.expert, "", "")

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"shared expert columns": self.block.shared_ffn})

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if self.block.latent and self.loader == SWIFT:
            return "ms-swift cannot build experts in a latent space. Use --loader bridge."
        if starts and starts[0] < self.block.hash_layers:
            return (
                f"The first {self.block.hash_layers} layers choose experts by token, and only the first pipeline stage "
                "has the tokens. Give that stage more layers."
            )
        return None

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        arch = self.arch
        of_the_router = When.ALWAYS if self.build.style in _OWN_ROUTERS else When.EVERY_FAMILY
        if arch.scoring in _NORMALISED and arch.normalise_top_k != (arch.top_k > 1):
            yield BlockGap(
                gap_names.NORM_TOPK_PROB,
                of_the_router,
                f"norm_topk_prob is {str(arch.normalise_top_k).lower()}, but Megatron normalises {arch.scoring} scores "
                "exactly when a token has more than one expert.",
            )
        if arch.scoring == "softmax" and arch.top_k == 1 and arch.normalise_top_k:
            yield BlockGap(
                gap_names.NORM_TOPK_PROB,
                When.ALWAYS,
                "Each token has one expert with a weight of 1, which Megatron's softmax router refuses.",
            )
        if arch.scoring == "softmax" and arch.score_bias:
            yield BlockGap(
                gap_names.SCORING_FUNC,
                When.ALWAYS,
                "The router adds a bias to softmax scores, which Megatron does for sigmoid scores only.",
            )
        ranked_by = 2 if arch.score_bias else 1
        megatron_ranks_by = arch.top_k // arch.top_groups
        if arch.top_groups < arch.groups and ranked_by != megatron_ranks_by:
            yield BlockGap(
                gap_names.TOPK_GROUP,
                of_the_router,
                f"The model ranks a group of experts by its best {ranked_by}, but Megatron by its best "
                f"{megatron_ranks_by} (num_experts_per_tok // topk_group), so some tokens go to other experts.",
            )

    def computed_args(self) -> Args:
        arch = self.arch
        marks = marks_of(arch.moe_layers, arch.layers)
        grouped = arch.groups > 1
        args: Args = {
            "moe_layer_freq": 1 if all(marks) else marks,  # any list makes Megatron ask for per-layer keys
            "moe_router_pre_softmax": arch.scoring == "softmax" and not arch.normalise_top_k,
            "moe_router_num_groups": arch.groups if grouped else None,
            "moe_router_group_topk": arch.top_groups if grouped else None,
            "moe_router_dtype": "fp32" if arch.score_bias else None,  # bf16 cannot tell the biased scores apart
        }
        if arch.mlp_bias:
            args["bias_dropout_fusion"] = False  # grouped experts with biases refuse it
        if self.block.hash_layers:
            args["hash_moe_vocab_size"] = arch.vocab
        return args

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return bool(_routed_layers(saved))

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        routed = _routed_layers(saved)
        if not routed:
            if "num_experts" in saved and saved.layers:
                yield "experts", 0
            return
        yield "moe_layers", routed
        if width := saved.count("ffn_hidden_size"):  # for a run that gave no moe_ffn_hidden_size
            yield "expert_ffn", width
        if saved.given("add_bias_linear"):
            yield "router_bias", saved.flag("add_bias_linear")
        if saved.text("moe_router_score_function") in _NORMALISED:
            yield "normalise_top_k", saved.count("moe_router_topk") != 1
        elif saved.given("moe_router_pre_softmax"):
            yield "normalise_top_k", not saved.flag("moe_router_pre_softmax")
        yield from _group_fields(saved)


def _routed_layers(saved: SavedArgs) -> tuple[int, ...]:
    if not (saved.count("num_experts") and saved.layers):
        return ()
    marks = saved.pattern("moe_layer_freq", saved.layers) or 1
    if isinstance(marks, int):  # the first layer of each period
        return tuple(range(0, saved.layers, marks))
    return marked_layers(marks)


def _group_fields(saved: SavedArgs) -> Fields:
    if devices := saved.count("moe_router_topk_limited_devices"):  # the older form: a group is an EP rank
        yield "groups", saved.count("expert_model_parallel_size") or 1
        yield "top_groups", devices
    elif top_groups := saved.count("moe_router_group_topk"):
        yield "groups", saved.count("moe_router_num_groups") or 1
        yield "top_groups", top_groups
    elif "moe_router_group_topk" in saved:
        yield "groups", 1
        yield "top_groups", 1


MEGATRON = MegatronMoe
