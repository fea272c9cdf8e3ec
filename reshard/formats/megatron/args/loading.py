"""The Megatron-LM arguments under which an opened checkpoint loads."""

from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.errors import InputError
from reshard.formats.megatron import builds, familyless
from reshard.formats.megatron.args import repeated_mtp
from reshard.formats.megatron.args.hybrid import as_built
from reshard.formats.megatron.args.layout import layout_args
from reshard.formats.megatron.common_state import kept_args, language_args, storage_args, vocab_multiple, vocab_rows
from reshard.formats.megatron.parallel import checked_stages
from reshard.formats.megatron.params import Params
from reshard.layout import Layout
from reshard.loaders import LOADERS, Build


def loading_args(checkpoint: Checkpoint, layout: Layout, build: Build | None = None) -> dict[str, Any]:
    """The arguments for a job of this layout and build. Without a build, it is the one that saved the checkpoint."""
    arch = checkpoint.model.arch
    saved = checkpoint.saved_run.args
    params = Params(arch, build or builds.saved(checkpoint))
    stages = checked_stages(params, layout)
    _require_core_modules(checkpoint.model, params.build)
    if checkpoint.model.family_name is None:
        args = familyless.loading_args(arch, saved)
    else:
        args = language_args(checkpoint.model, saved)
    args |= kept_args(params, saved)
    args |= layout_args(layout)
    keys_by_layer = params.listed or checkpoint.details.key_scheme == "per-layer"
    if keys_by_layer and len(arch.moe_layers) == arch.layers > 0:
        args["moe_layer_freq"] = [1] * arch.layers  # any list makes Megatron ask for per-layer keys
    if layout.tp > 1 and not all(block.SUPPORT.tp_alone for block in params.blocks):
        args["sequence_parallel"] = True
    args = repeated_mtp.by_depths(as_built(args, params, stages), saved)
    return args | _storage_args(checkpoint) | _vocabulary_args(checkpoint, layout)


def _require_core_modules(model: Description, build: Build) -> None:
    if builds.as_core(model, build):
        return
    title = LOADERS[build.loader].title
    remedy = "Convert it with --loader megatron." if model.family.in_core else "Load it there."
    raise InputError(f"{title} builds {model.family.model_type} from modules that Megatron-LM lacks. {remedy}")


def _storage_args(checkpoint: Checkpoint) -> dict[str, Any]:
    dtype = checkpoint.main_dtype
    if dtype not in ("fp16", "fp32"):
        dtype = "bf16"
    ckpt_format = "torch" if checkpoint.format == "megatron-legacy" else "torch_dist"
    te = checkpoint.details.layer_spec != "local"
    grouped = te and checkpoint.details.experts != "sequential" and bool(checkpoint.model.arch.moe_layers)
    args = storage_args(dtype, ckpt_format, te, grouped)
    if ckpt_format == "torch_dist" and checkpoint.saved_run.drops_extra_state:
        args["ckpt_drop_redundant_extra_state"] = True  # or the job would ask for what was never saved
    return args


def _vocabulary_args(checkpoint: Checkpoint, layout: Layout) -> dict[str, Any]:
    """The saved padding stands while TP divides it."""
    saved = checkpoint.saved_run.args
    multiple = vocab_multiple(saved)
    rows = saved.get("padded_vocab_size")
    if not rows or rows % layout.tp:
        rows = vocab_rows(checkpoint.model.arch.vocab, multiple, layout.tp)
    return {"padded_vocab_size": rows, "make_vocab_size_divisible_by": multiple}
