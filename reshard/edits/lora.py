"""Attach an adapter to its base, and prove that all of it will be merged."""

import dataclasses

from reshard.checkpoint.adapter import AdapterWeights
from reshard.checkpoint.checkpoint import ADAPTER, Checkpoint, Overlay
from reshard.checkpoint.describe import as_classifier, with_config, with_text_keys
from reshard.checkpoint.inventory import ShapeError
from reshard.checkpoint.tensors import LORA_A, LORA_B, LogicalTensor, Operand
from reshard.checkpoint.tokenizer.choice import choose_tokenizer
from reshard.containers import dcp
from reshard.containers.tracker import ITERATION_FOLDER, TRACKER
from reshard.errors import InputError
from reshard.formats.format import Files
from reshard.formats.megatron import adapter as megatron
from reshard.formats.peft import inline
from reshard.formats.peft import read as peft
from reshard.formats.trainers.ranks import VERL_RANK
from reshard.model import logical_tensors, matrix
from reshard.sources.downloads import check_download
from reshard.sources.left_behind import LINKED, beyond_the_model, settle
from reshard.sources.locate import enter, subfolders
from reshard.sources.other_weights import OTHER_SAVE
from reshard.storage import Reader

_LISTED = (LINKED, OTHER_SAVE)  # of the rules that leave its files behind. Its run's state is no part of a model
_RESIZED = " If training resized the embedding, save the base after the same resize_token_embeddings, and give that."


AdapterReader = peft.PeftAdapter | megatron.MegatronAdapter


def attach(base: Checkpoint, store: Reader) -> Checkpoint:
    if ADAPTER in base.overlays:
        raise InputError(f"{base.store.url} holds an adapter of its own. Export it first, and give that as the base.")
    files = store.files()
    if not files:
        raise InputError(f"The adapter {store.url} does not exist or is empty. Check the path.")
    store, files = _entered(store, files)
    warnings = base.warnings + check_download(store, files)
    if peft.CONFIG in files:
        reader: AdapterReader = peft.open_folder(store, files)
    elif _has_rank_files(files):
        reader = inline.from_ranks(store, files)
    else:
        reader = megatron.MegatronAdapter(store, files)
    warnings += check_download(reader.store, reader.store.files()) if TRACKER in files else []
    return attached(dataclasses.replace(base, warnings=warnings), reader)


def _has_rank_files(files: Files) -> bool:
    return any(map(VERL_RANK.fullmatch, files))


def _holds_weights(files: Files) -> bool:
    return peft.CONFIG in files or dcp.INDEX in files or _has_rank_files(files)


def _entered(store: Reader, files: Files) -> tuple[Reader, Files]:
    """Go down from a run's or a step's folder, as for a source."""
    if TRACKER in files and any(map(ITERATION_FOLDER.fullmatch, subfolders(files))):
        return store, files  # Megatron's run, whose reader also needs what lies beside the iteration
    found = enter(store, files, None, _holds_weights)
    if found is None:
        return store, files
    return found.store, found.files


def attached(base: Checkpoint, reader: AdapterReader) -> Checkpoint:
    if base.model.formats and base.model.family_name is None:
        raise InputError(f"An adapter is merged only into a model that has a family. {base.model.formats.reason}")
    merged = dataclasses.replace(base, dropped=dict(base.dropped))
    merged.unrunnable = base.unrunnable or reader.unrunnable
    arch = base.model.arch
    labels = reader.labels(base.model)
    touches_tables = reader.touches_tables(base.model)
    if labels and (labels != arch.labels or reader.head_bias(base.model) > arch.head_bias):
        _as_classifier(merged, labels, reader.head_bias(base.model))
    elif touches_tables and arch.tied:
        _untie(merged)
    if (rows := reader.vocabulary(base.model)) and rows != arch.vocab:
        merged.model = with_text_keys(merged.model, vocab_size=rows)
        merged.warnings = [
            *merged.warnings,
            f"The adapter's tables have {rows} rows, so vocab_size is that, not {arch.vocab}.",
        ]
    try:
        adapter = reader.read(merged.model)
        merged.tensors = _merged_tensors(merged, adapter)
    except InputError as error:
        named = f" It names the base {reader.base_name!r}." if reader.base_name else ""
        resized = _RESIZED if touches_tables and isinstance(error, ShapeError) else ""
        raise InputError(f"The adapter does not fit {base.store.url}: {error}{named}{resized}") from error
    extra = settle(beyond_the_model(reader.side_files), merged.model, rivals=True)
    own = reader.side_files.sorted_as(extra.carried, {n: rule for n, rule in extra.left.items() if rule in _LISTED})
    choice = choose_tokenizer(merged.model.side_files, merged.model.arch, adapter=own, adapter_url=reader.store.url)
    merged.model, notes = choice.applied_to(merged.model)
    merged.warnings = merged.warnings + notes + extra.warnings
    merged.gaps = merged.gaps + extra.gaps + reader.gaps(base.model)
    used = {path: reader.files[path] for path in adapter.paths}
    for file in own.origins():
        used[file.path if file.store is reader.store else f"../{file.path}"] = file.info
    merged.overlays = base.overlays | {ADAPTER: Overlay(reader.store, dict(sorted(used.items())))}
    return merged


def _merged_tensors(base: Checkpoint, adapter: AdapterWeights) -> dict[str, LogicalTensor]:
    """The base's tensors, with those that the adapter saves whole in their place, and its factors as updates."""
    shapes = logical_tensors(base.model.arch)
    whole = {name: shapes[name] for name in adapter.inventory.names() if name in shapes}
    wanted = dict(whole)
    for name, lora in adapter.merges.items():
        rows, columns = matrix(shapes[name])
        wanted[name + LORA_A] = (lora.rank, columns)
        wanted[name + LORA_B] = (rows, lora.rank)
    family = base.model.family.model_type
    saved = adapter.inventory.tensors(wanted, family, _for_people, encodings=adapter.encodings)
    saved = {name: tensor._replace(overlay=ADAPTER, replicas=()) for name, tensor in saved.items()}
    tensors = {**base.tensors, **{name: saved[name] for name in whole}}
    if not saved or ("head" in shapes and "head" not in tensors):
        raise InputError(f"{adapter.inventory.where} holds no weights to merge. Give the folder that training saved.")
    for name, lora in adapter.merges.items():
        if name in tensors:  # or else it is one that only fills a place in Megatron's model
            a = Operand(LORA_A, saved[name + LORA_A], by_row=False)
            b = Operand(LORA_B, saved[name + LORA_B])
            tensors[name] = tensors[name].updated(lora, a, b)
    return tensors


def _for_people(name: str) -> str:
    return name.replace("#", "'s ")


def _untie(merged: Checkpoint) -> None:
    """An adapter on one of two tied tables leaves the other as it was, so they are tied no longer."""
    merged.tensors = {**merged.tensors, "head": merged.tensors["embed"]._replace(replicas=())}
    merged.model = with_text_keys(merged.model, tie_word_embeddings=False)
    merged.model = with_config(merged.model, merged.model.config | {"tie_word_embeddings": False})
    merged.warnings = [*merged.warnings, "The adapter changes the embedding or the output layer, so they are untied."]


def _as_classifier(merged: Checkpoint, labels: int, bias: bool) -> None:
    if "head" in merged.tensors:
        merged.dropped["the base's output layer, which the adapter's classifier replaces"] = ["head"]
    merged.tensors = {name: tensor for name, tensor in merged.tensors.items() if name not in ("head", "head.bias")}
    merged.model = as_classifier(merged.model, labels, bias)
