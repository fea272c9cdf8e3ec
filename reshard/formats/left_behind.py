"""The named rules by which a file in a model's folder is not one of its side files."""

import re
from collections.abc import Mapping
from typing import Any

MAX_SIZE = 256 << 20
TOO_LARGE = "files that are other copies of the weights, or too large to carry"
LEFTOVERS = "logs, and what other runs and downloads left in the folder"
OTHER_ADAPTER = "the settings of an adapter that was not merged"
OTHER_QUANTISATION = "files that describe another quantisation"
REPLACED = "tokenizer and template files that those of another folder replace"

_LEFTOVER = re.compile(
    r"""(runs|logs?|wandb|tensorboard|tb_logs|mlruns|swanlog|(checkpoint-|global_step_?|iter_)[0-9]+)/.*
    | (.*/)?(events\.out\.tfevents\.[^/]* | [^/]*\.log(\.[0-9]+)? | nohup\.out | slurm-[^/]*\.(out|err))
    | trainer_log\.jsonl | logging\.jsonl
    | .*\.(aria2|lftp-pget-status|incomplete|part|partial|crdownload|filepart|gstmp)
    | .*\.(safetensors|bin|pth|gguf)\.(st|tmp|[0-9A-Fa-f]{8})""",
    re.VERBOSE | re.DOTALL,
)
# ModelOpt, GPTQ, AWQ, ExLlama, msModelSlim and AngelSlim. A serving engine believes some of these over the weights.
_OF_A_QUANTISATION = re.compile(
    r"(hf_quant|quantize|quant|quantization|angelslim)_config\.json|quant_model_description\.json|quant_log\.csv"
)
_RECIPE = "recipe.yaml"  # llm-compressor's, but only where the model is quantised
_QUANTISATION = "quantization_config"


def rule_for(name: str, size: int) -> str | None:
    if _LEFTOVER.fullmatch(name):
        return LEFTOVERS
    if name == "adapter_config.json":  # with it, transformers would look for the adapter's weights
        return OTHER_ADAPTER
    return TOO_LARGE if size > MAX_SIZE else None


def of_another_quantisation(name: str, beside: Mapping[str, Any], target: Mapping[str, Any]) -> bool:
    """`beside` is the config that the file came with. It goes on only with weights that are still quantised so."""
    before = beside.get(_QUANTISATION)
    describes = _OF_A_QUANTISATION.fullmatch(name) or (name == _RECIPE and before)
    return bool(describes) and not (before and before == target.get(_QUANTISATION))


def warning(rule: str, listed: str) -> str | None:
    """For the files that a user would miss."""
    return {
        TOO_LARGE: f"{listed} stayed behind: a side file may have {MAX_SIZE >> 20} MiB. Copy what you need yourself.",
        OTHER_ADAPTER: f"The folder also holds an adapter ({listed}). To merge it, give that folder as --adapter.",
    }.get(rule)
