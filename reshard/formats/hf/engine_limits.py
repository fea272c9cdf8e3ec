"""What transformers 5.27, vLLM 0.36 and SGLang 1.0 cannot load of a quantised model."""

import fnmatch
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.encodings import compressed_tensors, fp8, modelopt, mxfp4
from reshard.encodings.base import Config, Encoding, method
from reshard.engines import ENGINES, SGLANG, TRANSFORMERS, VLLM, Misload
from reshard.model import Arch, Shape, fused_with, weights

MODELOPT = "modelopt"


class EngineLimit(NamedTuple):
    """An engine fails on a model that meets all of these conditions. An empty one is always met."""

    engine: str
    what: str  # follows the engine's name in a sentence
    forms: tuple[type[Encoding], ...] = ()
    declared: str = ""  # the config's method, ModelOpt's algorithm, or compressed-tensors' strategy
    families: tuple[str, ...] = ()
    but_for: tuple[str, ...] = ()  # families
    weights: tuple[str, ...] = ()  # globs for the ends of logical names
    only_mtp: bool = False
    when: Callable[[Arch, Mapping[str, Encoding]], bool] | None = None
    matrices: Callable[[Shape, Encoding], bool] | None = None  # which of the weights are at fault
    silent: bool = False  # the engine gives no error
    spared: bool = False  # those weights are a small part of the model, so a --dtype leaves them plain
    in_releases: bool = False  # published models quantise those weights too, so only --loader spares them

    @property
    def sentence(self) -> str:
        return f"{ENGINES[self.engine]} {self.what}."

    def misload(self, flags: str) -> Misload:
        outcome = "would compute another model, with no error" if self.silent else "cannot load this output"
        sentence = f"{ENGINES[self.engine]} {self.what}, so it {outcome}. For it, give {flags}."
        return Misload(self.engine, self.silent, sentence)


def _has_plain_experts(arch: Arch, encodings: Mapping[str, Encoding]) -> bool:
    return any(f"layers.{layer}.experts.0.down" not in encodings for layer in arch.moe_layers)


def _has_plain_indexer(arch: Arch, encodings: Mapping[str, Encoding]) -> bool:
    return any(name.endswith(".indexer.q_proj") and name not in encodings for name in weights(arch))


def _has_mtp(arch: Arch, encodings: Mapping[str, Encoding]) -> bool:
    return arch.mtp_layers > 0


def _has_uneven_mamba(arch: Arch, encodings: Mapping[str, Encoding]) -> bool:
    """Whether a part of Mamba's input projection ends inside a block of FP8."""
    heads = arch.get("mamba.count")
    parts = (heads * arch.get("mamba.size"), arch.get("mamba.state_groups") * arch.get("mamba.state"), heads)
    return any(rows % fp8.BlockFp8().block_rows for rows in parts)


def _ends_inside_a_block(shape: Shape, encoding: Encoding) -> bool:
    """transformers takes a block's size to be the matrix's divided by the number of scales."""
    assert isinstance(encoding, fp8.BlockFp8)
    return any(size > block and size % block != 0 for size, block in zip(shape[-2:], encoding.block, strict=True))


