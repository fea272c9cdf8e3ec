"""What transformers 5.27, vLLM 0.36 and SGLang 1.0 cannot load of a quantised model."""

import fnmatch
import re
from collections.abc import Mapping
from typing import NamedTuple

from reshard.encodings import compressed_tensors, fp8, modelopt
from reshard.encodings.base import Config, Encoding, method
from reshard.engines import ENGINES, SGLANG, TRANSFORMERS, VLLM, Misload
from reshard.formats.checkpoint import Description
from reshard.model import fused_with

MODELOPT = "modelopt"


class Limit(NamedTuple):
    """An engine fails on a model that meets all of these conditions. An empty one is always met."""

    engine: str
    what: str  # follows the engine's name in a sentence
    forms: tuple[type[Encoding], ...] = ()
    declared: str = ""  # the config's method, ModelOpt's algorithm, or compressed-tensors' strategy
    families: tuple[str, ...] = ()
    but_for: tuple[str, ...] = ()  # families
    weights: tuple[str, ...] = ()  # globs for the ends of logical names
    only_mtp: bool = False
    silent: bool = False  # the engine gives no error
    spared: bool = False  # those weights are a small part of the model, so a --dtype leaves them plain

    @property
    def sentence(self) -> str:
        return f"{ENGINES[self.engine]} {self.what}."

    def misload(self, flags: str) -> Misload:
        outcome = "would compute another model, with no error" if self.silent else "would stop with an error"
        sentence = f"{ENGINES[self.engine]} {self.what}, so it {outcome}. For it, give {flags}."
        return Misload(self.engine, self.silent, sentence)


_NVFP4 = (modelopt.Nvfp4, compressed_tensors.Nvfp4)
_FP4 = (*_NVFP4, compressed_tensors.Mxfp4)
_MXFP8 = (fp8.Mxfp8, fp8.ServedMxfp8, compressed_tensors.Mxfp8)
_NOT_MODELOPT = (fp8.BlockFp8, *_MXFP8, compressed_tensors.Int4, compressed_tensors.Mxfp4, compressed_tensors.Nvfp4)
_EXPERTS = ("experts.*",)
# SGLang's loaders for these raise on an expert's key that they do not know. The others skip it.
_STRICT_WITH_EXPERTS = ("deepseek_v3", "ernie4_5_moe", "glm4_moe", "qwen2_moe", "qwen3_next")
_NO_MXFP4_EXPERTS = Limit(
    SGLANG, "does not read this family's experts in MXFP4", (compressed_tensors.Mxfp4,), weights=_EXPERTS
)
_NOT_FOR_BEAM = Limit(
    SGLANG, "takes a quantised Beam only as FP8 by channel, or as calibrated NVFP4", families=("beam",)
)

LIMITS = (
    Limit(TRANSFORMERS, "does not read ModelOpt's quantisations", declared=MODELOPT),
    Limit(TRANSFORMERS, "does not find MXFP8's scales under weight_scale", (fp8.ServedMxfp8,), silent=True),
    Limit(VLLM, "does not find MXFP8's scales under weight_scale_inv", (fp8.Mxfp8,), but_for=("minimax_m3_vl",)),
    Limit(
        VLLM,
        "cannot leave this family's output layer plain under ModelOpt",
        (modelopt.Nvfp4,),
        families=("exaone_moe",),
    ),
    Limit(VLLM, "takes the indexer's keys only plain or in FP8", _FP4, weights=("indexer.k",), spared=True),
    Limit(
        SGLANG,
        "skips this family's scales unless compressed-tensors declares them",
        (fp8.BlockFp8, fp8.Mxfp8, fp8.ServedMxfp8),
        families=("llama", "mistral"),
        silent=True,
    ),
    Limit(
        SGLANG,
        "does not read experts in compressed-tensors' MXFP8",
        (compressed_tensors.Mxfp8,),
        compressed_tensors.METHOD,
        weights=_EXPERTS,
    ),
    _NO_MXFP4_EXPERTS._replace(families=_STRICT_WITH_EXPERTS),
    _NO_MXFP4_EXPERTS._replace(but_for=(*_STRICT_WITH_EXPERTS, "granitemoe"), silent=True),
    _NOT_FOR_BEAM._replace(forms=_NOT_MODELOPT),
    _NOT_FOR_BEAM._replace(declared="block"),
    _NOT_FOR_BEAM._replace(declared=modelopt.WEIGHTS_ONLY),
    Limit(SGLANG, "takes a quantised Muse Spark only as ModelOpt's NVFP4", _NOT_MODELOPT, families=("muse_spark",)),
    Limit(SGLANG, "takes 4-bit codes in kv_b_proj for values", _FP4, weights=("attn.kv_up",), silent=True, spared=True),
    Limit(
        SGLANG,
        "loses a scale of NVFP4 as it joins this family's down projections",
        _NVFP4,
        families=("glm4_moe_lite",),
        weights=("attn.q_down",),
        silent=True,
        spared=True,
    ),
    Limit(
        SGLANG,
        "reorders the rows of this family's queries and keys, and not their scales",
        (*_FP4, *_MXFP8),
        families=("llama4",),
        weights=("attn.q", "attn.k"),
        silent=True,
        spared=True,
    ),
    Limit(
        SGLANG,
        "takes this family's queries, keys and values only plain under ModelOpt's NVFP4",
        (modelopt.Nvfp4,),
        families=("qwen3_next",),
        weights=("attn.q",),
        spared=True,
    ),
    Limit(
        SGLANG,
        "drafts with this family's MTP layers only if they are plain under ModelOpt's NVFP4",
        (modelopt.Nvfp4,),
        families=(
            *("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe", "glm4_moe_lite"),
            *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        ),
        only_mtp=True,
        spared=True,
    ),
)

# Matrices that an engine joins in one family only.
_JOINED = {"beam": ("attn.q", "attn.k", "attn.v", "attn.gate")}


def met(model: Description, config: Config, encodings: Mapping[str, Encoding]) -> dict[Limit, list[str]]:
    """The limits that a model meets if this config declares these encodings, each with the weights at fault."""
    family = model.family.model_type
    declared = _declared(config)
    forms = set(map(type, encodings.values()))
    found = {}
    for limit in LIMITS:
        if family in limit.but_for or (limit.families and family not in limit.families):
            continue
        if (limit.declared and limit.declared not in declared) or (limit.forms and forms.isdisjoint(limit.forms)):
            continue
        if names := _at_fault(limit, model, encodings):
            found[limit] = names
    return found


def _declared(config: Config) -> list[object]:
    if algorithm := modelopt.algorithm(config):
        return [MODELOPT, algorithm]
    return [method(config), *(weights.get("strategy") for _, weights in compressed_tensors.schemes(config))]


def _at_fault(limit: Limit, model: Description, encodings: Mapping[str, Encoding]) -> list[str]:
    names = [name for name, kind in encodings.items() if not limit.forms or type(kind) in limit.forms]
    if limit.only_mtp:
        mtp = tuple(f"layers.{number}." for number in range(model.arch.layers, len(model.arch.stack)))
        names = [name for name in names if name.startswith(mtp)]
    if limit.weights:
        pattern = re.compile("|".join(fnmatch.translate(f"*.{glob}") for glob in limit.weights))
        names = list(filter(pattern.match, names))
    return names


def joined_with(model: Description, name: str) -> list[str]:
    """The matrices that an engine holds as one with this one, itself included."""
    joined = _JOINED.get(model.family.model_type, ())
    for ending in joined:
        if name.endswith(f".{ending}"):
            return [name.removesuffix(ending) + other for other in joined]
    return fused_with(model.arch, name)
