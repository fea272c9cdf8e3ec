"""A trainer's model that has no family. It can go by its keys only where those are its names on disk too."""

import re
from collections.abc import Mapping
from typing import Any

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
    gemma3 gemma3n_text gemma4_unified got_ocr2 gpt_neox granitemoehybrid granitemoeshared hrm_text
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
    """The checkpoint whose tensors go by their keys. `error` says why the model has no family."""
    config = (reading.like or side_files).config() or {}
    published = _published_keys(reading.like)
    table = _tied_table(arrays, config, published)
    kept = dict(arrays)
    if table is not None:
        del kept[HEAD]
    _require_names_of_files(store, kept, config, published, error)
    checkpoint = hf.by_key(store, side_files, lambda: kept, reading, error)
    if table is None:
        return checkpoint

    # The head becomes a second copy of the embedding, so that the two are compared.
    head = hf.by_key(store, side_files, lambda: {table: arrays[HEAD]}, reading, error).stored[table]
    embedding = checkpoint.tensors[table]
    if head.parts == embedding.main.parts:
        return checkpoint
    if {part.piece.box for part in head.parts} != {part.piece.box for part in embedding.main.parts}:
        return hf.by_key(store, side_files, lambda: arrays, reading, error)  # they cannot be compared
    replicas = (*embedding.replicas, *(Replica(part, HEAD, table) for part in head.parts))
    checkpoint.tensors = {**checkpoint.tensors, table: embedding._replace(replicas=replicas)}
    return checkpoint


def _published_keys(like: SideFiles | None) -> set[str]:
    """The keys of the weights that lie beside the config of --like, if any do."""
    configs = list((like or SideFiles()).only([CONFIG]).origins())
    return set(listed_keys(configs[0].store)) if configs else set()


def _tied_table(arrays: Arrays, config: Mapping[str, Any], published: set[str]) -> str | None:
    """The key of the embedding, if the stored head is only that under another name."""
    if HEAD not in arrays:
        return None
    tables = [key for key in arrays if EMBEDDING.fullmatch(key) and _alike(arrays, key, HEAD)]
    if len(tables) != 1:
        return None
    if published:
        return None if HEAD in published else tables[0]
    if config.get("tie_word_embeddings") or arrays[HEAD] == arrays[tables[0]]:
        return tables[0]
    return None


def _require_names_of_files(
    store: Reader, arrays: Arrays, config: Mapping[str, Any], published: set[str], error: NoFamilyError
) -> None:
    """Refuse keys that may be those of the model in memory, and not those that its files have."""
    if published:
        unshared = sorted(published ^ arrays.keys())
        if unshared:
            raise InputError(
                f"{store.url} and --like do not both have {some(unshared)}, and no family relates the two. {error}"
            )
        return
    fused = any(key.endswith("experts.gate_up_proj") for key in arrays)  # as transformers 5 holds any model's
    if fused or config.get("model_type") in RENAMED:
        raise InputError(
            f"transformers may hold the tensors of {store.url} under other names than its files have. If the published "
            f"model has the same keys, give its folder as --like. Otherwise it needs a family. {error}"
        )


def _alike(arrays: Arrays, one: str, other: str) -> bool:
    return arrays[one].dtype == arrays[other].dtype and arrays[one].shape == arrays[other].shape
