"""Choose which weights to quantise so that the serving engines can load them, and declare that."""

import contextlib
import dataclasses
import fnmatch
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.side_files import SideFiles
from reshard.config import QUANTISATION, ModelConfig
from reshard.containers.documents import json_bytes
from reshard.containers.unpickle import fields
from reshard.edits.renumbering import with_lists_renumbered, with_tensors_renumbered
from reshard.encodings import registry
from reshard.encodings.base import Encoding, method, settings
from reshard.encodings.modelopt import SIDE_FILE
from reshard.errors import InputError, some
from reshard.families.family import Fused
from reshard.formats.format import Quantisation
from reshard.formats.hf import engine_limits, ignore_list, respelling, spelling
from reshard.formats.hf.files import read_arrays
from reshard.formats.hf.keys import Entry, as_spelt, entries, other_entries
from reshard.formats.hf.read import FORMAT, oriented
from reshard.model import Shape, matrix, module_of, weights
from reshard.ops.base import Literal, Op
from reshard.storage.parallel import for_each

NEAR = 1 << 16  # activation scales this close together are fetched by one request
_INSTEAD = ("fp8", "nvfp4", "int4")  # what is offered for an engine that cannot load the --dtype given


class _Selection(NamedTuple):
    """The weights that a --dtype quantises."""

    model: Description  # in the spelling that quantised experts need
    held: list[Entry]
    chosen: dict[str, Encoding]
    warnings: list[str]


def quantise(source: Checkpoint, dtype: str, keep_plain: Sequence[str], loader: str | None) -> Quantisation:
    @functools.cache
    def select(name: str) -> _Selection:
        return _select(source.model, name, keep_plain)

    def remedy(engine: str) -> str:
        """The flags nearest to the user's with which this engine loads the model."""
        for name in _INSTEAD if dtype == registry.LIKE else (dtype, *_INSTEAD):
            with contextlib.suppress(InputError):  # this model cannot take that --dtype
                if _serves(select(name), registry.WRITABLE[name], engine):
                    return f"--dtype {name} --loader {engine}"
        return "--dtype bf16"

    if dtype == registry.LIKE:
        made = _like(source, keep_plain)
    else:
        made = _named(source.model, select(dtype), registry.WRITABLE[dtype], loader)
    faults = engine_limits.met(made.model, made.model.config, made.encodings)
    misloads = [fault.misload(remedy(fault.engine)) for fault in faults if loader in (None, fault.engine)]
    return made._replace(misloads=misloads)


def _serves(selection: _Selection, scheme: registry.Scheme, engine: str) -> bool:
    best = respelling.best(selection.model, selection.chosen, scheme, engine)
    model = selection.model._replace(config=registry.quantised_like(selection.model.config, {}) | dict(best.config))
    failing = [fault.engine for fault in best.faults]
    failing += [misload.engine for misload in spelling.misloads(model, best.encodings)]
    return engine not in failing


def _select(model: Description, dtype: str, keep_plain: Sequence[str]) -> _Selection:
    arch = model.arch
    scheme = registry.WRITABLE[dtype]
    kinds = scheme.of(model.family.model_type)
    routed = bool(arch.moe_layers)
    spelt = model if kinds[0].upright else _one_by_one(model)
    held = list(entries(spelt.family, arch))
    chosen = {
        name: kind
        for name, weight in weights(arch).items()
        if weight.quantisable and weight.start is None and not weight.verbatim
        for kind in itertools.islice((kind for kind in kinds if kind.covers(weight, routed)), 1)
    }
    warnings = _leave_matching(chosen, held, model, keep_plain)
    shapes = weights(arch)
    misfits = [name for name, kind in chosen.items() if not kind.fits(shapes[name].shape)]
    if scheme.aligned:
        parts = (shapes[name] for name in chosen if shapes[name].fused and not shapes[name].ragged)
        uneven = [part.name for part in parts if part.shape[0] % kinds[0].block_rows]
        # The matrix that follows an MLP's has that width too, and could not be split among ranks either.
        misfits += uneven + [module_of(name) + "down" for name in uneven if name.endswith(".up")]
    if left := _leave(chosen, misfits, model):
        warnings.append(
            f"{some(_modules(held, left))} stayed plain: vLLM and SGLang need such matrices, and those that they join "
            f"them with, in whole blocks of {kinds[0].title}."
        )
    _require_some(chosen, warnings)
    if not kinds[0].upright and any(e.fused and not e.stored and e.members[0][0] in chosen for e in held):
        only_experts = all(".experts." in name for name in chosen)
        flags = "--dtype nvfp4 --keep-plain experts" if only_experts else "--keep-plain experts"
        raise InputError(
            f"{model.family.model_type} stores its experts fused, and has no {kinds[0].title} release to follow. "
            f"Give {flags}, or --dtype like with a release."
        )
    return _Selection(spelt, held, chosen, warnings)


