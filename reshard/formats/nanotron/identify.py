"""Work out which model a nanotron checkpoint holds: from --like, the config that it carries, or its own."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from reshard import gap_names
from reshard.checkpoint.checkpoint import Description, ReadOptions
from reshard.checkpoint.describe import describe, describe_arch, made_from, with_context, with_gap, with_token_ids
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokenizer import SPECIAL_IDS, Tokenizer
from reshard.checkpoint.vocabulary import Embedding, keep_tokens
from reshard.containers.documents import read_json, read_yaml
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.formats.nanotron import model_config
from reshard.formats.nanotron.folder import METADATA, MODEL_CONFIG, RUN_CONFIG, SIDE_FILES
from reshard.model import Arch
from reshard.storage import FileInfo, Reader

_TRAINER_KEYS = {"model_config", "init_method", "dtype", "make_vocab_size_divisible_by", "ddp_bucket_cap_mb"}
# nanotron always interleaved until it gained a key for the order, while it was writing checkpoints of version 1.4.
_ALWAYS_INTERLEAVED = ("1.2", "1.3")


class NanotronModel(NamedTuple):
    model: Description
    vocab_rows: int
    interleaved: bool
    overridden: bool  # the user gave another RoPE order than the checkpoint does
    warnings: list[str]


def identify(
    store: Reader,
    files: Mapping[str, FileInfo],
    reading: ReadOptions,
    tp: int,
    embedding: Callable[[], Embedding],
    version: Callable[[], object],
) -> NanotronModel:
    """Settle the model, its padding and the order of its RoPE.

    `embedding` and the checkpoint's `version` cost a read of headers, so they are asked for only at need.
    """
    name = store.name(MODEL_CONFIG)
    config = _json(store, files, MODEL_CONFIG)
    saved = model_config.read_arch(config, name)
    run = _run_config(store, files)
    trainer = _inside(run, "model")
    if config.get(model_config.PLAIN) and "use_mup" in fields(_inside(trainer, "init_method")):
        raise InputError(
            f"{store.name(RUN_CONFIG)} sets use_mup, under which nanotron scales attention as no family that reshard "
            "knows does. Keep this model in nanotron."
        )
    carried = SideFiles.among(store, files, SIDE_FILES)
    vocab_multiple = tp * _vocab_multiple(trainer)

    def outdated(arch: Arch) -> list[str]:
        free = list(_disagreements(arch, saved, vocab_multiple))
        if Tokenizer(carried).count > arch.vocab:
            free.append("vocab")
        return free

    warnings = []
    model = describe(carried, reading.like, outdated)
    if model is None:
        model = describe_arch(saved, carried, store.url)
        model = with_token_ids(model, {key: config.get(key) for key in SPECIAL_IDS})
        warnings.append(made_from(model, f"{MODEL_CONFIG}, with {saved.vocab} tokens"))
    else:
        whose = "of --like" if reading.like is not None else f"in {store.name(SIDE_FILES)}"
        _check_agreement(model.arch, saved, vocab_multiple, whose, name)
        if model.arch.vocab < saved.vocab:
            model = keep_tokens(model, embedding(), SideFiles(), carried, reading.like)
    length = _inside(run, "tokens", "sequence_length")
    model = with_context(model, max(saved.max_positions, length if type(length) is int else 0))
    for key in model_config.unknown_keys(config) + _unknown_trainer_keys(trainer):
        sentence = f"The run sets {key[:80]!r}, which nanotron itself lacks. Any effect of that would be lost."
        model = with_gap(model, gap_names.of_setting(key), sentence)
    warnings += model.warnings

    interleaved, overridden = _rope_order(config, name, reading.rope_interleaved, version)
    if overridden:
        order = "interleaved" if interleaved else "not interleaved"
        warnings.append(
            f"Queries and keys were read as {order}, as --rope-interleaved says, although {MODEL_CONFIG} means the "
            "opposite."
        )
    return NanotronModel(model, saved.vocab, interleaved, overridden, warnings)


def _rope_order(
    config: Mapping[str, Any], name: str, given: bool | None, version: Callable[[], object]
) -> tuple[bool, bool]:
    """Whether queries and keys are interleaved, and whether the user has `given` that against the checkpoint's word."""
    stated = model_config.is_interleaved(config, name)
    if stated is None and version() in _ALWAYS_INTERLEAVED:
        stated = True
    if given is not None:
        return given, stated is not None and given != stated
    if stated is None:
        raise InputError(
            f"{name} has no {model_config.INTERLEAVED}, so it does not say in which order queries and keys are stored. "
            "Give --rope-interleaved true if the model comes from a nanotron that lacked that key, which always "
            "interleaved. Give --rope-interleaved false if a later one ran it with the default."
        )
    return stated, False


def train_step(store: Reader, files: Mapping[str, FileInfo]) -> int:
    step = _inside(_json(store, files, METADATA), "metas", "last_train_step") if METADATA in files else 0
    return step if type(step) is int and 0 <= step < 2**63 else 0


def _disagreements(arch: Arch, saved: Arch, vocab_multiple: int) -> dict[str, tuple[Any, Any]]:
    """The fields in which a config differs from what was saved. nanotron's padding of the vocabulary is none."""
    padding = -arch.vocab % vocab_multiple
    if arch.vocab + padding == saved.vocab:
        saved = dataclasses.replace(saved, vocab=arch.vocab)
    return model_config.differences(arch, saved)


def _check_agreement(arch: Arch, saved: Arch, vocab_multiple: int, whose: str, name: str) -> None:
    keys = model_config.SIZES | model_config.OPTIONAL
    conflicts = [
        f"{keys.get(field, field)} is {configured!r}, not {trained!r}"
        for field, (configured, trained) in _disagreements(arch, saved, vocab_multiple).items()
    ]
    if conflicts:
        raise InputError(
            f"The config {whose} disagrees with {name}: {'; '.join(conflicts)}. "
            "Give --like a config with the checkpoint's values."
        )


def _run_config(store: Reader, files: Mapping[str, FileInfo]) -> Any:
    if RUN_CONFIG not in files:
        return None
    return read_yaml(store, RUN_CONFIG, files[RUN_CONFIG])


def _unknown_trainer_keys(trainer: Any) -> list[str]:
    return [f"model.{key}" for key in trainer if key not in _TRAINER_KEYS] if isinstance(trainer, dict) else []


def _vocab_multiple(trainer: Any) -> int:
    multiple = _inside(trainer, "make_vocab_size_divisible_by")
    return multiple if type(multiple) is int and 0 < multiple < 2**20 else 1


def _json(store: Reader, files: Mapping[str, FileInfo], path: str) -> dict[str, Any]:
    return read_json(store, path, files[path])


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
