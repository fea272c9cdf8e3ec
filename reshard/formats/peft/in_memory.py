"""The names of a model's modules in transformers. PEFT goes by those, and they can differ from the files' names."""

from collections.abc import Iterator

from reshard.checkpoint.checkpoint import Description
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.in_memory import state_dict

# tests/formats/peft/test_peft_names.py holds each of these families against transformers and PEFT.
SHOWN = frozenset(
    """
    beam deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5_moe exaone_moe gemma3_text gemma4 glm4_moe
    glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa gpt_oss granitemoe hy_v3 inkling2 internvl kimi_k25 llama llama4
    mimo_v2_flash minimax_m2 minimax_m3_vl mistral mixtral muse_spark nemotron_h olmoe qwen2 qwen2_5_vl qwen2_moe qwen3
    qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen4_exp qwen4_moe
    step3p7
    """.split()  # noqa: SIM905
)


def parameters(model: Description) -> Iterator[Entry]:
    """The model's arrays, under the names of its parameters. One that is only a part of a tensor has an empty key."""
    for entry in state_dict(model):
        yield entry._replace(key="") if entry.split else entry