def _require_some(chosen: Collection[str], warnings: list[str]) -> None:
    if not chosen:
        raise InputError(f"No weight of this model would be quantised. {' '.join(warnings) or 'Use another --dtype.'}")


def _named(model: Description, selection: _Selection, scheme: registry.Scheme, loader: str | None) -> Quantisation:
    spelt = selection.model
    held = selection.held
    warnings = list(selection.warnings)
    best = respelling.best(model, selection.chosen, scheme, loader)
    chosen = dict(best.encodings)
    for limit, names in best.to_spare:
        if left := _leave(chosen, names, model):
            warnings.append(f"{some(_modules(held, left))} stayed plain: {limit.sentence}")
    _require_some(chosen, warnings)
    by_expert = method(best.config) in model.family.names_by_method  # even where they are plain
    if not by_expert and not any(".experts." in name for name in chosen):
        spelt = model
        held = list(entries(model.family, model.arch))
    plain = _tied_head(spelt) + _modules(held, {e.members[0][0] for e in held if len(e.shape) == 2} - chosen.keys())
    plain = ignore_list.for_engines(plain, _modules(held, chosen), model, best.config)
    documents = SideFiles(made={name: json_bytes(value) for name, value in best.first.side_files(plain).items()})
    config = registry.quantised_like(model.config, {}) | best.first.to_config(plain)
    files = model.side_files.unvouched().vouched_by(documents)
    return Quantisation(spelt._replace(config=config, side_files=files), chosen, warnings=warnings)


def _like(source: Checkpoint, keep_plain: Sequence[str]) -> Quantisation:
    like = source.like() if source.like else None
    if like is None or like.format != FORMAT:
        raise InputError("--dtype like follows the headers of --like. Give that a Hugging Face model with its weights.")
    model = source.model
    arrays = read_arrays(like.store, like.files)
    family = as_spelt(oriented(like.model, arrays), like.model.arch, lambda: arrays, always=True)
    like = _with_layers_of(source, like)
    held = list(entries(family, model.arch))
    known = weights(model.arch)
    chosen = {name: kind for name, kind in like.quantised.items() if name in known}
    before = {*chosen}
    warnings = _leave_matching(chosen, held, model, keep_plain)
    absent = {name for name, w in known.items() if len(w.shape) == 2 and name not in like.tensors}
    config = registry.quantised_like(model.config, like.model.config)
    files = like.model.side_files
    if before and (more := _modules(held, before - chosen.keys() | absent)):
        more = ignore_list.for_engines(more, _modules(held, chosen), model, config)
        config, files = _ignoring(config, files, more)
    gone = tuple(f"{module}." for module in _modules(held, before - chosen.keys()))
    scales = _read(like, [name for name in like.activation_scales if not name.startswith(gone)])
    if scales:
        warnings.append(
            f"The {len(scales)} activation scales are those of {like.store.url}, which were calibrated on its weights "
            "and not on these. Calibrate again if the model has changed much."
        )
    dtypes = {
        name: like.tensors[name].dtype for name in known if name in like.tensors and not like.tensors[name].encoding
    }
    model = model._replace(family=family, config=config, side_files=model.side_files.unvouched().vouched_by(files))
    return Quantisation(model, chosen, dtypes, scales, warnings)


def _with_layers_of(source: Checkpoint, release: Checkpoint) -> Checkpoint:
    """The release with only the layers that the source has, under the numbers that they have there."""
    if chosen := source.edits.get("layers"):
        numbers = {old: new for new, old in enumerate(chosen)}
        return with_tensors_renumbered(with_lists_renumbered(release, numbers), numbers)
    count = len(source.model.arch.stack)
    if count < len(release.model.arch.stack):  # the source lacks its MTP layers
        return with_tensors_renumbered(release, {number: number for number in range(count)})
    return release


def _one_by_one(model: Description) -> Description:
    """Quantised releases give each expert keys of its own, where the family has such a spelling."""
    family = model.family
    apart = next((names for names in family.other_names if isinstance(names.get("experts.down"), str)), None)
    if not apart or not isinstance(family.names.get("experts.down"), Fused):
        return model
    experts = {name: key for name, key in apart.items() if name.startswith("experts.")}
    names = {"names": {**family.names, **experts}, "mtp_names": {**family.mtp_names, **experts}}
    return model._replace(family=dataclasses.replace(family, **names))  # type: ignore[arg-type]


