"""Choose which weights to quantise so that the serving engines can load them, and declare that."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.side_files import SideFiles
from reshard.containers.documents import json_bytes
from reshard.encodings import registry
from reshard.encodings.base import Encoding, method
from reshard.encodings.fp8 import BlockFp8
from reshard.errors import InputError, some
from reshard.families.family import Fused
from reshard.formats.format import Quantisation
from reshard.formats.hf import engine_limits, ignore_list, respelling, spelling
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.keys import entries, other_entries
from reshard.formats.hf.plain_weights import is_expert, leave, leave_matching, modules_of
from reshard.formats.hf.quantisation import blocks_straddle
from reshard.formats.hf.quantise_like import quantise_like
from reshard.model import Arch, module_of, weights

_INSTEAD = ("fp8", "nvfp4", "int4")  # what is offered for an engine that cannot load the --dtype given


class _Candidates(NamedTuple):
    """The weights that a --dtype quantises, unless an engine needs some of them plain."""

    model: Description  # in the spelling that quantised experts need
    entries: list[Entry]
    encodings: dict[str, Encoding]
    warnings: list[str]


def quantise(source: Checkpoint, dtype: str, keep_plain: Sequence[str], loader: str | None) -> Quantisation:
    @functools.cache
    def candidates(name: str) -> _Candidates:
        return _candidates(source.model, name, keep_plain)

    def remedy(engine: str) -> str:
        """The flags nearest to the user's with which this engine loads the model."""
        offers = [name for name in (dtype, *_INSTEAD) if name != registry.LIKE]
        for name in offers:
            with contextlib.suppress(InputError):  # this model cannot take that --dtype
                if _serves(candidates(name), registry.WRITABLE[name], engine):
                    return f"--dtype {name} --loader {engine}"
        return "--dtype bf16"

    if dtype == registry.LIKE:
        quantisation = quantise_like(source, keep_plain)
    else:
        quantisation = _declared(source.model, candidates(dtype), registry.WRITABLE[dtype], loader)
    limits = engine_limits.met(quantisation.model, quantisation.model.config, quantisation.encodings)
    misloads = [limit.misload(remedy(limit.engine)) for limit in limits if loader in (None, limit.engine)]
    return quantisation._replace(misloads=misloads)


def _serves(candidates: _Candidates, scheme: registry.Scheme, engine: str) -> bool:
    """Whether that engine loads this --dtype, once --loader names it."""
    best = respelling.best(candidates.model, candidates.encodings, scheme, engine)
    encodings = dict(best.encodings)
    for _, names in best.to_spare:
        leave(encodings, names, candidates.model)
    if not encodings:
        return False
    config = registry.quantised_like(candidates.model.config, {}) | dict(best.config)
    model = candidates.model._replace(config=config)
    failing = [limit.engine for limit in best.faults]
    failing += [misload.engine for misload in spelling.misloads(model, best.encodings)]
    return engine not in failing


def _candidates(model: Description, dtype: str, keep_plain: Sequence[str]) -> _Candidates:
    scheme = registry.WRITABLE[dtype]
    choices = scheme.of(model.family.model_type)
    usual = choices[0]
    stay_fused = usual.upright or _are_released_stacked(model, usual)
    renamed = model if stay_fused else _with_experts_apart(model)
    all_entries = list(entries(renamed.family, model.arch))
    encodings = _covered(model.arch, choices)
    warnings = leave_matching(encodings, all_entries, model, keep_plain)

    known = weights(model.arch)
    misfits = [name for name, encoding in encodings.items() if not encoding.fits(known[name].shape)]
    if scheme.aligned:
        misfits += _unaligned(model.arch, encodings, usual.block_rows)
    misfits += _straddled(all_entries, encodings)
    if plain := leave(encodings, misfits, model):
        warnings.append(
            f"{some(modules_of(all_entries, plain))} stayed plain: vLLM and SGLang need such matrices, and those that "
            f"they join them with, in whole blocks of {usual.title}."
        )
    _require_some(encodings, warnings)
    if not stay_fused:
        _require_experts_apart(model, all_entries, encodings, usual)
    return _Candidates(renamed, all_entries, encodings, warnings)


def _are_released_stacked(model: Description, usual: Encoding) -> bool:
    """Whether each of the experts' three matrices has an array of its own. Such releases stack block FP8 too."""
    gate = model.family.names.get("experts.gate")
    return isinstance(gate, Fused) and len(gate.parts) == 1 and isinstance(usual, BlockFp8)


