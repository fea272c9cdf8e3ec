"""The Megatron-LM arguments under which an opened checkpoint loads."""

from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import InputError
from reshard.formats.megatron import builds, familyless
from reshard.formats.megatron.args import repeated_mtp
from reshard.formats.megatron.args.hybrid import as_built
from reshard.formats.megatron.args.write import layout_args
from reshard.formats.megatron.common_state import kept_args, language_args, storage_args, vocab_multiple, vocab_rows
from reshard.formats.megatron.parallel import checked_stages
from reshard.formats.megatron.params import Params
from reshard.layout import Layout
from reshard.loaders import LOADERS, Build


def loading_args(checkpoint: Checkpoint, layout: Layout, build: Build | None = None) -> dict[str, Any]:
    arch = checkpoint.model.arch
    saved = checkpoint.saved_run.args
    details = checkpoint.details
    params = Params(arch, build or builds.saved(checkpoint))
    stages = checked_stages(params, layout)
    title = LOADERS[params.build.loader].title
    if not builds.as_core(checkpoint.model, params.build):
        remedy = "Convert it with --loader megatron." if checkpoint.model.family.in_core else "Load it there."
        raise InputError(
            f"{title} builds {checkpoint.model.family.model_type} from modules that Megatron-LM lacks. {remedy}"
        )
    multiple = vocab_multiple(saved)
    rows = saved.get("padded_vocab_size")
    if not rows or rows % layout.tp:
        rows = vocab_rows(arch.vocab, multiple, layout.tp)
    legacy = checkpoint.format == "megatron-legacy"
    te = details.layer_spec != "local"
    grouped = details.experts != "sequential" and te and bool(arch.moe_layers)
    dtype = checkpoint.main_dtype
    if checkpoint.model.family_name is None:
        args = familyless.loading_args(arch, saved)
    else:
        args = language_args(checkpoint.model, saved)
    args |= kept_args(params, saved) | layout_args(layout)
    if (params.listed or details.key_scheme == "per-layer") and len(arch.moe_layers) == arch.layers > 0:
        args["moe_layer_freq"] = [1] * arch.layers  # any list makes Megatron ask for per-layer keys
    if layout.tp > 1 and any(one.SEQUENCE_PARALLEL for one in params.blocks):
        args["sequence_parallel"] = True
    return (
        repeated_mtp.by_depths(as_built(args, params, stages), saved)
        | storage_args(dtype if dtype in ("fp16", "fp32") else "bf16", "torch" if legacy else "torch_dist", te, grouped)
        | {"padded_vocab_size": rows, "make_vocab_size_divisible_by": multiple}
    )
