"""A trainer's model that has no family. It can go by its keys only where those are its names on disk too."""

import re

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.checkpoint.tensors import Replica
from reshard.containers.sharded import Arrays
from reshard.errors import InputError, some
from reshard.families.family import NoFamilyError
from reshard.formats.hf import read as hf
from reshard.formats.hf.files import listed_keys
from reshard.storage import Reader

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|embeddings?)\.weight")
HEAD = "lm_head.weight"
# The types with no family whose tensors transformers renames or fuses as it loads them.
RENAMED = frozenset(
    """
    afmoe apertus1p5_text aria aria_text axk1 axk2 aya_vision bailing_hybrid cohere2_moe cosmos3_edge cosmos3_omni
    deepseek_ocr2 dory dots1 dots3_note dots3_note_text emu3 ergo ernie4_5_vl_moe evolla exaone flex_olmo flint fuyu
    gemma3 gemma3n_text gemma4_unified glm4v_moe got_ocr2 gpt_neox granitemoehybrid granitemoeshared hrm_text
    hunyuan_v1_moe hunyuan_vl hy_v4 hy_v4_vl hyperclovax_vision_v2 inkling2 inkling2_loop inkling2_loop_text
    inkling2_text inkling_mm_model jamba kimi_linear kolibri1 kolibri1_1 laguna lara_mini lfm2_moe lfm3 llava
    llava_next llava_next_video llava_onevision llava_onevision1_5 longcat_flash mellum minicpm5_moe minimax mistral3
    mistral_large4 mllama molmo2 molmo3 nemotron_h_omni olmo_hybrid ovis2_5 paddleocr_vl paligemma param2moe phimoe
    pi0 pi05 pp_chart2table qianfan_ocr qwen2_5_omni_thinker qwen2_vl qwen3_omni_moe_thinker qwen4_exp_text
    qwen4_moe_text qwen4_text sarvam_mla sarvam_moe shieldgemma2 solar_open step3p7 unlimited_ocr video_llava vipllava
    """.split()  # noqa: SIM905
)


def read(
    store: Reader, side_files: SideFiles, arrays: Arrays, reading: ReadOptions, error: NoFamilyError
) -> Checkpoint:
    config = (reading.like or side_files).config() or {}
    like = [file.store for file in (reading.like or SideFiles()).only([CONFIG]).origins()]
    released = set(listed_keys(like[0])) if like else set()
    tables = [key for key in filter(EMBEDDING.fullmatch, arrays) if HEAD in arrays and _alike(arrays, key, HEAD)]
    tied = len(tables) == 1 and (config.get("tie_word_embeddings") or arrays[HEAD] == arrays[tables[0]])
    tied = HEAD not in released and len(tables) == 1 if released else tied
    kept = {key: array for key, array in arrays.items() if not (tied and key == HEAD)}
    if released and (odd := sorted(released ^ kept.keys())):
        raise InputError(f"{store.url} and --like do not both have {some(odd)}, and no family relates the two. {error}")
    fused = any(key.endswith("experts.gate_up_proj") for key in kept)  # as transformers 5 holds any model's
    if not released and (fused or config.get("model_type") in RENAMED):
        raise InputError(
            f"transformers may hold the tensors of {store.url} under other names than its files have. If a release of "
            f"this model has the same keys, give its folder as --like. Otherwise it needs a family. {error}"
        )
    checkpoint = hf.by_key(store, side_files, lambda: kept, reading, error)
    if tied:
        copy = hf.by_key(store, side_files, lambda: {tables[0]: arrays[HEAD]}, reading, error).stored[tables[0]]
        table = checkpoint.tensors[tables[0]]
        first = table.main.parts
        if {part.piece.box for part in copy.parts} != {part.piece.box for part in first}:
            return hf.by_key(store, side_files, lambda: arrays, reading, error)  # they cannot be compared
        replicas = [Replica(part, HEAD, tables[0]) for part in copy.parts if copy.parts != first]
        checkpoint.tensors = {**checkpoint.tensors, tables[0]: table._replace(replicas=(*table.replicas, *replicas))}
    return checkpoint


def _alike(arrays: Arrays, one: str, other: str) -> bool:
    return (arrays[one].dtype, arrays[one].shape) == (arrays[other].dtype, arrays[other].shape)
