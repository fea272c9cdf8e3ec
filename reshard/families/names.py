"""The Hugging Face names that most families share."""

from reshard.families.family import Fused, Names


def mlp(block: str, module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Names:
    """A gated MLP. In the experts' block, {} stands for the expert's number."""
    return {
        f"{block}.gate": f"{module}.{gate}.weight",
        f"{block}.up": f"{module}.{up}.weight",
        f"{block}.down": f"{module}.{down}.weight",
    }


def fused_experts(gate_up: str, down: str, transposed: bool = False, interleaved: bool = False) -> Names:
    first = Fused(gate_up, ("gate", "up"), transposed, interleaved)
    return {"experts.gate": first, "experts.up": first, "experts.down": Fused(down, ("down",), transposed)}


def fused_mlp(block: str, module: str) -> Names:
    first = Fused(f"{module}.gate_up_proj.weight", ("gate", "up"))
    return {f"{block}.gate": first, f"{block}.up": first, f"{block}.down": f"{module}.down_proj.weight"}


def fused_qkv(key: str) -> Names:
    """One matrix with all the queries, then all the keys, then all the values."""
    return dict.fromkeys(("attn.q", "attn.k", "attn.v"), Fused(key, ("q", "k", "v")))


DENSE: Names = {
    "attn_norm": "input_layernorm.weight",
    "attn.q": "self_attn.q_proj.weight",
    "attn.k": "self_attn.k_proj.weight",
    "attn.v": "self_attn.v_proj.weight",
    "attn.out": "self_attn.o_proj.weight",
    "attn.q_norm": "self_attn.q_norm.weight",
    "attn.k_norm": "self_attn.k_norm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    **mlp("mlp", "mlp"),
}
MOE: Names = {**DENSE, "router": "mlp.gate.weight", **mlp("experts", "mlp.experts.{}")}
# transformers 5 holds experts this way in memory, and saves them so with save_original_format=False.
IN_MEMORY: Names = {"router": "mlp.gate.weight", **fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj")}
ONE_BY_ONE: Names = mlp("experts", "mlp.experts.{}")
SANDWICH: Names = {
    "attn_post_norm": "post_attention_layernorm.weight",
    "mlp_norm": "pre_feedforward_layernorm.weight",
    "mlp_post_norm": "post_feedforward_layernorm.weight",
}
BIAS_BESIDE: Names = {"router.score_bias": "mlp.e_score_correction_bias"}
BIAS_INSIDE: Names = {"router.score_bias": "mlp.gate.e_score_correction_bias"}
