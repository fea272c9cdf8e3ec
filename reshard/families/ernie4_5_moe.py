"""ERNIE 4.5: RoPE on neighbouring pairs, and softmax routing with a score bias."""

from reshard.engines import SGLANG
from reshard.families import fields, hard_coded, names
from reshard.families.deepseek_v2 import SHARED_NAMES
from reshard.families.family import Config, Family, Field, InMemory, Reading, Row
from reshard.loaders import BRIDGE, Build
from reshard.model import Arch


def _read_sparse(config: Config, known: Config) -> Config:
    first = config.get("moe_layer_start_index", 1)
    last = config.get("moe_layer_end_index", -1)
    end = None if last == -1 else last + 1
    layers = range(known["layers"])[first:end]
    return {"moe_layers": tuple(i for i in layers if (i + 1) % config.get("moe_layer_interval", 1) == 0)}


def _write_sparse(arch: Arch) -> Config:
    first = min(arch.moe_layers, default=0)
    last = max(arch.moe_layers, default=0)
    step = arch.moe_layers[1] - first if len(arch.moe_layers) > 1 else 1
    return {"moe_layer_start_index": first, "moe_layer_end_index": last, "moe_layer_interval": step}


def _counted_from_start(config: Config, arch: Arch) -> bool:
    """SGLang counts the interval from the start index, and the others from layer 0."""
    first = config.get("moe_layer_start_index", 1)
    return not arch.moe_layers or (arch.moe_layers[0] - first) % config.get("moe_layer_interval", 1) == 0


ERNIE4_5_MOE = Family(
    "ernie4_5_moe",
    "Ernie4_5_MoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=131072, norm_eps=1e-5, tied=True),
        fields.heads(kv_heads=4),
        fields.rope(theta=500000.0, whole_head=True),
        *fields.keys(experts="moe_num_experts", top_k="moe_k", expert_ffn="moe_intermediate_size"),
        fields.shared_experts(2, "moe_num_shared_experts"),
        Field(_read_sparse, _write_sparse),
        fields.fixed(score_bias=True, gqa__interleaved=True),
        fields.only("use_bias", False),
        fields.ignored("moe_norm_min", fields.MTP_KEY),
    ),
    names={**SHARED_NAMES, "router.score_bias": Row("mlp.moe_statics.e_score_correction_bias")},
    in_memory=InMemory({r"\.moe_statics\.": ".gate.moe_statics."}),
    other_names=(names.IN_MEMORY, {"router.score_bias": Row("mlp.gate.moe_statics.e_score_correction_bias")}),
    hard_coded={BRIDGE: (hard_coded.NO_SCALING_BUT_YARN,)},
    builds=(
        Build(  # its own router takes the softmax, and says sigmoid so that Megatron allows the bias
            BRIDGE,
            saved_as="ernie45_decoder_block_spec",
            own_settings="transformer_layer_spec moe_router_score_function=sigmoid",
        ),
    ),
    readings=(Reading([SGLANG], _counted_from_start, lambda config, arch: _write_sparse(arch)),),
)
