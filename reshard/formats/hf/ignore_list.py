"""Name a quantised model's plain modules as each engine does.

An engine looks for its own name of a module in the ignore list, and takes a module that is not there for quantised.
Its name is not always that of the keys. A name that no module has does no harm, so the list has them all.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from reshard.checkpoint.checkpoint import Description
from reshard.encodings import compressed_tensors, modelopt
from reshard.encodings.base import Config, method
from reshard.families.family import Family, Prefixes

Renames = Sequence[tuple[str, str]]  # a pattern in a module's name, and what an engine has in its place

_ONE_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+$")
_MTP_HEAD = (r"\.shared_head\.head$", ".head")  # in vLLM's draft model
_DRAFT_HEAD = "model.shared_head.head"  # in SGLang's. Only ModelOpt would take a head for quantised
_WITHOUT_MODEL = (r"^model\.", "")  # SGLang leaves that out, or mislays an entry that starts with it
_WITHOUT_LANGUAGE_MODEL = (r"^language_model\.", "")
# SGLang's names for the modules in a layer of Gemma 4's audio tower.
_CONFORMER = {
    "feed_forward1": "ffw_layer_start",
    "feed_forward2": "ffw_layer_end",
    "lconv1d": "lconv1d",
    "self_attn.post": "attention.post",
    "self_attn.qkv_proj": "attention.attn.qkv_proj",
    "self_attn.relative_k_proj": "attention.attn.relative_position_embedding.pos_proj",
}
_MIMO_DRAFT = (r"^model\.mtp\.layers\.0\.", "model.decoder.")  # SGLang's draft model
_STACKED_EXPERTS = (r"\.moe\.(gate|up|down)_proj$", ".moe.experts")
_BY_FAMILY: dict[str, Renames] = {
    "gemma4": (
        (r"\.experts$", ".moe.experts"),
        (r"(?<=\.self_attn\.)k_proj$", "v_proj"),  # where the keys are the values too
        (r"\.q_proj\.linear$", ".qkv_proj"),
        (r"\.gate_proj\.linear$", ".gate_up_proj"),
        *(
            (rf"(audio_tower)\.layers(\.\d+)\.{module}\b", rf"\1.conformer\2.{in_sglang}")
            for module, in_sglang in _CONFORMER.items()
        ),
    ),
    "glm4v_moe": (
        (r"\.attn\.qkv$", ".attn.qkv_proj"),
        (r"(\.visual\..*)\.gate_proj$", r"\1.gate_up_proj"),
        _WITHOUT_MODEL,
    ),
    "glm5_next": ((r"\.(f_[ab]_proj)$", r".forget_gate.\1"),),
    "granitemoe": ((r"\.(input|output)_linear$", ".experts"),),
    "hy_v3": ((r"\.shared_mlp\.", ".shared_experts."),),
    "internvl": ((r"^lm_head$", "lm_head."),),  # SGLang would take the bare name for a part of the decoder
    "internvl_chat": (_WITHOUT_LANGUAGE_MODEL,),
    "kimi_k25": (_WITHOUT_LANGUAGE_MODEL,),
    "mimo_v2": (_MIMO_DRAFT,),
    "mimo_v2_flash": (_MIMO_DRAFT,),
    "minimax_m2": ((r"\.block_sparse_moe\.experts$", ".mlp.experts"),),
    "minimax_m3_vl": (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.gate_proj$", ".gate_up_proj"),
        (r"\.index_([qk]_proj)$", r".indexer.\1"),
        (r"\.mlp\.(fc[12])$", r".\1"),
    ),
    "mixtral": (_WITHOUT_MODEL,),
    "qwen2_5_vl": (_WITHOUT_MODEL,),
    "qwen3_next": ((r"^mtp(?=\.layers\.0\.self_attn\.)", "model"),),  # SGLang's draft model
    "qwen3_vl": (_WITHOUT_MODEL,),
    "qwen3_vl_moe": (_WITHOUT_MODEL,),
    "step3p5": (_STACKED_EXPERTS,),
    "step3p7": (_STACKED_EXPERTS,),
}
# transformers gives every module of these families' towers a name of its own.
_WHOLE_TOWER = dict.fromkeys(("kimi_k25", "minimax_m3_vl"), (r"re:.*(vision_tower|_projector)\.",))
# Under compressed-tensors, engines ask about the first expert's matrices, by one of these sets of names.
_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj", "0.w1", "0.w2", "0.w3")
# Under ModelOpt, SGLang takes an entry that ends with one of these to mean that module of every layer.
_TAKEN_FOR_ALL = (".q_a_proj", ".q_b_proj", ".kv_a_proj_with_mqa", ".kv_b_proj")


def names_of(key: str, model: Description) -> list[str]:
    """The names by which --keep-plain finds a key's module."""
    return _renamed([key.removesuffix(".weight")], _BY_FAMILY.get(model.family.model_type, ()))


def for_engines(modules: list[str], quantised: Iterable[str], model: Description, config: Config) -> list[str]:
    """The ignore list for these plain modules, in a model whose quantisation the config declares."""
    renames = [_MTP_HEAD, *_BY_FAMILY.get(model.family.model_type, ())]
    if model.arch.mtp_layers:  # SGLang's draft model
        renames.append((rf"^model\.layers\.{model.arch.layers}\.", "model.decoder."))
    whole = (_ONE_EXPERT.sub("", module) for module in modules)  # engines hold a layer's experts as one module
    engine_names = _renamed(_under_other_prefixes(whole, model.family), renames)
    experts = [name for name in engine_names if name.endswith(".experts")]
    taken = set(quantised)  # a draft model's name for a module can be the main model's for another
    names = modules + [name for name in engine_names if name not in taken]
    if method(config) == compressed_tensors.METHOD:
        names += [f"{name}.{matrix}" for name in experts for matrix in _FIRST_EXPERT]
        names += _WHOLE_TOWER.get(model.family.model_type, ())
    if modelopt.algorithm(config):
        if model.arch.mtp_layers:
            names.append(_DRAFT_HEAD)
        names += [f"*{name}" for name in experts]  # SGLang wants a whole match, and has its own prefixes
        names = _renamed(names, [(r"\.q_a_proj$", ".fused_qkv_a_proj_with_mqa")])
        names = [f"{name}*" if name.endswith(_TAKEN_FOR_ALL) else name for name in names]
    return list(dict.fromkeys(names))


def _under_other_prefixes(modules: Iterable[str], family: Family) -> Iterator[str]:
    """transformers renames some families' keys as it loads them, and compressed-tensors sees only the new names."""
    written, *others = map(_starts, family.prefixes)
    for module in modules:
        yield module
        parts = [part for part, start in enumerate(written) if start and module.startswith(start)]
        if parts:
            part = max(parts, key=lambda part: len(written[part]))
            yield from (other[part] + module.removeprefix(written[part]) for other in others)


def _starts(prefixes: Prefixes) -> list[str]:
    output = prefixes.fill(prefixes.output).removesuffix(".weight")
    return [prefixes.body, prefixes.tower, prefixes.projector, output]


def _renamed(modules: Iterable[str], renames: Renames) -> list[str]:
    """These names, and then the others. A rename also applies to what earlier ones gave."""
    names = dict.fromkeys(modules)
    for pattern, replacement in renames:
        rename = re.compile(pattern).sub
        names |= dict.fromkeys([rename(replacement, name) for name in names])
    return list(names)