def _covered(arch: Arch, choices: Sequence[Encoding]) -> dict[str, Encoding]:
    """Each weight that can be quantised, with the first of the encodings that is meant for it."""
    has_experts = bool(arch.moe_layers)
    encodings = {}
    for name, weight in weights(arch).items():
        if not weight.quantisable or weight.start is not None or weight.verbatim:
            continue
        for encoding in choices:
            if encoding.covers(weight, has_experts):
                encodings[name] = encoding
                break
    return encodings


def _unaligned(arch: Arch, names: Collection[str], block_rows: int) -> list[str]:
    """The matrices that end inside a block, though an engine joins another to them."""
    known = weights(arch)
    unaligned = []
    for name in names:
        weight = known[name]
        if not weight.fused or weight.ragged or weight.shape[0] % block_rows == 0:
            continue
        unaligned.append(name)
        if name.endswith(".up"):  # the matrix that follows has that width too, and could not be split among ranks
            unaligned.append(module_of(name) + "down")
    return unaligned


def _straddled(all_entries: list[Entry], encodings: Mapping[str, Encoding]) -> list[str]:
    """The matrices of one block that the family keeps in one array, where they would share a scale."""
    straddled: list[str] = []
    for entry in all_entries:
        encoding = encodings.get(entry.first_tensor)
        if encoding and entry.heights and blocks_straddle(entry, encoding):
            straddled += entry.members[0]
    return straddled


def _require_some(encodings: Collection[str], warnings: list[str]) -> None:
    if not encodings:
        advice = " ".join(warnings) or "Use another --dtype."
        raise InputError(f"No weight of this model would be quantised. {advice}")


def _require_experts_apart(
    model: Description, all_entries: list[Entry], encodings: Mapping[str, Encoding], usual: Encoding
) -> None:
    fused = [entry for entry in all_entries if entry.fused and not entry.heights]
    if not any(entry.first_tensor in encodings for entry in fused):
        return
    flags = "--keep-plain experts"
    if all(map(is_expert, encodings)):
        flags = f"--dtype nvfp4 {flags}"
    raise InputError(
        f"{model.family.model_type} stores its experts fused, and no published model shows them in {usual.title}. "
        f"Give {flags}, or --dtype like with a published model."
    )


def _declared(model: Description, candidates: _Candidates, scheme: registry.Scheme, loader: str | None) -> Quantisation:
    """The candidates in the spelling that serves best, with the config and the side files that say so."""
    best = respelling.best(model, candidates.encodings, scheme, loader)
    encodings = dict(best.encodings)
    warnings = list(candidates.warnings)
    for limit, names in best.to_spare:
        if spared := leave(encodings, names, model):
            warnings.append(f"{some(modules_of(candidates.entries, spared))} stayed plain: {limit.sentence}")
    _require_some(encodings, warnings)

    always_apart = method(best.config) in model.family.names_by_method  # even where the experts are plain
    if always_apart or any(map(is_expert, encodings)):
        written = candidates.model
        all_entries = candidates.entries
    else:
        written = model
        all_entries = list(entries(model.family, model.arch))

    matrices = {entry.first_tensor for entry in all_entries if len(entry.shape) == 2}
    plain = _tied_head(written) + modules_of(all_entries, matrices - encodings.keys())
    ignored = ignore_list.for_engines(plain, modules_of(all_entries, encodings), model, best.config)
    documents = {name: json_bytes(document) for name, document in best.first.side_files(ignored).items()}
    side_files = model.side_files.unvouched().vouched_by(SideFiles(made=documents))
    config = registry.quantised_like(model.config, {}) | best.first.to_config(ignored)
    return Quantisation(written._replace(config=config, side_files=side_files), encodings, warnings=warnings)


def _with_experts_apart(model: Description) -> Description:
    """Published quantised models give each expert keys of its own, where the family has such a spelling."""
    family = model.family
    if not isinstance(family.names.get("experts.down"), Fused):
        return model
    for names in family.other_names:
        if isinstance(names.get("experts.down"), str):
            experts = {name: key for name, key in names.items() if name.startswith("experts.")}
            family = dataclasses.replace(
                family, names={**family.names, **experts}, mtp_names={**family.mtp_names, **experts}
            )
            return model._replace(family=family)
    return model


def _tied_head(model: Description) -> list[str]:
    """It has no array, but is a module. Its key is the first other one that the embedding has."""
    if not model.arch.tied:
        return []
    head = next(entry for entry in other_entries(model.family, model.arch) if entry.members == [("embed",)])
    module = head.key.removesuffix(".weight")
    return [module.rpartition(".")[2]]
