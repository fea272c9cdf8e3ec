"""Find the checkpoint in a folder and its format, or say what the folder holds instead."""

import re
from collections.abc import Callable, Mapping

from reshard.containers import dcp
from reshard.containers.documents import json_object
from reshard.errors import InputError, some
from reshard.formats import unpublished
from reshard.formats.adapters.megatron import holds_adapter
from reshard.formats.checkpoint import Checkpoint, ReadOptions
from reshard.formats.downloads import check_download
from reshard.formats.hf import files as hf_files
from reshard.formats.hf import read as hf_read
from reshard.formats.hf import write as hf_write
from reshard.formats.megatron.folder import RANK_FILE, TRACKER, TRAIN_STATE, iteration_folder, tracked_folder
from reshard.formats.megatron.legacy import read as ranks_read
from reshard.formats.megatron.legacy import write as ranks_write
from reshard.formats.megatron.torch_dist import read as dist_read
from reshard.formats.megatron.torch_dist import write as dist_write
from reshard.formats.nanotron import folder as nanotron_folder
from reshard.formats.nanotron import read as nanotron_read
from reshard.formats.nanotron import write as nanotron_write
from reshard.formats.side_files import CONFIG, MANIFEST
from reshard.formats.target import Contents, Target, WriteOptions
from reshard.storage import FileInfo, Store

JOURNAL = unpublished.JOURNAL
WRITERS: dict[str, Callable[[Contents, WriteOptions], Target]] = {
    hf_read.FORMAT: hf_write.write,
    dist_read.FORMAT: dist_write.write,
    ranks_read.FORMAT: ranks_write.write,
    nanotron_read.FORMAT: nanotron_write.write,
}
_ADAPTER = "a LoRA adapter, with no base model. Give the base model, and this folder as --adapter"
_NOT_READ = (
    (r"\.gguf$", "a GGUF model. Convert the Hugging Face model that it was made from"),
    (
        r"(_model_states\.pt|zero_to_fp32\.py)$",
        "a DeepSpeed checkpoint. Run its zero_to_fp32.py first",
    ),
    (r"\.(incomplete|aria2)$", "an unfinished download. Finish it"),
    (r"^adapter_config\.json$", _ADAPTER),
    (r"^consolidated.*\.(pth|safetensors)$", "weights in their maker's own format. Download the Hugging Face release"),
)


class ConfigOnlyError(InputError):
    """The folder has a config but no weights, which is enough for a plan."""


def open_checkpoint(store: Store, reading: ReadOptions) -> Checkpoint:
    """Index a checkpoint from its headers, and refuse it unless it is whole."""
    store, files = _weights_folder(store, reading.iteration)
    try:
        warnings = check_download(store, files)
    except InputError as error:
        if CONFIG in files and not hf_files.holds_weights(files):
            raise ConfigOnlyError(str(error)) from None
        raise
    checkpoint = _read(store, files, reading)
    checkpoint.warnings += warnings
    return checkpoint


