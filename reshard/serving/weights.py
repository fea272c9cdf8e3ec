"""Give a vLLM model a source's weights, at its start or in place of those that it has."""

import contextlib
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import finish_reload, layerwise, start_reload

from reshard.api.open import OpenModel
from reshard.errors import InputError, StorageError
from reshard.run.identity import weight_files
from reshard.serving.feed import Feed
from reshard.serving.ranks import EngineRanks
from reshard.serving.served import ServedModel, open_for
from reshard.text import duration_text, size_text

log = init_logger("vllm.reshard")  # vLLM shows only the loggers below its own
MIXED = (
    "A weight update failed half way, so the model holds parts of two checkpoints and will not answer. Send an update "
    "that succeeds before any request, or start vLLM again."
)
_blocks = weakref.WeakKeyDictionary[Any, list[Any]]()  # the hooks that keep each mixed model from running


def fill(vllm_config: Any, model_config: Any, model: Any, request: Mapping[str, Any]) -> set[str] | None:
    """Load a model that has just been built. Returns the names of the parameters, if the model reports them."""
    with _opened(vllm_config, model_config, model, request) as feed:
        loaded: set[str] | None = model.load_weights(feed.tensors())
        feed.settle()
    return loaded


def replace(vllm_config: Any, model_config: Any, model: Any, request: Mapping[str, Any], device: Any) -> None:
    """A refusal leaves the model as it was. After a failure on any rank, none answers until an update succeeds."""
    ranks = EngineRanks(vllm_config, model_config)
    with _opened(vllm_config, model_config, model, request) as feed, blocked_on_failure(model), ranks.together():
        start_reload(model)
        model.load_weights(feed.tensors())
        finish_reload(model, model_config, device)
        feed.settle()


def whole_tensors(model_config: Any, request: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    with open_for(ServedModel.of(model_config), request) as source:
        yield from source.items()
        for alias, key in _aliases(source, model_config).items():
            yield alias, source.get_tensor(key)


@contextlib.contextmanager
def _opened(vllm_config: Any, model_config: Any, model: Any, request: Mapping[str, Any]) -> Iterator[Feed]:
    """The source, once every rank has found it to be the served model, and all have found the same one."""
    started = time.monotonic()
    ranks = EngineRanks(vllm_config, model_config)
    with contextlib.ExitStack() as resources:
        with ranks.together():
            if getattr(model, "secondary_weights", None):
                raise InputError("vLLM takes this model's weights from several places, and reshard reads only one.")
            source = resources.enter_context(open_for(ServedModel.of(model_config), request))
            feed = Feed(source, _aliases(source, model_config))
        url = source.plan.source.store.url
        refusal = f"Not every rank has found the same files as {url}. If the run is still saving, name one step."
        ranks.require_alike(_fingerprint(source), refusal)
        for warning in source.warnings:
            log.warning("reshard: %s", warning)
        yield feed
    seconds = duration_text(time.monotonic() - started)
    log.info("reshard read %s of %s in %s", size_text(source.read_bytes), url, seconds)


def _fingerprint(source: OpenModel) -> object:
    """Nodes may each have a copy of a folder, with its own times."""
    checkpoint = source.plan.source
    stores = checkpoint.stores()
    listed = []
    for name, files in weight_files(checkpoint).items():
        store = stores[name]
        listed.append((store.url, {path: info if store.remote else info.size for path, info in files.items()}))
    return checkpoint.iteration, listed


def _aliases(source: OpenModel, model_config: Any) -> dict[str, str]:
    """Where the model's own files repeat a tied embedding as the head, vLLM builds a head, and waits for that too."""
    described = source.plan.model
    if not (described.arch.tied and model_config.word_embeddings_untied_by_checkpoint):
        return {}
    for prefixes in described.family.prefixes:
        embedding = prefixes.fill(prefixes.embed)
        if embedding in source.arrays:
            return {prefixes.fill(prefixes.output): embedding}
    raise InputError(f"vLLM has untied the head of {model_config.model}, and reshard cannot name its tensor.")


@contextlib.contextmanager
def blocked_on_failure(model: Any) -> Iterator[None]:
    """For a block that replaces every weight."""
    if model in _blocks:
        for hook in _blocks.pop(model):
            hook.remove()
        _forget_half_loaded_layers(model)
    try:
        yield
    except BaseException as error:
        # On every module, since a captured graph skips the hooks of those in it, and the head is never in one.
        _blocks[model] = [module.register_forward_pre_hook(_refuse_to_run) for module in model.modules()]
        if isinstance(error, Exception):
            raise StorageError(f"{str(error).rstrip('.')}. {MIXED}") from error
        raise


def require_unmixed(model: Any) -> None:
    if model in _blocks:
        raise StorageError(MIXED)


def _refuse_to_run(module: Any, inputs: Any) -> None:
    raise StorageError(MIXED)


def _forget_half_loaded_layers(model: Any) -> None:
    """Where vLLM reloads layer by layer, it would complete such a layer with the next update's first tensors."""
    for module in model.modules():
        progress = layerwise.get_layerwise_info(module)
        if progress.can_load():
            progress.loaded_weights.clear()
            layerwise.initialize_online_processing(module)
