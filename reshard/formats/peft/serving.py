"""Choose the spelling of an adapter for --loader, and say what of it vLLM or SGLang would not apply."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.engines import ENGINES, SGLANG, TRANSFORMERS, VLLM, Misload
from reshard.errors import some
from reshard.families.renames import renamed
from reshard.formats.peft.served import SERVED, TABLES, AdapterSupport, Modules
from reshard.formats.peft.spelling import Adapted, Spelling, module_of

Adapter = Mapping[str, Adapted]  # by the parameter's name in transformers
_TABLES_FLAG = "--enable-lora-embedding-modules"
_SKIPPED_BY_VLLM = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")
_CLASSIFIER = (".score.weight", ".score.bias")
# SGLang stacks these, and finds the others by the first.
_STACKS = (
    ("attn.q", "attn.k", "attn.v"),
    ("attn.q_down", "attn.kv_down"),
    ("mlp.gate", "mlp.up"),
    ("shared.gate", "shared.up"),
)
_NEEDED_BESIDE = {"attn.q": "attn.v", "attn.q_down": "attn.kv_down"}  # the rest it fills with zeros


class _Fault(NamedTuple):
    silent: bool
    clause: str  # follows "vLLM would"


def spelling_for(base: Description, loader: str | None) -> Spelling:
    served = SERVED[base.family.model_type]
    expert_renames = {**served.vllm_renames, **served.expert_renames}
    if loader == TRANSFORMERS:
        return Spelling()
    if loader == VLLM:
        return Spelling(not served.vllm_fuses_experts, expert_renames, served.vllm_renames)
    if loader == SGLANG:
        return Spelling(True, expert_renames)
    return Spelling(served.peft_joins_experts, expert_renames, states_joined_rank=not served.peft_doubles_rank)


def misloads(
    base: Description, adapter: Adapter, whole: Sequence[str], loader: str | None, from_peft: bool
) -> list[Misload]:
    """`whole` has the keys of the tensors that are no factors. `from_peft` says that the source is PEFT's too."""
    failures = []
    for engine, find in ((VLLM, _vllm_faults), (SGLANG, _sglang_faults)):
        faults = list(find(base, adapter, whole, loader))
        if not faults:
            continue
        remedy = f"For {ENGINES[engine]}, give --loader {engine}."
        curable = not any(find(base, adapter, whole, engine))
        if not curable:
            remedy = f"For {ENGINES[engine]}, merge the adapter, with --to hf."
        errors = [fault for fault in faults if not fault.silent]  # after one of these, nothing is computed
        clauses = ", and ".join(fault.clause for fault in errors or faults)
        # The user's own PEFT adapter fails there just as its copy does, so a copy that no spelling helps needs no flag.
        needs_flag = not errors and (curable or not from_peft)
        failures.append(Misload(engine, needs_flag, f"{ENGINES[engine]} would {clauses}. {remedy}"))
    return failures


def advice(adapter: Adapter, loader: str | None) -> list[str]:
    if loader == VLLM and _tables(adapter):
        return [f"Start vLLM with {_TABLES_FLAG}, or it skips the factors of {some(_tables(adapter))}."]
    return []


def kind_of(adapted: Adapted) -> str:
    """Its logical name, without the numbers of its layer and its expert."""
    name = re.sub(r"^layers\.\d+\.", "", adapted.entry.first_tensor)
    return re.sub(r"^experts\.\d+\.", "experts.", name)


def _tables(adapter: Adapter) -> list[str]:
    return [key for key, adapted in adapter.items() if re.fullmatch(TABLES, kind_of(adapted))]


def _fault(silent: bool, what: str, keys: Sequence[str]) -> Iterator[_Fault]:
    if keys and silent:
        yield _Fault(True, f"go on without {what} {some(keys, 2)}")
    elif keys:
        yield _Fault(False, f"stop at {what} {some(keys, 2)}")


