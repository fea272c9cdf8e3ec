"""Megatron's fsdp_dtensor and torch_dcp: a tensor for each layer and expert, under the model's own keys."""

import re

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.inventory import STATE_DROPPED
from reshard.containers import dcp, unpickle
from reshard.errors import InputError, some
from reshard.formats.format import Files
from reshard.formats.megatron.torch_dist.read import from_index
from reshard.storage import Reader

FORMAT = "megatron-fsdp"
_PREFIX = "model."
_COMMON = ("args", "iteration", "checkpoint_version")
_RENAMED = (
    (r"^model\.(module\.)*", ""),
    (r"\.experts\.local_experts\.", ".experts.experts."),
    (r"\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]+)(_[wv])?$", r".experts.experts.\2.\1\3"),
)
_FUSED = re.compile(r"(linear_fc1|in_proj|conv1d)\.(weight|bias)$")


def detect(index: dcp.Index) -> bool:
    """Whether an index with Megatron's keys is of one of these formats, and not of a torch_dist save."""
    wrapped = any(key.startswith(f"{_PREFIX}module.") for key in index.tensors)
    return wrapped or "args" in index.objects


def read(store: Reader, files: Files, reading: ReadOptions, index: dcp.Index) -> Checkpoint:
    """Read it as torch_dist, once its keys have that format's names."""
    common = {key: dcp.read_object(store, index.objects[key]).value for key in _COMMON if key in index.objects}
    kept = {key: tensor for key, tensor in index.tensors.items() if key.startswith((_PREFIX, "optimizer."))}
    tensors = {_in_torch_dist(key): tensor for key, tensor in kept.items()}
    fused = [key for key in tensors if _FUSED.search(key) and not key.startswith("optimizer.")]
    if fused and unpickle.fields(common.get("args")).get("tensor_model_parallel_size") != 1:
        raise InputError(
            f"{store.url} holds {some(fused)} in one piece, and reshard does not know how tensor parallel ranks order "
            "its rows in this format. Load it in the job that wrote it, and save it with --ckpt-format torch_dist."
        )
    objects = {key: blob for key, blob in index.objects.items() if key not in common}
    checkpoint, _ = from_index(store, files, reading, dcp.Index(tensors, objects), common)
    run_state = sorted(index.tensors.keys() - kept.keys())
    if run_state:
        checkpoint.dropped.setdefault(STATE_DROPPED, []).extend(run_state)
    checkpoint.format = FORMAT
    checkpoint.unrunnable = "Megatron loads fsdp_dtensor and torch_dcp only into a model that its FSDP has wrapped"
    return checkpoint


def _in_torch_dist(key: str) -> str:
    for pattern, new in _RENAMED:
        key = re.sub(pattern, new, key)
    return key
