"""Attach an adapter to its base, and prove that all of it will be merged."""

import dataclasses

from reshard.checkpoint.adapter import AdapterWeights
from reshard.checkpoint.checkpoint import Checkpoint, Overlay
from reshard.checkpoint.describe import as_classifier, with_config, with_text_keys
from reshard.checkpoint.tensors import LORA_A, LORA_B
from reshard.checkpoint.tokenizer.choice import choose_tokenizer
from reshard.containers import dcp
from reshard.containers.tracker import ITERATION_FOLDER, TRACKER
from reshard.errors import InputError
from reshard.formats.megatron import adapter as megatron
from reshard.formats.peft import inline
from reshard.formats.peft import read as peft
from reshard.formats.trainers.ranks import VERL_RANK
from reshard.model import logical_tensors, matrix
from reshard.ops.lora import Lora
from reshard.sources.downloads import check_download
from reshard.sources.folders import Files, enter, subfolders
from reshard.sources.left_behind import LINKED, beyond_the_model, settle
from reshard.sources.other_weights import OTHER_SAVE
from reshard.storage import Reader

ADAPTER = "adapter"  # the name of its store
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
    merged = dataclasses.replace(base, tensors=dict(base.tensors), dropped=dict(base.dropped))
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
        added = _add(merged, adapter)
    except InputError as error:
        named = f" It names the base {reader.base_name!r}." if reader.base_name else ""
        resized = _RESIZED if touches_tables and "has the shape" in str(error) else ""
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
    merged.overlays = base.overlays | {ADAPTER: Overlay(reader.store, dict(sorted(used.items())), added)}
    kept = {name: updates for name, updates in merged.updates.items() if name not in added}
    merged.updates = kept | {name: (*kept.get(name, ()), Lora(*merge)) for name, merge in adapter.merges.items()}
    return merged


def _add(merged: Checkpoint, adapter: AdapterWeights) -> set[str]:
    """Returns the names of the tensors that now lie in the adapter."""
    model = merged.model
    shapes = logical_tensors(merged.model.arch)
    wanted = {name: shapes[name] for name in adapter.inventory.names() if name in shapes}
    for name in wanted:  # saved whole, in place of the base's
        for part in merged.components(name):
            merged.tensors.pop(part, None)
    merged.encodings = {name: kind for name, kind in merged.encodings.items() if name not in wanted}
    merged.encodings |= {name: kind for name, kind in adapter.encodings.items() if name in wanted}
    merged.replicas = [replica for replica in merged.replicas if replica.part.piece.tensor not in wanted]
    for name, (rank, _) in adapter.merges.items():
        rows, columns = matrix(shapes[name])
        wanted |= {name + LORA_A: (rank, columns), name + LORA_B: (rows, rank)}
    tensors = adapter.inventory.tensors(wanted, model.family.model_type, lambda name: name.replace("#", "'s "))
    if not tensors or "head" in shapes.keys() - merged.tensors.keys() - tensors.keys() - adapter.merges.keys():
        raise InputError(f"{adapter.inventory.where} holds no weights to merge. Give the folder that training saved.")
    merged.tensors |= tensors
    return set(tensors)


def _untie(merged: Checkpoint) -> None:
    """An adapter on one of two tied tables leaves the other as it was, so they are tied no longer."""
    merged.tensors["head"] = merged.tensors["embed"].named("head")
    merged.model = with_text_keys(merged.model, tie_word_embeddings=False)
    merged.model = with_config(merged.model, merged.model.config | {"tie_word_embeddings": False})
    merged.warnings = [*merged.warnings, "The adapter changes the embedding or the output layer, so they are untied."]


def _as_classifier(merged: Checkpoint, labels: int, bias: bool) -> None:
    merged.tensors.pop("head.bias", None)
    if merged.tensors.pop("head", None):
        merged.dropped["the base's output layer, which the adapter's classifier replaces"] = ["head"]
    merged.replicas = [replica for replica in merged.replicas if replica.part.piece.tensor != "head"]
    merged.model = as_classifier(merged.model, labels, bias)