def _module_faults(adapter: Adapter, modules: Modules) -> Iterator[_Fault]:
    errors = [key for key, adapted in adapter.items() if modules.is_error(kind_of(adapted))]
    yield from _fault(False, "the factors of", errors)
    others = [key for key, adapted in adapter.items() if not modules.is_applied(kind_of(adapted))]
    if others:
        yield _Fault(True, f"give no error, but is not known to apply the factors of {some(others, 2)} rightly")

    # Both engines adapt both projections of a layer's experts, or neither.
    experts = [key for key, adapted in adapter.items() if adapted.is_experts]
    counts = Counter(map(module_of, experts))
    alone = [key for key in experts if counts[module_of(key)] == 1]
    yield from _fault(True, "the factors of experts that are adapted only in", alone)


def _vllm_faults(base: Description, adapter: Adapter, whole: Sequence[str], loader: str | None) -> Iterator[_Fault]:
    served = SERVED[base.family.model_type]
    spelling = spelling_for(base, loader)
    yield from _module_faults(adapter, served.vllm)
    if loader != VLLM:
        yield from _fault(True, "the factors of", _tables(adapter))
        yield from _fault(True, "the factors that it has other names for:", _renamed_in_vllm(adapter, spelling, served))
    if not spelling.by_expert and not served.vllm_fuses_experts:
        # It does not notice those that are under another name.
        fused = [key for key in adapter if adapter[key].is_experts and renamed(key, served.vllm_renames) == key]
        yield from _fault(False, "the fused factors of", fused)
    yield from _fault(True, "the whole tensor", [key for key in whole if key.endswith(_SKIPPED_BY_VLLM)])
    others = [key for key in whole if not key.endswith((*_SKIPPED_BY_VLLM, *_CLASSIFIER))]
    yield from _fault(False, "the whole tensor", others)


def _renamed_in_vllm(adapter: Adapter, spelling: Spelling, served: AdapterSupport) -> list[str]:
    """Factors by expert have vLLM's names in every spelling."""
    keys = [key for key, adapted in adapter.items() if not spelling.splits(adapted)]
    return [key for key in keys if renamed(key, served.vllm_renames) != key]


def _sglang_faults(base: Description, adapter: Adapter, whole: Sequence[str], loader: str | None) -> Iterator[_Fault]:
    served = SERVED[base.family.model_type]
    spelling = spelling_for(base, loader)
    yield from _module_faults(adapter, served.sglang)
    yield from _fault(True, "the whole tensor", whole)
    yield from _stack_faults(adapter)
    experts = {key: adapted for key, adapted in adapter.items() if adapted.is_experts}
    if not spelling.by_expert:
        yield from _fault(True, "the fused factors of", list(experts))
    if served.interleaves_experts and not all(adapted.shares_a for adapted in experts.values()):
        yield _Fault(True, "mix the experts' gate and up factors, which were trained apart")

    # It reads neither rank_pattern nor alpha_pattern. A rank shows in a shape, and an alpha does not.
    usual = spelling.usual_strength(adapter)
    strengths = {key: spelling.strength(adapted) for key, adapted in adapter.items() if _is_read(adapted, spelling)}
    yield from _fault(False, "the other rank of", [key for key in strengths if strengths[key].rank != usual.rank])
    yield from _fault(True, "the other alpha of", [key for key in strengths if strengths[key].alpha != usual.alpha])


def _is_read(adapted: Adapted, spelling: Spelling) -> bool:
    """SGLang does not read target_parameters, and skips what only that names."""
    return adapted.is_linear or spelling.splits(adapted)


def _stack_faults(adapter: Adapter) -> Iterator[_Fault]:
    names = {adapted.entry.first_tensor for adapted in adapter.values()}
    orphans = []
    incomplete = []
    for key, adapted in adapter.items():
        kind = kind_of(adapted)
        layer = adapted.entry.first_tensor.removesuffix(kind)
        if any(kind in others and layer + first not in names for first, *others in _STACKS):
            orphans.append(key)
        if kind in _NEEDED_BESIDE and layer + _NEEDED_BESIDE[kind] not in names:
            incomplete.append(key)
    yield from _fault(True, "the factors that lack their query's or gate's beside them:", orphans)
    yield from _fault(False, "the lack of factors for the values beside those of", incomplete)
