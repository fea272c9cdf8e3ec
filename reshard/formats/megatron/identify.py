"""Work out which model a Megatron checkpoint holds: from --like, the config that it carries, or its own args."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.blocks.saved_args import LETTERS
from reshard.checkpoint.checkpoint import Description, ReadOptions
from reshard.checkpoint.describe import (
    as_classifier,
    describe,
    made_from,
    with_context,
    with_head,
    with_mtp,
    with_token_ids,
)
from reshard.checkpoint.guess import family_in, with_guess_of
from reshard.checkpoint.outline import NoArchitectureError, Unidentified
from reshard.checkpoint.saved_run import SavedRun, Saver
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokenizer import SPECIAL_IDS, Tokenizer
from reshard.checkpoint.tokenizer.choice import changed_end, choose_tokenizer, stopping_at
from reshard.checkpoint.vocabulary import Embedding, keep_tokens
from reshard.config import ModelConfig
from reshard.errors import InputError
from reshard.formats.megatron import familyless
from reshard.formats.megatron.agreement import agreeing_with
from reshard.formats.megatron.args import bridge, mup
from reshard.formats.megatron.args.conflicts import contradicted
from reshard.formats.megatron.args.layout import read_layout
from reshard.formats.megatron.args.read import trained_context
from reshard.formats.megatron.args.trunk import UNTIED
from reshard.formats.megatron.evidence import Evidence, StoredHead
from reshard.formats.megatron.folder import SIDE_FILES, TOKENIZER_FILES
from reshard.formats.megatron.from_settings import from_settings
from reshard.formats.megatron.padding import require_rows, with_trained_rows
from reshard.loaders import Build
from reshard.model import Arch
from reshard.storage import FileInfo, Reader


class Identified(NamedTuple):
    model: Description
    run: SavedRun  # without the settings that every model of the family has
    iteration: int
    warnings: list[str]


class _Clues(NamedTuple):
    """All that tells of the model, beside the run's settings."""

    store: Reader
    iteration: int
    evidence: Evidence
    like: SideFiles | None
    carried: SideFiles  # the Hugging Face files that came with the checkpoint
    run_tokenizer: SideFiles  # the one that the run saved
    side_files: SideFiles  # those two together


def identify(
    store: Reader,
    files: Mapping[str, FileInfo],
    run: SavedRun,
    saved_iteration: object,
    reading: ReadOptions,
    evidence: Evidence,
) -> Identified:
    """Choose the config, hold it against the args, settle the vocabulary, and settle the head."""
    iteration = saved_iteration if type(saved_iteration) is int else 0
    run_tokenizer = SideFiles.among(store, files, TOKENIZER_FILES)
    carried = SideFiles.among(store, files, SIDE_FILES) or reading.beside()
    side_files = with_guess_of(choose_tokenizer(carried, run=run_tokenizer).files, reading.like)
    clues = _Clues(store, iteration, evidence, reading.like, carried, run_tokenizer, side_files)
    run = _untied_by_a_value_head(run, evidence.head)

    configured = describe(side_files, reading.like, lambda arch: _outdated_fields(arch, run, side_files))
    model = configured or _without_a_config(run, clues)
    if model.family_name is None:
        require_rows(model, evidence.vocab_rows, {}, store.url)
        return Identified(model._replace(origin=familyless.origin(run)), run, iteration, [])

    run = bridge.without_own_settings(run, model.family)
    if configured and model.arch.layers:
        model = _held_against_args(model, run, clues)
    model, warnings = _settle_vocabulary(model, run, clues)
    model = _settle_head(model, run, evidence.head)
    warnings += model.warnings
    return Identified(with_mtp(model, _mtp_layers(model, clues, reading.keep_mtp)), run, iteration, warnings)


def _untied_by_a_value_head(run: SavedRun, head: StoredHead) -> SavedRun:
    """A value head has taken the place of a tied output layer, whatever the args say."""
    if head.is_value_head and not _is_classifier(run) and UNTIED in run.args:
        return run._replace(args={**run.args, UNTIED: True})
    return run


def _outdated_fields(arch: Arch, run: SavedRun, side_files: SideFiles) -> list[str]:
    """The fields in which the checkpoint contradicts the config that it carries. --like is free to correct those."""
    if not arch.layers:
        return []
    heeded = bridge.without_own_settings(run, family_in(side_files))
    outdated = list(contradicted(arch, heeded.args))
    if Tokenizer(side_files).count > arch.vocab:
        outdated.append("vocab")
    if run.args.get(mup.ON):  # several configs describe one muP run, and each is held against its settings
        outdated += mup.FIELDS
    return outdated