_NVFP4 = (modelopt.Nvfp4, compressed_tensors.CompressedNvfp4)
_PACKED_FP4 = (compressed_tensors.CompressedMxfp4, compressed_tensors.CompressedNvfp4)
_FP4 = (modelopt.Nvfp4, *_PACKED_FP4)
_MXFP8 = (fp8.Mxfp8, fp8.ServedMxfp8, compressed_tensors.CompressedMxfp8)
_NOT_MODELOPT = (fp8.BlockFp8, *_MXFP8, *_PACKED_FP4, compressed_tensors.Int4)
_EXPERTS = ("experts.*",)
_QWEN4 = ("qwen4_exp", "qwen4_moe")
# SGLang's loaders for these raise on MXFP4 experts. The others skip the keys.
_STRICT_WITH_EXPERTS = (
    *("deepseek_v3", "ernie4_5_moe", "llama4"),
    *("mixtral", "olmoe", "qwen2_moe", "qwen3_next", "qwen3_vl_moe"),
)
_NO_MXFP4_EXPERTS = EngineLimit(
    SGLANG, "does not read this family's experts in MXFP4", (compressed_tensors.CompressedMxfp4,), weights=_EXPERTS
)
_PACKED_IN_K3 = EngineLimit(
    SGLANG, "reads this family's packed weights only as routed experts in MXFP4", families=("kimi_k3",), silent=True
)
_MXFP4_IN_K3 = _PACKED_IN_K3._replace(
    forms=(compressed_tensors.CompressedMxfp4,), weights=("mlp.*", "shared.*"), spared=True
)
_NOT_FOR_BEAM = EngineLimit(
    SGLANG, "takes a quantised Beam only as FP8 by channel, or as calibrated NVFP4", families=("beam",)
)
_NAMELESS_HEAD = EngineLimit(
    VLLM, "takes this family's output layer for quantised, whatever the ignore list says", families=("exaone_moe",)
)
_PLAIN_EXPERTS = EngineLimit(
    SGLANG, "takes all of this family's experts for MXFP4", (mxfp4.Mxfp4,), when=_has_plain_experts, silent=True
)
_FUSED_ON_LOADING = EngineLimit(
    TRANSFORMERS,
    "cannot decode experts in this form of compressed-tensors",
    declared=compressed_tensors.METHOD,
    but_for=("llama4",),
    weights=_EXPERTS,
)
_NOT_FOR_V4 = EngineLimit(SGLANG, "does not read DeepSeek-V4 in this form", families=("deepseek_v4",))
_JOINED_ON_LOADING = EngineLimit(
    TRANSFORMERS, "cannot join this family's plain tensors where compressed-tensors packs any weight"
)

