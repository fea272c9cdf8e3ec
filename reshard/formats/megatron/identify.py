"""Work out which model a Megatron checkpoint holds: from --like, the config that it carries, or its own args."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.containers import unpickle
from reshard.errors import InputError
from reshard.formats.checkpoint import Description, Reading
from reshard.formats.describe import describe, describe_arch, with_mtp
from reshard.formats.megatron import saved
from reshard.formats.megatron.folder import SIDE_FILES
from reshard.formats.side_files import SideFiles
from reshard.storage import FileInfo, Store

RUN_CONFIG = "run_config.yaml"
USUAL_PADDING = 4096  # more spare rows than this suggest that tokens were added


class NoArchitectureError(InputError):
    """The checkpoint needs --like."""


class Identity(NamedTuple):
    model: Description
    args: dict[str, Any]
    iteration: int
    warnings: list[str]


def saved_args(store: Store, files: Mapping[str, FileInfo], common: Mapping[str, Any]) -> dict[str, Any]:
    args = unpickle.fields(common.get("args"))
    if "num_layers" not in args and RUN_CONFIG in files:
        text = bytes(store.read(RUN_CONFIG, 0, *files[RUN_CONFIG]))
        return args | saved.run_config_args(text, store.name(RUN_CONFIG))
    return args


def identify(
    store: Store, files: Mapping[str, FileInfo], common: Mapping[str, Any], reading: Reading, mtp: int, vocab_rows: int
) -> Identity:
    """`mtp` and `vocab_rows` are what the tensors show."""
    args, warnings = saved_args(store, files, common), []
    carried = SideFiles.among(store, files, "tokenizer/") | SideFiles.among(store, files, SIDE_FILES)
    model = describe(carried, reading.like)
    if model is None:
        arch = saved.read_arch(args)
        if arch is None:
            base = next((args[key] for key in ("model", "hf_model_id") if isinstance(args.get(key), str)), None)
            raise NoArchitectureError(
                f"{store.url} does not record its architecture. Give the Hugging Face model that it came from with "
                f"--like HF_DIR.{f' It names the base model {base!r}.' if base else ''}"
            )
        model = describe_arch(dataclasses.replace(arch, mtp_layers=mtp), carried, store.url)
        warnings.append(
            f"The config ({model.family.model_type}, vocabulary {arch.vocab}) was made from Megatron's saved settings. "
            "Give --like HF_DIR for the original config and tokenizer."
        )
    elif conflicts := saved.conflicts(model.arch, args):
        whose = "of --like" if reading.like is not None else f"in {store.name(SIDE_FILES)}"
        raise InputError(
            f"The config {whose} disagrees with the settings that the checkpoint was saved with: "
            f"{'; '.join(conflicts)}. Give --like a config with the checkpoint's values."
        )
    if mtp and "mtp.proj" not in model.family.names:
        if reading.keep_mtp:
            raise InputError(f"{store.url} has MTP layers, which {model.family.model_type} lacks. Use --mtp drop.")
        mtp = 0
    warnings += _check_vocabulary(model.arch.vocab, vocab_rows, args, store.url)
    iteration = common.get("iteration")
    return Identity(with_mtp(model, mtp), args, iteration if type(iteration) is int else 0, warnings)


def _check_vocabulary(vocab: int, rows: int, args: Mapping[str, Any], where: str) -> list[str]:
    trained = args.get("vocab_size")
    if 0 < rows < vocab:
        raise InputError(f"The embedding in {where} has {rows} rows, but vocab_size is {vocab}. Use the right config.")
    if type(trained) is int and vocab < trained <= rows and trained != args.get("padded_vocab_size", rows):
        raise InputError(
            f"{where} was trained with vocab_size {trained}, but the config has {vocab}, which would lose tokens. "
            f"Give --like a config with vocab_size {trained} or more."
        )
    if rows - vocab > USUAL_PADDING and trained != vocab:
        return [f"{rows - vocab} embedding rows beyond the config's vocab_size were taken as padding and dropped."]
    return []
