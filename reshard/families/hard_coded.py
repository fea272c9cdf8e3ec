"""Settings that a Megatron loader does not take from a family's config, since its code has the published model's.

A family lists these in `hard_coded`. A model with another value is refused for that loader until the user accepts it.
"""

from reshard import gap_names
from reshard.families.family import HardCoded

SILU = HardCoded(gap_names.HIDDEN_ACT, lambda _, arch: arch.activation in ("silu", "swish"), "SiLU as the gate")
TIED = HardCoded(gap_names.TIE_WORD_EMBEDDINGS, lambda _, arch: arch.tied, "its head tied to its embedding")
UNTIED = HardCoded(gap_names.TIE_WORD_EMBEDDINGS, lambda _, arch: not arch.tied, "a head of its own")
NO_GROUPS = HardCoded(gap_names.N_GROUP, lambda _, arch: arch.top_groups == arch.groups, "no groups of experts")
NORMALISED_ROUTING = HardCoded(
    gap_names.NORM_TOPK_PROB, lambda _, arch: arch.normalise_top_k, "routing weights that sum to 1"
)
ONE_SHARED_EXPERT = HardCoded(
    gap_names.N_SHARED_EXPERTS,
    lambda _, arch: not arch.moe_layers or arch.shared_ffn == arch.expert_ffn,
    "one shared expert",
)
UNSCALED_ROPE = HardCoded(gap_names.ROPE_SCALING, lambda _, arch: not arch.rope_scaling, "unscaled positions")
NO_SCALING_BUT_YARN = HardCoded(
    gap_names.ROPE_SCALING,
    lambda _, arch: arch.rope_scaling.get("rope_type") in (None, "yarn"),
    "no RoPE scaling but YaRN",
)


def mrope_section(sections: list[int]) -> HardCoded:
    return HardCoded(
        gap_names.MROPE_SECTION,
        lambda _, arch: list(arch.image_settings["mrope_section"]) == sections,
        f"the mrope_section {sections}",
    )
