"""Open a source as the model that vLLM serves, or refuse it."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from reshard.api.open import OpenModel, open
from reshard.checkpoint.checkpoint import SOURCE
from reshard.checkpoint.guess import family_in
from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.config import ModelConfig, flattened
from reshard.containers.documents import json_bytes
from reshard.edits.common import differences
from reshard.encodings.base import settings
from reshard.encodings.modelopt import SIDE_FILE
from reshard.encodings.registry import LIKE
from reshard.engines import VLLM
from reshard.errors import InputError, some
from reshard.families.rope import depends_on_context
from reshard.machine import cores
from reshard.model import Arch, weights
from reshard.options.table import options_of
from reshard.sources.locations import side_files_at, store_at
from reshard.storage import closed_with

SOURCE_KEY = "source"
_THE_MODELS = ("like", "dtype", "keep_plain", "loader")  # the options that the served model settles
_MOST_WORKERS = 4  # for each rank, unless asked. A machine has several ranks, and a worker may take 512 MiB


class ServedModel(NamedTuple):
    """What vLLM has built its model from."""

    location: str
    config_location: str
    overrides: Mapping[str, Any]  # of its config's keys
    is_draft: bool  # for speculative decoding, so it is the MTP layers that count

    @classmethod
    def of(cls, model_config: Any) -> "ServedModel":
        overrides = model_config.hf_overrides
        return cls(
            _located(model_config.model, model_config.revision),
            _located(model_config.hf_config_path or model_config.model, model_config.revision),
            overrides if isinstance(overrides, dict) else {},
            is_draft(model_config),
        )


def is_draft(model_config: Any) -> bool:
    return bool(model_config.runner_type == "draft")


def _located(model: str, revision: str | None) -> str:
    if os.path.exists(model) or "://" in model:
        return model
    return f"hf://{model}@{quote(revision or 'main', safe='')}"


def open_for(served: ServedModel, request: Mapping[str, Any]) -> OpenModel:
    """`request` has the source, and any further options of `reshard.open`."""
    options = _options(request)
    with contextlib.ExitStack() as stores, closed_with(stores):
        files = side_files_at(served.config_location, None)
        dtype = _dtype(served, files)
        try:
            source = open(request[SOURCE_KEY], "pt", like=served.location, dtype=dtype, loader=VLLM, **options)
        except InputError as error:
            raise InputError(f"The source cannot be served with vLLM's model as its --like. {error}") from error
        try:
            _require_same_model(source, served, files)
        except BaseException:
            source.close()
            raise
    return source


def _options(request: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(request, Mapping) or not isinstance(request.get(SOURCE_KEY), str | os.PathLike):
        raise InputError('reshard needs the checkpoint to serve. Give it as {"source": "PATH"}.')
    options = {name: value for name, value in request.items() if name != SOURCE_KEY}
    known = sorted(options_of("open").keys() - set(_THE_MODELS))
    for name in options:
        if name in _THE_MODELS:
            raise InputError(f"{name!r} follows from vLLM's model, whose form the source takes. Leave it out.")
        if name not in known:
            raise InputError(f"reshard has no option {name!r}. Beside {SOURCE_KEY!r} it takes {', '.join(known)}.")
    return {"workers": min(cores(), _MOST_WORKERS)} | options


def _dtype(served: ServedModel, files: SideFiles) -> str:
    """That of the model's own headers, or of its config where it comes with no weights."""
    if any(path.endswith(".safetensors") for path in store_at(served.location, None, SOURCE).files()):
        return LIKE
    config = files.config() or {}
    if settings(config) or SIDE_FILE in files:
        raise InputError(
            f"{served.location} is quantised, and only the headers of its safetensors files say how. Give vLLM the "
            "model's name on the Hub, or a folder that has those files."
        )
    return ModelConfig(config).dtype or "bf16"


def _require_same_model(source: OpenModel, served: ServedModel, files: SideFiles) -> None:
    """vLLM would load most other models without a word, and keep whatever values a source leaves out."""
    url = source.plan.source.store.url
    config = files.config() or {}
    overridden = ModelConfig(config).with_written(flattened(served.overrides))
    family = family_in(files | SideFiles({CONFIG: json_bytes(overridden)}))
    model = source.plan.model
    if model.family_name != family.model_type:
        raise InputError(f"{url} is a {model.family_name} model, and vLLM serves a {family.model_type}.")
    wanted = family.read(overridden)
    differing = _differences(model.arch, wanted, served.is_draft)
    if differing and served.overrides:
        # The user may serve a model with other settings than it was trained with, such as a longer context.
        published = family.read(config)
        if weights(published) == weights(wanted):
            differing = _differences(model.arch, published, served.is_draft)
    if differing:
        listed = some(f"{name} is {model.arch.get(name)}, not {wanted.get(name)}" for name in differing)
        raise InputError(f"{url} is not the model that vLLM serves: {listed}. Serve the model that it was trained as.")


def _differences(found: Arch, wanted: Arch, is_draft: bool) -> list[str]:
    free = [] if depends_on_context(wanted.rope_scaling) else ["max_positions"]
    if not is_draft or found.mtp_layers >= wanted.mtp_layers:
        free.append("mtp_layers")
    return differences(found, wanted, free)
