"""The twin of each row of the matrix, and what each engine must be told in order to run it."""

import shutil
from pathlib import Path

from reshard.config import ModelConfig
from reshard.dtypes import DTYPES
from reshard.engines import SGLANG, VLLM
from tests.engines import kimi_k3_twin, remote_twins, twins, wide_twins
from tests.support import tiny_vision, weights

CLASSIFIER = "_classifier"  # after a family's name
_MTP = {"num_nextn_predict_layers": 1}
_QWEN_MTP = {"mtp_num_hidden_layers": 1}
CHANGES = {
    "deepseek_v3": _MTP,
    "deepseek_v32": _MTP,
    "glm4_moe": _MTP,
    "glm4_moe_lite": _MTP,
    "glm_moe_dsa": {  # a fourth layer has an indexer again, for the MTP layer to be made from
        **_MTP,
        "num_hidden_layers": 4,
        "indexer_types": ["full", "full", "shared", "full"],
        "layer_types": ["indexed_attention"] * 4,
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
    },
    "hy_v3": _MTP,
    "nemotron_h": {**_MTP, "mamba_num_heads": 128, "mamba_head_dim": 4, "n_groups": 8},  # in whole blocks
    "qwen3_next": _QWEN_MTP,
    "qwen3_5": _QWEN_MTP,
    "qwen3_5_moe": _QWEN_MTP,
    "qwen3_5_text": _QWEN_MTP,
    "qwen3_5_moe_text": _QWEN_MTP,
    "exaone_moe": {"is_moe_layer": [False, True]},  # as in the release
    "mistral": {"sliding_window": None},  # as in the releases since v0.2
    "olmoe": {"num_key_value_heads": 4, "rms_norm_eps": 1e-5},  # as in the release; SGLang takes no others
    "qwen3_vl_moe": {"moe_intermediate_size": 384},  # no expert's matrix is square, so its orientation shows
}
AS_STORED = "as stored"
OPTIONS = {
    ("gpt_oss", SGLANG): {"dtype": AS_STORED},  # it builds some layers in the config's type whatever it is told
    ("gpt_oss", VLLM): {"tolerance": 1e-2},  # it rounds a step to bf16
    ("llama4", SGLANG): {"enable_multimodal": True},
    ("exaone_moe", SGLANG): {"attention_backend": "triton"},  # it takes no CPU backend, so can only be loaded
    ("beam", SGLANG): {"tolerance": 1e-2},
}


def options(row: str, loader: str, folder: Path) -> dict:
    chosen = twins.OPTIONS.get(row, {}).get(loader, {}) | OPTIONS.get((row, loader), {})
    if chosen.get("dtype") == AS_STORED:
        chosen["dtype"] = DTYPES[ModelConfig(weights.config(folder)).dtype].torch
    return chosen


def _transpose_experts(tensors: dict) -> None:
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key] = tensors[key].transpose(1, 2)


def _classifier(folder: Path, family: str) -> Path:
    def swap_head(tensors: dict) -> None:
        tensors.pop("lm_head.weight", None)
        tensors["score.weight"] = tensors["model.embed_tokens.weight"][:3].flip(1)

    weights.edit(wide_twins.save(folder, family), swap_head)
    (causal,) = weights.config(folder)["architectures"]
    labels = {str(number): f"LABEL_{number}" for number in range(3)}
    architecture = causal.replace("ForCausalLM", "ForSequenceClassification")
    return weights.edit_config(folder, architectures=[architecture], id2label=labels, pad_token_id=0)


def save(folder: Path, row: str) -> Path:
    if row.endswith(CLASSIFIER):
        return _classifier(folder, row.removesuffix(CLASSIFIER))
    if row in twins.CONFIGS:
        return twins.save(folder, row)
    if row in remote_twins.SAVES:
        return remote_twins.save(folder, row)
    if row == "kimi_k2":
        return weights.edit_config(wide_twins.save(folder, "deepseek_v3"), model_type=row)
    if row == "kimi_k3":
        return kimi_k3_twin.save(folder)
    if row == "internvl_chat":
        return tiny_vision.save_opengvlab(folder, wide_twins.save(folder.with_name("native"), "internvl"))
    wide_twins.save(folder, row, **CHANGES.get(row, {}))
    if row == "qwen3_vl_moe":  # as in the release
        weights.edit(folder, _transpose_experts)
    return folder


def for_transformers(folder: Path, scratch: Path) -> Path | None:
    """The same model under a model_type that transformers has, or None if it has none."""
    model_type = weights.config(folder)["model_type"]
    if model_type in remote_twins.FOR_TRANSFORMERS:
        return remote_twins.FOR_TRANSFORMERS[model_type](folder, scratch)
    if model_type == "kimi_k2":
        return weights.edit_config(shutil.copytree(folder, scratch), model_type="deepseek_v3")
    if model_type in ("internvl_chat", "kimi_k3"):
        return None
    return folder
