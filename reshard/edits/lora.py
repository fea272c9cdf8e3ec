"""--adapter: attach an adapter to its base, and prove that all of it will be merged."""

import dataclasses

from reshard.checkpoint.adapter import AdapterWeights, without_band
from reshard.checkpoint.checkpoint import ADAPTER, Checkpoint, Overlay
from reshard.checkpoint.describe import as_classifier, with_config, with_text_keys
from reshard.checkpoint.inventory import MTP_DROPPED, ShapeError
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tensors import LORA_A, LORA_B, LogicalTensor, Operand
from reshard.checkpoint.tokenizer.choice import choose_tokenizer
from reshard.errors import InputError, some
from reshard.formats.megatron.adapter import MegatronAdapter
from reshard.formats.peft.read import PeftAdapter
from reshard.model import logical_tensors, matrix

AdapterReader = PeftAdapter | MegatronAdapter
_REPLACED_HEAD = "the base's output layer, which the adapter's classifier replaces"


def attached(base: Checkpoint, adapter: AdapterReader, keep_mtp: bool) -> Checkpoint:
    if base.model.formats and base.model.family_name is None:
        raise InputError(f"An adapter is merged only into a model that has a family. {base.model.formats.reason}")
    fitted = _with_its_tables(base, adapter)
    try:
        weights = adapter.read(fitted.model)
        tensors = _merged_tensors(fitted, weights)
    except InputError as error:
        raise _misfit(base, adapter, error) from error
    files = {path: adapter.files[path] for path in sorted(weights.paths)}
    return dataclasses.replace(
        fitted,
        tensors=tensors,
        overlays=base.overlays | {ADAPTER: Overlay(adapter.store, files)},
        gaps=base.gaps + adapter.gaps(base.model),
        unrunnable=base.unrunnable or weights.unrunnable,
        dropped=_with_dropped(fitted, weights, keep_mtp),
    )


def with_adapter_files(merged: Checkpoint, side_files: SideFiles) -> Checkpoint:
    """Put an attached adapter's side files, such as its tokenizer, in place of the base's."""
    overlay = merged.overlays[ADAPTER]
    model = merged.model
    choice = choose_tokenizer(model.side_files, model.arch, adapter=side_files, adapter_url=overlay.store.url)
    model, warnings = choice.applied_to(model)
    files = dict(overlay.files)
    for file in side_files.origins():
        path = file.path if file.store is overlay.store else f"../{file.path}"
        files[path] = file.info
    overlays = merged.overlays | {ADAPTER: overlay._replace(files=dict(sorted(files.items())))}
    return dataclasses.replace(merged, model=model, overlays=overlays, warnings=merged.warnings + warnings)


def _with_dropped(base: Checkpoint, adapter: AdapterWeights, keep_mtp: bool) -> dict[str, list[str]]:
    """What an adapter holds for MTP layers stays behind only if the user has asked for that."""
    keys = adapter.inventory.dropped.get(MTP_DROPPED)
    if not keys:
        return base.dropped
    if keep_mtp:
        raise InputError(
            f"The adapter holds {some(keys)}, but {base.store.url} has no MTP layers. Give the base that it was "
            "trained on, or --mtp drop."
        )
    return base.dropped | {MTP_DROPPED: [*base.dropped.get(MTP_DROPPED, ()), *keys]}


def _with_its_tables(base: Checkpoint, adapter: AdapterReader) -> Checkpoint:
    """The base with an embedding and a head of the kind and size that the adapter was trained with."""
    model = base.model
    arch = model.arch
    labels = adapter.labels(model)
    touches_tables = adapter.touches_tables(model)
    gains_bias = adapter.head_bias(model) and not arch.head_bias
    if labels and (labels != arch.labels or gains_bias):
        base = _as_classifier(base, labels, adapter.head_bias(model))
    elif touches_tables and arch.tied:
        base = _untied(base)
    rows = adapter.vocabulary(model)
    if not rows or rows == arch.vocab:
        return base
    warning = f"The adapter's tables have {rows} rows, so vocab_size is that, not {arch.vocab}."
    resized = with_text_keys(base.model, vocab_size=rows)
    return dataclasses.replace(base, model=resized, warnings=[*base.warnings, warning])


def _untied(base: Checkpoint) -> Checkpoint:
    """An adapter on one of two tied tables leaves the other as it was, so they are tied no longer."""
    model = with_text_keys(base.model, tie_word_embeddings=False)
    return dataclasses.replace(
        base,
        model=with_config(model, model.config | {"tie_word_embeddings": False}),
        tensors={**base.tensors, "head": base.tensors["embed"]._replace(replicas=())},
        warnings=[*base.warnings, "The adapter changes the embedding or the output layer, so they are untied."],
    )


def _as_classifier(base: Checkpoint, labels: int, bias: bool) -> Checkpoint:
    dropped = dict(base.dropped)
    if "head" in base.tensors:
        dropped[_REPLACED_HEAD] = ["head"]
    tensors = {name: tensor for name, tensor in base.tensors.items() if name not in ("head", "head.bias")}
    return dataclasses.replace(base, model=as_classifier(base.model, labels, bias), tensors=tensors, dropped=dropped)


def _merged_tensors(base: Checkpoint, adapter: AdapterWeights) -> dict[str, LogicalTensor]:
    """The base's tensors, with those that the adapter saves whole in their place, and its factors as updates."""
    shapes = logical_tensors(base.model.arch)
    whole = {name: shapes[name] for name in adapter.inventory.names() if name in shapes}
    wanted = dict(whole)
    for name, lora in adapter.merges.items():
        rows, columns = matrix(shapes[without_band(name)])
        wanted[name + LORA_A] = (lora.rank, columns)
        wanted[name + LORA_B] = (len(lora.rows) if lora.rows else rows, lora.rank)
    family = base.model.family.model_type
    saved = adapter.inventory.tensors(wanted, family, _for_people, encodings=adapter.encodings)
    saved = {name: tensor._replace(overlay=ADAPTER) for name, tensor in saved.items()}
    tensors = {**base.tensors, **{name: saved[name] for name in whole}}
    if not saved or ("head" in shapes and "head" not in tensors):
        raise InputError(f"{adapter.inventory.where} holds no weights to merge. Give the folder that training saved.")
    for name, lora in adapter.merges.items():
        tensor = without_band(name)
        band = name.removeprefix(tensor)
        if tensor in tensors:  # or else it is one that only fills a place in Megatron's model
            a = Operand(band + LORA_A, saved[name + LORA_A], by_row=False)
            b = Operand(band + LORA_B, saved[name + LORA_B])
            tensors[tensor] = tensors[tensor].updated(lora, a, b)
    return tensors


def _for_people(name: str) -> str:
    return name.replace("#", "'s ")


def _misfit(base: Checkpoint, adapter: AdapterReader, error: InputError) -> InputError:
    message = f"The adapter does not fit {base.store.url}: {error}"
    if adapter.base_name:
        message += f" It names the base {adapter.base_name!r}."
    if isinstance(error, ShapeError) and adapter.touches_tables(base.model):
        message += (
            " If training resized the embedding, save the base after the same resize_token_embeddings, and give that."
        )
    return InputError(message)