LIMITS = (
    EngineLimit(TRANSFORMERS, "does not read ModelOpt's quantisations", declared=MODELOPT),
    EngineLimit(TRANSFORMERS, "does not find MXFP8's scales under weight_scale", (fp8.ServedMxfp8,), silent=True),
    EngineLimit(
        TRANSFORMERS,
        "on a device without FP8 misreads matrices that end inside a block",
        (fp8.BlockFp8,),
        declared="fp8",
        matrices=_ends_inside_a_block,
        spared=True,
        in_releases=True,
    ),
    _FUSED_ON_LOADING._replace(forms=(compressed_tensors.CompressedMxfp8,)),
    _FUSED_ON_LOADING._replace(forms=(fp8.ScaledFp8,), declared="block"),
    _FUSED_ON_LOADING._replace(forms=(compressed_tensors.CompressedNvfp4,), silent=True),
    EngineLimit(
        TRANSFORMERS,
        "takes every layer's experts for packed where compressed-tensors packs any weight",
        (compressed_tensors.Int4, *_PACKED_FP4),
        but_for=("gemma4", "granitemoe", "llama4", "muse_spark"),
        when=_has_plain_experts,
    ),
    _JOINED_ON_LOADING._replace(forms=(compressed_tensors.Int4, *_PACKED_FP4), families=("glm5_next", *_QWEN4)),
    _JOINED_ON_LOADING._replace(forms=(compressed_tensors.Int4,), families=("minimax_m3_vl",)),
    _NOT_FOR_V4._replace(engine=TRANSFORMERS, declared=compressed_tensors.METHOD),
    _NOT_FOR_V4._replace(engine=VLLM, forms=(*_NVFP4, *_MXFP8)),
    EngineLimit(
        VLLM,
        "takes this family's indexer and kv_b_proj only plain under block FP8",
        (fp8.BlockFp8,),
        families=("glm5_next",),
        weights=("indexer.*", "attn.kv_up"),
        spared=True,
    ),
    EngineLimit(VLLM, "does not find MXFP8's scales under weight_scale_inv", (fp8.Mxfp8,), but_for=("minimax_m3_vl",)),
    EngineLimit(VLLM, "takes the indexer's keys only plain or in FP8", _FP4, weights=("indexer.k",), spared=True),
    EngineLimit(VLLM, "does not find this family's block FP8 scales", (fp8.BlockFp8,), families=("minimax_m3_vl",)),
    EngineLimit(
        VLLM,
        "joins this family's queries, keys and values with the indexer's, which are plain",
        families=("minimax_m3_vl",),
        weights=("attn.q",),
        when=_has_plain_indexer,
        silent=True,
        spared=True,
    ),
    EngineLimit(
        VLLM,
        "takes this family's queries, keys and values only plain under ModelOpt's NVFP4",
        (modelopt.Nvfp4,),
        families=_QWEN4,
        weights=("attn.q",),
        spared=True,
    ),
    EngineLimit(
        VLLM,
        "takes the output layer of this family's MTP draft for quantised, whatever the ignore list says",
        (modelopt.Nvfp4,),
        families=("hy_v3",),
        when=_has_mtp,
    ),
    EngineLimit(
        VLLM,
        "takes the attention's output projection in this family's MTP layers for plain, and skips its scales",
        families=("mimo_v2_flash", "mimo_v2"),
        weights=("attn.out",),
        only_mtp=True,
        silent=True,
        spared=True,
    ),
    _NAMELESS_HEAD._replace(forms=(modelopt.Nvfp4,)),
    _NAMELESS_HEAD._replace(forms=(fp8.ServedMxfp8,), silent=True),
    _PLAIN_EXPERTS._replace(engine=VLLM, silent=False),
    _PLAIN_EXPERTS,
    EngineLimit(
        SGLANG,
        "skips this family's scales unless compressed-tensors declares them",
        (fp8.BlockFp8, fp8.Mxfp8, fp8.ServedMxfp8),
        families=("llama", "mistral"),
        silent=True,
    ),
    EngineLimit(
        SGLANG,
        "does not read experts in compressed-tensors' MXFP8",
        (compressed_tensors.CompressedMxfp8,),
        compressed_tensors.METHOD,
        weights=_EXPERTS,
    ),
    _NO_MXFP4_EXPERTS._replace(families=_STRICT_WITH_EXPERTS),
    _NO_MXFP4_EXPERTS._replace(but_for=(*_STRICT_WITH_EXPERTS, "granitemoe", "kimi_k3"), silent=True),
    _PACKED_IN_K3._replace(forms=(compressed_tensors.Int4, compressed_tensors.CompressedNvfp4)),
    _MXFP4_IN_K3,
    _MXFP4_IN_K3._replace(engine=VLLM, what="takes only this family's routed experts in MXFP4", silent=False),
    _NOT_FOR_BEAM._replace(forms=_NOT_MODELOPT),
    _NOT_FOR_BEAM._replace(declared="block"),
    _NOT_FOR_BEAM._replace(declared=modelopt.WEIGHTS_ONLY),
    EngineLimit(
        TRANSFORMERS,
        "skips the scales of this family's stacked experts where it decodes them, as on a CPU",
        (fp8.BlockFp8,),
        families=("step3p7",),
        weights=_EXPERTS,
        silent=True,
    ),
    EngineLimit(
        SGLANG,
        "reads this family's experts only stacked, which they are in block FP8 alone",
        (compressed_tensors.Int4, *_FP4, *_MXFP8),
        families=("step3p5", "step3p7"),
        weights=_EXPERTS,
    ),
    EngineLimit(
        SGLANG,
        "takes only Muse Spark's experts quantised, in ModelOpt's NVFP4",
        families=("muse_spark",),
        weights=("attn.*", "mlp.*", "shared.*"),
    ),
    EngineLimit(
        SGLANG,
        "runs this family through transformers' modules, where it has no compressed-tensors",
        declared=compressed_tensors.METHOD,
        families=("internvl",),
    ),
    _NOT_FOR_V4._replace(forms=(compressed_tensors.Int4, *_NVFP4)),
    _NOT_FOR_V4._replace(forms=_MXFP8, silent=True),
    EngineLimit(SGLANG, "cannot generate with 4-bit floats in kv_b_proj", _FP4, weights=("attn.kv_up",), spared=True),
    EngineLimit(
        SGLANG,
        "cannot build this family's shared experts from packed floats",
        _PACKED_FP4,
        families=("glm4_moe", "glm4_moe_lite"),
        weights=("shared.up",),
        spared=True,
    ),
    EngineLimit(
        SGLANG,
        "mislays a scale of NVFP4 as it joins this family's down projections",
        _NVFP4,
        families=("glm4_moe_lite", "glm5_next"),
        weights=("attn.q_down",),
        silent=True,
        spared=True,
    ),
    EngineLimit(
        SGLANG,
        "reorders the rows of this family's queries and keys, and not their scales",
        (*_FP4, *_MXFP8),
        families=("llama4",),
        weights=("attn.q", "attn.k"),
        silent=True,
        spared=True,
    ),
    EngineLimit(
        SGLANG,
        "needs each part of Mamba's input projection in whole blocks of FP8",
        (fp8.BlockFp8,),
        families=("nemotron_h",),
        weights=("mamba.in",),
        when=_has_uneven_mamba,
        spared=True,
    ),
    EngineLimit(
        SGLANG,
        "takes this family's queries, keys and values only plain under ModelOpt's NVFP4",
        (modelopt.Nvfp4,),
        families=("qwen3_next",),
        weights=("attn.q",),
        spared=True,
    ),
    EngineLimit(
        SGLANG,
        "drafts with this family's MTP layers only if they are plain under ModelOpt's NVFP4",
        (modelopt.Nvfp4,),
        families=(
            *("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe", "glm4_moe_lite"),
            *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
            *_QWEN4,
        ),
        only_mtp=True,
        spared=True,
    ),
)