def _read(store: Store, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    if dist_read.MARKER in files and not hf_files.holds_weights(files):
        _check_backend(store, files)
        try:
            return dist_read.read(store, files, reading)
        except InputError as error:
            if type(error) is InputError and holds_adapter(store, files):
                raise InputError(f"{store.url} holds {_ADAPTER}.") from error
            raise
    if any(RANK_FILE.fullmatch(path) for path in files):
        return ranks_read.read(store, files, reading)
    nanotron = nanotron_folder.holds_weights(files) and nanotron_folder.MODEL_CONFIG in files
    if hf_files.holds_weights(files) and (CONFIG in files or not nanotron):  # or they wait to replace nanotron's
        checkpoint = hf_read.read(store, files, reading)
        checkpoint.warnings += hf_files.passed_over(store, files)
        return checkpoint
    if nanotron:
        return nanotron_read.read(store, files, reading)
    raise (ConfigOnlyError if CONFIG in files else InputError)(_what_instead(store, files))


def _weights_folder(store: Store, iteration: int | None) -> tuple[Store, dict[str, FileInfo]]:
    if iteration is not None:
        folder, named_by = nanotron_folder.step_folder(store, iteration) or iteration_folder(iteration), "--iteration"
    elif (tracker := store.get(TRACKER)) is not None:
        folder, named_by = tracked_folder(tracker, store.name(TRACKER)), TRACKER
    elif step := nanotron_folder.step_folder(store, None):
        folder, named_by = step, nanotron_folder.TRACKER
    else:
        files = store.files()
        refuse_unpublished(store, files)
        only = _iterations(files)
        # Megatron's vision converter writes one iteration and no tracker.
        if len(only) == 1 and all(path.startswith(only[0]) for path in files if not path.endswith(".DS_Store")):
            return store.child(only[0]), store.child(only[0]).files()
        return store, files
    files = store.child(folder).files()
    if named_by != TRACKER:
        refuse_unpublished(store.child(folder), files)
    if files.keys() - {dist_read.COMMON}:
        return store.child(folder), files
    above = store.files()
    refuse_unpublished(store, above)
    if hf_files.holds_weights(above) and iteration is None:  # ms-swift can save this way
        return store, above
    if steps := nanotron_folder.steps(above):
        raise InputError(f"{store.url} has no step {iteration}. It has {some(steps)}: choose one with --iteration.")
    if others := [name for name in _iterations(above) if name != folder]:
        remedy = f"The run has {some(others)}: give one of those folders."
    elif iteration is not None and above:
        remedy = "There are no other iterations, so leave --iteration out, or give the run's folder."
    else:
        remedy = "There are no other iterations. Check the path, and copy the whole run."
    raise InputError(f"{named_by} names {folder}, but {store.name(folder)} is missing or holds no weights. {remedy}")


def refuse_unpublished(store: Store, files: Mapping[str, FileInfo]) -> None:
    """Refuse a conversion's target until it has the file that is written last. A lone model.safetensors is not that."""
    if files.keys() & {CONFIG, TRACKER, dcp.INDEX, nanotron_folder.MODEL_CONFIG}:
        return
    claimed = any(path.startswith(JOURNAL + unpublished.CLAIM) for path in files)
    if claimed or MANIFEST in files:
        unpublished.refuse_target(store, claimed)
    else:
        unpublished.refuse_iteration(store)


def _check_backend(store: Store, files: Mapping[str, FileInfo]) -> None:
    marker = dist_read.MARKER
    backend = json_object(store.read(marker, 0, *files[marker]), store.name(marker)).get("sharded_backend")
    if backend != "torch_dist":
        raise InputError(
            f"{store.url} is a Megatron checkpoint of the kind {backend!r}, which reshard does not read. Load it in "
            "megatron-core 0.15 or older, the last to read zarr, and save it with --ckpt-format torch_dist."
        )
    if dcp.INDEX not in files:
        raise InputError(f"{store.name(dcp.INDEX)} is missing. Copy the checkpoint again, with its hidden files.")


def _iterations(files: Mapping[str, FileInfo]) -> list[str]:
    return sorted({path.split("/")[0] for path in files if re.match(r"(iter_\d+|release)/", path)}, reverse=True)


def _what_instead(store: Store, files: Mapping[str, FileInfo]) -> str:
    if not files:
        return f"{store.url} does not exist or is empty. Check the path."
    if any(path.startswith(JOURNAL) for path in files):
        return f"{store.url} is an unfinished conversion. Run the same reshard convert command again to finish it."
    if dcp.INDEX in files:
        return (
            f"{store.url} has no {dist_read.MARKER}: it is an fsdp_dtensor or plain DCP checkpoint, or its save did "
            "not finish. Load it in the job that wrote it, and save it with --ckpt-format torch_dist."
        )
    if iterations := _iterations(files):
        return f"{store.url} has no {TRACKER}. Give one of its folders, such as {iterations[0]!r}."
    if nanotron_folder.holds_weights(files):
        return f"{store.name(nanotron_folder.MODEL_CONFIG)} is missing. Copy the whole checkpoint."
    if steps := nanotron_folder.steps(files):
        return (
            f"{store.name(nanotron_folder.TRACKER)} is missing, or names no finished step. "
            f"Give one of the run's folders, such as {steps[0]!r}, or --iteration."
        )
    for pattern, text in _NOT_READ:
        if found := next((path for path in files if re.search(pattern, path)), None):
            return f"{store.url} holds {found!r}: {text}."
    if CONFIG in files:
        loose = sorted(path for path in files if path.endswith(".safetensors") and "/" not in path)
        other = f" If the weights are {some(loose)}, {hf_files.REINDEX}" if loose else ""
        return f"{store.url} has a config but no {hf_files.SINGLE} or {hf_files.INDEX}. Finish the download.{other}"
    return (
        f"{store.url} holds no Hugging Face, Megatron or nanotron checkpoint. "
        f"Give the folder that has {CONFIG}, {TRACKER} or {nanotron_folder.MODEL_CONFIG}."
    )


def is_entry_file(path: str) -> bool:
    """Whether a loader takes this file as a sign that a checkpoint is there."""
    name = path.rpartition("/")[2]
    return path in (CONFIG, nanotron_folder.MODEL_CONFIG, *hf_files.ENTRY_FILES) or name in (
        TRACKER,
        nanotron_folder.TRACKER,
        TRAIN_STATE,
        dist_read.MARKER,
        dcp.INDEX,
    )
