"""--dtype like: quantise the weights that a published model has quantised, in its encodings and under its config."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.side_files import SideFiles
from reshard.config import QUANTISATION, ModelConfig
from reshard.containers.documents import json_bytes
from reshard.containers.unpickle import fields
from reshard.encodings import registry
from reshard.encodings.base import Encoding, method, settings
from reshard.encodings.modelopt import SIDE_FILE
from reshard.errors import InputError
from reshard.formats.format import Quantisation
from reshard.formats.hf import ignore_list
from reshard.formats.hf.files import read_arrays
from reshard.formats.hf.keys import entries
from reshard.formats.hf.plain_weights import leave_matching, modules_of
from reshard.formats.hf.read import FORMAT
from reshard.formats.hf.stored_spelling import in_stored_spelling, oriented
from reshard.model import Shape, matrix, weights
from reshard.ops.base import Literal, Op
from reshard.storage.parallel import for_each

NEAR = 1 << 16  # activation scales this close together are fetched by one request
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert")


def quantise_like(source: Checkpoint, keep_plain: Sequence[str]) -> Quantisation:
    like = source.like() if source.like else None
    if like is None or like.format != FORMAT:
        raise InputError("--dtype like follows the headers of --like. Give that a Hugging Face model with its weights.")
    if like.model.dtypes:
        raise InputError(f"--dtype like cannot follow {like.store.url}. {like.model.dtypes.reason}")
    model = source.model
    arrays = read_arrays(like.store, like.files)
    family = in_stored_spelling(oriented(like.model, arrays), like.model.arch, lambda: arrays, always=True)
    all_entries = list(entries(family, model.arch))
    known = weights(model.arch)

    encodings = {name: encoding for name, encoding in like.quantised.items() if name in known}
    quantised_in_like = set(encodings)
    warnings = leave_matching(encodings, all_entries, model, keep_plain)
    kept_plain = quantised_in_like - encodings.keys()
    _require_writable(encodings, like.store.url)

    config = registry.quantised_like(model.config, like.model.config)
    files = like.model.side_files
    absent = {name for name, weight in known.items() if len(weight.shape) == 2 and name not in like.tensors}
    unlisted = modules_of(all_entries, kept_plain | absent)
    if quantised_in_like and unlisted:
        unlisted = ignore_list.for_engines(unlisted, modules_of(all_entries, encodings), model, config)
        config = _config_ignoring(config, unlisted)
        files = _side_file_ignoring(files, unlisted)

    plain_prefixes = tuple(f"{module}." for module in modules_of(all_entries, kept_plain))
    scales = _read_scales(like, [name for name in like.activation_scales if not name.startswith(plain_prefixes)])
    if scales:
        warnings.append(
            f"The {len(scales)} activation scales are those of {like.store.url}, which were calibrated on its weights "
            "and not on these. Calibrate again if the model has changed much."
        )

    dtypes = {}
    for name in known:
        if name in like.tensors and not like.tensors[name].encoding:
            dtypes[name] = like.tensors[name].dtype
    side_files = model.side_files.unvouched().vouched_by(files)
    model = model._replace(family=family, config=config, side_files=side_files)
    return Quantisation(model, encodings, dtypes, scales, warnings)


def _require_writable(encodings: Mapping[str, Encoding], where: str) -> None:
    for name, encoding in encodings.items():
        if not encoding.writable:
            raise InputError(
                f"{where} holds {name} in {encoding.title}, which reshard reads and does not write. Leave those "
                "modules out with --keep-plain, or name another --dtype."
            )


def _side_file_ignoring(files: SideFiles, modules: list[str]) -> SideFiles:
    """ModelOpt's own file, if there is one, with more modules in its list of those that are plain."""
    document = files.document(SIDE_FILE)
    if not document:
        return files
    declaration = fields(document.get("quantization"))
    declaration = _extended(declaration, "exclude_modules", modules)
    return files.with_made({SIDE_FILE: json_bytes(document | {"quantization": declaration})})


def _config_ignoring(config: dict[str, Any], modules: list[str]) -> dict[str, Any]:
    """The config, with more modules in each list of those that are plain."""
    if not settings(config):  # ModelOpt's older versions write only the side file
        return config
    declaration = dict(settings(config))
    lists = [key for key in _IGNORE_LISTS if key in declaration]
    for key in lists or [_usual_list(config)]:
        declaration = _extended(declaration, key, modules)
    if config.get(QUANTISATION):
        return config | {QUANTISATION: declaration}
    nested = ModelConfig(config)
    return nested.with_language({**nested.language, QUANTISATION: declaration})


def _extended(declaration: dict[str, Any], key: str, modules: list[str]) -> dict[str, Any]:
    """The declaration, with more modules in the list under this key."""
    listed = declaration.get(key) or []
    if not isinstance(listed, list):
        raise InputError(f"The quantisation of --like has {key} {listed!r:.80}, which is no list. Correct it.")
    return declaration | {key: listed + modules}


def _usual_list(config: dict[str, Any]) -> str:
    """fp8, mxfp4 and their like have transformers' name for it. ModelOpt and compressed-tensors have another."""
    name = str(method(config))
    if "fp" in name and not name.startswith("modelopt"):
        return "modules_to_not_convert"
    return "ignore"


def _read_scales(like: Checkpoint, names: list[str]) -> dict[str, tuple[Op, Shape]]:
    """The driver reads the activation scales, since the workers may not see --like."""
    blobs = {}
    neighbours = defaultdict[tuple[str, int], list[str]](list)
    for name in names:
        blob, _ = like.tensors[name].main.layout[0]
        blobs[name] = blob
        neighbours[blob.path, blob.offset // NEAR].append(name)

    def fetch(group: list[str]) -> dict[str, tuple[Op, Shape]]:
        first = blobs[group[0]]
        start = min(blobs[name].offset for name in group)
        stop = max(blobs[name].offset + blobs[name].length for name in group)
        data = like.store.read(first.path, start, stop - start, first.version)
        fetched: dict[str, tuple[Op, Shape]] = {}
        for name in group:
            blob = blobs[name]
            offset = blob.offset - start
            values = bytes(data[offset : offset + blob.length])
            _, columns = matrix(blob.shape)
            fetched[name] = (Literal(values, columns, blob.dtype), blob.shape)
        return fetched

    scales = {}
    for fetched in for_each(like.store, fetch, list(neighbours.values())):
        scales.update(fetched)
    return {name: scales[name] for name in names}
