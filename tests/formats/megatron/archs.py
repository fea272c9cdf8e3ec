"""Small architectures that Megatron's arguments can describe."""

from dataclasses import replace

from reshard.model import Arch

DENSE = Arch(layers=4, hidden=24, heads=12, kv_heads=4, head_dim=8, ffn=88, vocab=301, max_positions=64)
MOE = replace(DENSE, moe_layers=(0, 1, 2, 3), experts=12, top_k=4, expert_ffn=16)
SIGMOID = replace(MOE, moe_layers=(1, 2, 3), scoring="sigmoid", score_bias=True, groups=3, top_groups=2)
LATENT = replace(SIGMOID, kv_heads=12, kv_rank=28, q_rank=20, rope_dim=8, v_dim=14, shared_ffn=32, mtp_layers=1)
YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BIASES = {"qkv_bias": True, "out_bias": True, "mlp_bias": True, "router_bias": True}
EXPRESSIBLE = [
    DENSE,
    replace(DENSE, kv_heads=12, tied=True, qkv_bias=True, qk_norm=True, rope_fraction=0.5, norm_eps=1e-5),
    replace(DENSE, rope_scaling=LLAMA3 | {"original_max_position_embeddings": 8192}),
    replace(DENSE, rope_scaling={"rope_type": "linear", "factor": 4.0}),
    replace(DENSE, rope_scaling=YARN),
    replace(DENSE, rope_scaling=YARN | {"attention_factor": 1.25, "beta_fast": 16.0, "truncate": False}),
    replace(DENSE, window=6, window_layers=(0, 1, 2, 3)),
    replace(MOE, normalise_top_k=False, shared_ffn=56, shared_gate=True),
    replace(MOE, **BIASES, sinks=True, window=8, window_layers=(0, 2), activation="clamped_glu", glu_limit=7.0),
    replace(SIGMOID, routed_scale=2.5),
    LATENT,
    replace(LATENT, norm_eps=1e-5),
    replace(DENSE, activation="quick_gelu"),
    replace(LATENT, rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}),
]