# Matrices that an engine joins in one family only.
_JOINED = {"beam": ("attn.q", "attn.k", "attn.v", "attn.gate")}


def met(model: Description, config: Config, encodings: Mapping[str, Encoding]) -> dict[EngineLimit, list[str]]:
    """The limits that a model meets if this config declares these encodings, each with the weights at fault."""
    family = model.family.model_type
    declared = _declared(config)
    forms = set(map(type, encodings.values()))
    at_fault = {}
    for limit in LIMITS:
        if family in limit.but_for:
            continue
        if limit.families and family not in limit.families:
            continue
        if limit.declared and limit.declared not in declared:
            continue
        if limit.forms and forms.isdisjoint(limit.forms):
            continue
        if limit.when and not limit.when(model.arch, encodings):
            continue
        if names := _at_fault(limit, model, encodings):
            at_fault[limit] = names
    return at_fault


def _declared(config: Config) -> list[object]:
    if algorithm := modelopt.algorithm(config):
        return [MODELOPT, algorithm]
    return [method(config), *(scheme.get("strategy") for _, scheme in compressed_tensors.schemes(config))]


def _at_fault(limit: EngineLimit, model: Description, encodings: Mapping[str, Encoding]) -> list[str]:
    names = [name for name, kind in encodings.items() if not limit.forms or type(kind) in limit.forms]
    if limit.only_mtp:
        mtp = tuple(f"layers.{number}." for number in range(model.arch.layers, len(model.arch.stack)))
        names = [name for name in names if name.startswith(mtp)]
    if limit.weights:
        pattern = re.compile("|".join(fnmatch.translate(f"*.{glob}") for glob in limit.weights))
        names = list(filter(pattern.match, names))
    if limit.matrices:
        known = weights(model.arch)
        names = [name for name in names if name in known and limit.matrices(known[name].shape, encodings[name])]
    return names


def joined_with(model: Description, name: str) -> list[str]:
    """The matrices that an engine holds as one with this one, itself included."""
    joined = _JOINED.get(model.family.model_type, ())
    for ending in joined:
        if name.endswith(f".{ending}"):
            return [name.removesuffix(ending) + other for other in joined]
    return fused_with(model.arch, name)
