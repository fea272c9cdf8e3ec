"""quantization_config, read and written."""

from collections.abc import Iterable, Mapping
from typing import Any

from reshard.errors import InputError

KEY = "quantization_config"
USUAL_BLOCK = (128, 128)


def method(config: Mapping[str, Any]) -> str | None:
    settings = config.get(KEY)
    if not settings:
        return None
    name = settings.get("quant_method") if isinstance(settings, dict) else None
    if name not in ("fp8", "mxfp4"):
        raise InputError(
            f"The model is quantised with {repr(name) if name else 'a method that its config does not name'}. "
            "reshard reads block FP8 and MXFP4; convert the model's unquantised release instead."
        )
    return str(name)


def fp8_block(config: Mapping[str, Any]) -> tuple[int, int] | None:
    if method(config) != "fp8":
        return None
    block = config[KEY].get("weight_block_size")
    if not isinstance(block, list) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
        raise InputError(
            f"The FP8 model's weight_block_size is {block!r}. reshard reads FP8 with one scale for each block; "
            "convert the model's unquantised release instead."
        )
    return block[0], block[1]


def fp8_settings(block: tuple[int, int], plain_modules: Iterable[str]) -> dict[str, Any]:
    return {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "modules_to_not_convert": list(plain_modules),
        "quant_method": "fp8",
        "weight_block_size": list(block),
    }