def _leave_matching(
    chosen: dict[str, Encoding], held: list[Entry], model: Description, patterns: Sequence[str]
) -> list[str]:
    """Take out what --keep-plain names. Returns a warning, if more had to go with that."""
    named: set[str] = set()
    for pattern in patterns:
        matches = _matcher(pattern)
        found = [entry for entry in held if any(map(matches, ignore_list.names_of(entry.key, model)))]
        if not found:
            example = next((e.key for e in held if e.members[0][0] in chosen), held[0].key).removesuffix(".weight")
            raise InputError(f"--keep-plain {pattern!r} matches no module. They have names such as {example!r}.")
        named.update(name for entry in found for names in entry.members for name in names)
    others = _leave(chosen, named, model) - named
    if not others:
        return []
    return [f"{some(_modules(held, others))} stayed plain too: engines join them with those of --keep-plain."]


def _matcher(pattern: str) -> Callable[[str], object]:
    """A glob matches whole dotted parts of a name. After `re:` comes a regular expression, as in an ignore list."""
    try:
        if pattern.startswith("re:"):
            return re.compile(pattern[3:]).match
        glob = re.compile(fnmatch.translate(f"*.{pattern.removesuffix('.weight')}.*"))
    except re.error as error:
        raise InputError(f"--keep-plain {pattern!r} is no regular expression: {error}.") from None
    return lambda module: glob.match(f".{module}.")


def _leave(chosen: dict[str, Encoding], names: Iterable[str], model: Description) -> set[str]:
    """Take these out, with the matrices that engines join them with. A layer's experts are one module there."""
    names = [name for name in names if name in chosen]
    layers = {name.partition(".experts.")[0] for name in names if ".experts." in name}
    left = {other for name in names for other in engine_limits.joined_with(model, name)}
    left.update(name for name in (chosen if layers else ()) if name.partition(".experts.")[0] in layers)
    return {name for name in left if chosen.pop(name, None)}


def _modules(held: list[Entry], names: Collection[str]) -> list[str]:
    """Those that hold these tensors."""
    found = (entry for entry in (held if names else ()) if entry.members[0][0] in names)
    keys = (e.key.removesuffix(".weight") for e in found)
    return list(dict.fromkeys(key.rpartition(".")[0] if key.endswith(_STACKED) else key for key in keys))


_STACKED = (".experts.gate_up_proj", ".experts.down_proj", ".experts.up_proj")  # parameters of the module `experts`


def _tied_head(model: Description) -> list[str]:
    """It has no array, but is a module. Its key is the first other one that the embedding has."""
    heads = (e.key.split(".")[-2] for e in other_entries(model.family, model.arch) if e.members == [("embed",)])
    return [next(heads)] if model.arch.tied else []


def _ignoring(config: dict[str, object], files: SideFiles, modules: list[str]) -> tuple[dict[str, object], SideFiles]:
    """A release's declaration, with more modules in each list of those that are plain."""
    if document := files.document(SIDE_FILE):
        own = fields(document.get("quantization"))
        more = {"quantization": own | {"exclude_modules": [*(own.get("exclude_modules") or ()), *modules]}}
        files = files.with_made({SIDE_FILE: json_bytes(document | more)})
    if not (given := settings(config)):
        return config, files
    lists = [key for key in ("ignore", "ignored_layers", "modules_to_not_convert") if key in given]
    usual = "modules_to_not_convert" if "fp" in str(method(config)).removeprefix("modelopt_fp") else "ignore"
    changed = {QUANTISATION: given | {key: [*(given.get(key) or ()), *modules] for key in lists or [usual]}}
    if config.get(QUANTISATION):
        return config | changed, files
    nested = ModelConfig(config)
    return nested.with_language({**nested.language, **changed}), files


def _read(like: Checkpoint, names: list[str]) -> dict[str, tuple[Op, Shape]]:
    """The driver reads them, since the workers may not see --like."""
    runs = defaultdict[tuple[str, int], list[str]](list)
    blobs = {name: like.tensors[name].main.layout[0][0] for name in names}
    for name, blob in blobs.items():
        runs[blob.path, blob.offset // NEAR].append(name)

    def fetch(run: list[str]) -> dict[str, tuple[Op, Shape]]:
        held = [blobs[name] for name in run]
        start = min(blob.offset for blob in held)
        stop = max(blob.offset + blob.length for blob in held)
        data = like.store.read(held[0].path, start, stop - start, held[0].version)
        return {
            name: (Literal(bytes(data[b.offset - start :][: b.length]), matrix(b.shape)[1], b.dtype), b.shape)
            for name, b in zip(run, held, strict=True)
        }

    found = {name: value for run in for_each(like.store, fetch, list(runs.values())) for name, value in run.items()}
    return {name: found[name] for name in names}
