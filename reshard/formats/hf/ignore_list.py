"""Name a quantised model's plain modules as each engine does.

An engine looks for its own name of a module in the ignore list, and takes a module that is not there for quantised.
Its name is not always that of the keys. A name that no module has does no harm, so the list has them all.
"""

import re
from collections.abc import Iterable

from reshard.encodings import compressed_tensors, modelopt
from reshard.encodings.base import Config, method
from reshard.formats.checkpoint import Description

Renames = tuple[tuple[str, str], ...]  # a pattern in a module's name, and what an engine has in its place

_EVERY_FAMILY: Renames = (
    (r"\.experts\.\d+\.\w+$", ".experts"),  # a layer's experts are one module
    (r"\.shared_head\.head$", ".head"),  # vLLM's draft model
)
_BY_FAMILY: dict[str, Renames] = {
    "gemma4": (
        (r"\.experts$", ".moe.experts"),
        (r"(?<=\.self_attn\.)k_proj$", "v_proj"),  # where the keys are the values too
        (r"\.q_proj\.linear$", ".qkv_proj"),
        (r"\.gate_proj\.linear$", ".gate_up_proj"),
    ),
    "granitemoe": ((r"\.(input|output)_linear$", ".experts"),),
    "minimax_m2": ((r"\.block_sparse_moe\.experts$", ".mlp.experts"),),
    "mixtral": ((r"^model\.(?!.*\.experts\.\d)", ""),),
    "nemotron_h": ((r"^backbone\.(?!.*\.experts\.\d)", "model."),),
}
# Under compressed-tensors, engines ask about the first expert's matrices, by one of these sets of names.
_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj", "0.w1", "0.w2", "0.w3")
# Under ModelOpt, SGLang takes an entry that ends with one of these to mean that module of every layer.
_TAKEN_FOR_ALL = (".q_a_proj", ".q_b_proj", ".kv_a_proj_with_mqa", ".kv_b_proj")


def names_of(key: str, model: Description) -> list[str]:
    """The names by which --keep-plain finds a key's module."""
    return _renamed([key.removesuffix(".weight")], _BY_FAMILY.get(model.family.model_type, ()))


def for_engines(modules: list[str], model: Description, config: Config) -> list[str]:
    """The ignore list for these modules, in a model whose quantisation the config declares."""
    names = _renamed(modules, _EVERY_FAMILY + _BY_FAMILY.get(model.family.model_type, ()))
    if model.arch.mtp_layers:  # SGLang's draft model
        names = _renamed(names, ((rf"^model\.layers\.{model.arch.layers}\.(?!.*\.experts\.\d)", "model.decoder."),))
    if method(config) == compressed_tensors.METHOD:
        names += [f"{name}.{matrix}" for name in names if name.endswith(".experts") for matrix in _FIRST_EXPERT]
    if modelopt.algorithm(config):
        names = _renamed(names, ((r"\.q_a_proj$", ".fused_qkv_a_proj_with_mqa"),))
        names = [f"{name}*" if name.endswith(_TAKEN_FOR_ALL) else name for name in names]
    return list(dict.fromkeys(names))


def _renamed(modules: Iterable[str], renames: Renames) -> list[str]:
    """These names, and then the others. A rename also applies to what earlier ones gave."""
    names = dict.fromkeys(modules)
    for pattern, replacement in renames:
        rename = re.compile(pattern).sub
        names |= dict.fromkeys([rename(replacement, name) for name in names])
    return list(names)
