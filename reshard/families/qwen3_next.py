"""Qwen3-Next: Qwen2-MoE's experts, with a gated DeltaNet in most layers and gated attention in the rest."""

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Family, Field, Prefixes
from reshard.families.qwen2_moe import QWEN2_MOE, QWEN_EXPERTS
from reshard.loaders import BRIDGE, SWIFT, VERL, Build, alike
from reshard.model import Arch

DELTANET = (
    *fields.attention_bias(),
    fields.fixed(qk_norm=True, gqa__output_gate=True, norm__zero_centered=True),
    fields.ignored("full_attention_interval"),  # where layer_types outranks it
    fields.key("deltanet.key_heads", "linear_num_key_heads", default=16),
    fields.key("deltanet.value_heads", "linear_num_value_heads", default=32),
    fields.key("deltanet.key_dim", "linear_key_head_dim", default=128),
    fields.key("deltanet.value_dim", "linear_value_head_dim", default=128),
    fields.key("deltanet.taps", "linear_conv_kernel_dim", default=4),
)


def linear_layers(rest: str = "full_attention") -> Field:
    return fields.marked_layers(
        "deltanet.layers", "linear_attention", lambda i, c: (i + 1) % c.get("full_attention_interval", 4), rest
    )


def _full_layers(arch: Arch) -> list[int]:
    return [layer for layer in range(arch.layers) if layer not in arch.get("deltanet.layers")]


FULL_INTERVAL = engine_keys.interval("full_attention_interval", _full_layers, "full attention", [SGLANG])

QWEN3_NEXT = Family(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768),
        fields.heads(kv_heads=2, head_dim=256),
        fields.rope(fraction=0.25),
        *DELTANET,
        linear_layers(),
        *QWEN_EXPERTS,
        fields.key("normalise_top_k", "norm_topk_prob", default=True),
        fields.key("shared_ffn", "shared_expert_intermediate_size"),
        fields.fixed(shared_gate=True),
        fields.fixed(mtp_layers=1),  # the releases have one, and no key for it
    ),
    names={
        **QWEN2_MOE.names,
        "deltanet.qkvz": "linear_attn.in_proj_qkvz.weight",
        "deltanet.ba": "linear_attn.in_proj_ba.weight",
        "deltanet.conv": "linear_attn.conv1d.weight",
        "deltanet.dt_bias": "linear_attn.dt_bias",
        "deltanet.a_log": "linear_attn.A_log",
        "deltanet.norm": "linear_attn.norm.weight",
        "deltanet.out": "linear_attn.out_proj.weight",
        "mtp.embed_norm": "pre_fc_norm_embedding.weight",
        "mtp.hidden_norm": "pre_fc_norm_hidden.weight",
        "mtp.proj": "fc.weight",
        "mtp.norm": "norm.weight",
    },
    other_names=(names.IN_MEMORY,),
    prefixes=(Prefixes(mtp="mtp.", mtp_layer="mtp.layers.{mtp}."),),
    follows_headers=True,
    hard_coded={BRIDGE: (hard_coded.NO_SCALING_BUT_YARN,)},
    builds=(Build(BRIDGE), *alike(SWIFT, VERL)),
    readings=(FULL_INTERVAL, engine_keys.EVERY_LAYER_SPARSE),
)