def _without_a_config(run: SavedRun, clues: _Clues) -> Description:
    model = from_settings(run, clues.evidence, clues.side_files, clues.store.url)
    if model is None:
        raise _no_architecture(run, clues)
    follows_bridge = model.family_name and run.saver is Saver.BRIDGE
    if follows_bridge or not model.family.in_core or not model.arch.layers:
        return model
    # A run from scratch goes on in the script that saved it, whichever loader its family would follow.
    as_saved = Build(hybrid=bool(run.args.get(LETTERS)))
    builds = tuple(dict.fromkeys((as_saved, *model.family.builds)))
    return model._replace(family=dataclasses.replace(model.family, builds=builds))


def _no_architecture(run: SavedRun, clues: _Clues) -> NoArchitectureError:
    def stored() -> Unidentified:
        evidence = clues.evidence
        return Unidentified(evidence.format, evidence.arrays(), read_layout(run.args), clues.iteration or None)

    for key in ("model", "hf_model_id"):
        base = run.args.get(key)
        if base and isinstance(base, str):
            return NoArchitectureError(clues.store.url, stored, f" It names the base model {base!r}.")
    return NoArchitectureError(clues.store.url, stored)


def _held_against_args(model: Description, run: SavedRun, clues: _Clues) -> Description:
    head = clues.evidence.head
    if head.is_value_head and not _declared_labels(run):
        model = with_head(model, head.rows, head.bias)
    whose = "of --like" if clues.like is not None else f"in {clues.store.name(SIDE_FILES)}"
    return agreeing_with(model, run.args, whose)


def _settle_vocabulary(model: Description, run: SavedRun, clues: _Clues) -> tuple[Description, list[str]]:
    """Settle how many tokens the model has, how many of them it takes at once, and which are special."""
    embedding = Embedding(clues.store, clues.evidence.embedding)
    model = keep_tokens(model, embedding, clues.run_tokenizer, clues.carried, clues.like)
    model = with_trained_rows(model, embedding, clues.evidence.vocab_rows, run.args)
    if clues.iteration or run.saver is not Saver.BRIDGE:  # until Bridge trains a model, its length can be a default
        model = with_context(model, trained_context(run.args))
    return _with_special_ids(model, run, clues)


def _with_special_ids(model: Description, run: SavedRun, clues: _Clues) -> tuple[Description, list[str]]:
    """The model with the ids of its special tokens, and what its user should know."""
    if model.side_files.config() is None:
        source = f"Megatron's settings, with {model.arch.vocab} tokens" if model.arch.layers else "the tower's shapes"
        model = with_token_ids(model, _saved_ids(run.args))
        return model, [made_from(model, source)]
    if not clues.run_tokenizer:
        return model, []
    if not _has_eos(model):
        return with_token_ids(model, {key: model.config.get(key) for key in SPECIAL_IDS}), []
    if Tokenizer(clues.like or SideFiles()):
        return model, []
    return stopping_at(model, changed_end(clues.carried, model.side_files, model.arch.vocab, "run's"))


def _saved_ids(args: Mapping[str, Any]) -> dict[str, Any]:
    ids = {}
    if args.get("tokenizer_type") == "NullTokenizer":
        ids["eos_token_id"] = args.get("null_tokenizer_eod_id")
        ids["pad_token_id"] = args.get("null_tokenizer_pad_id")
    return ids | {key: args[key] for key in SPECIAL_IDS if args.get(key) is not None}


def _has_eos(model: Description) -> bool:
    return "generation_config.json" in model.side_files or bool(ModelConfig(model.config).values_of("eos_token_id"))


def _settle_head(model: Description, run: SavedRun, head: StoredHead) -> Description:
    """Make a classifier of a model whose args or output layer show one."""
    labels = _declared_labels(run)
    if labels and not model.arch.labels:
        model = as_classifier(model, labels)
    if head.is_value_head or 0 < head.rows == model.arch.labels:
        model = with_head(model, head.rows, head.bias)
    return model


def _is_classifier(run: SavedRun) -> bool:
    return run.args.get("task_type") == "seq_cls"


def _declared_labels(run: SavedRun) -> int:
    """ms-swift's config names a classifier's causal base, so only its args have the labels. 0 for any other model."""
    labels = run.args.get("num_labels")
    if _is_classifier(run) and type(labels) is int and 0 < labels < 2**20:
        return labels
    return 0


def _mtp_layers(model: Description, clues: _Clues, keep_mtp: bool) -> int:
    """How many of the stored MTP layers are the model's."""
    stored = clues.evidence.mtp_layers
    if "mtp.proj" in model.family.names:
        return stored
    if stored and keep_mtp:
        raise InputError(f"{clues.store.url} has MTP layers, which {model.family.model_type} lacks. Use --mtp drop.")
    return 0
