"""A few tiny models that have every kind of block between them, for the tests on a GPU."""

import reshard
from tests.support import peers, tiny, tiny_vision

# By family, what it adds to those before it.
TO_MEGATRON = {
    "llama": "grouped-query attention, a dense MLP",
    "qwen3_moe": "experts, QK norms",
    "deepseek_v3": "latent attention, a shared expert, routing by groups",
    "gpt_oss": "sinks, a sliding window, biases",
    "granitemoe": "muP, tied tables",
    "qwen3_5_moe": "a gated DeltaNet, gated attention, zero-centred norms, MTP",
    "glm_moe_dsa": "sparse attention",
    "deepseek_v4": "compressed attention, hyper-connections, routing by token",
    "nemotron_h": "Mamba-2, latent experts",
    "glm5_next": "Kimi delta attention",
    "llama4": "chunked attention",
    "internvl": "InternViT",
    "qwen3_vl_moe": "Qwen's tower, M-RoPE",
}
# megatron-core has no modules for these.
TO_HF = {
    "gemma4": "norms after each branch, experts beside a dense MLP",
    "minimax_m3_vl": "sparse attention over blocks",
    "muse_spark": "gated residual adds, a norm inside the experts",
    "qwen4_exp": "a table of n-grams, gated hyper-connections",
}
FAMILIES = TO_MEGATRON | TO_HF


def source(family, folder):
    """A Hugging Face checkpoint of the family, below the folder."""
    for models in (tiny, tiny_vision):
        if family in models.FAMILIES:
            return models.save(folder / "hf", family)
    twin = next(name for name in peers.TWINS if name.partition("_")[2] == family)
    return peers.unpack(twin, folder) / "hf"


def convert(family, folder, **options):
    """Convert the family's model into `out`, below the folder. Returns its source, and the result."""
    model = source(family, folder)
    if family in TO_HF:
        return model, reshard.convert(model, folder / "out", "hf", executor="local", **options)
    target = {"to": "megatron"}
    if family not in tiny.FAMILIES and family not in tiny_vision.FAMILIES:
        target["loader"] = "swift" if family == "llama4" else "bridge"
    accept = [gap["name"] for gap in reshard.plan(model, **target).differences]
    return model, reshard.convert(model, folder / "out", executor="local", accept=accept, **target, **options)
