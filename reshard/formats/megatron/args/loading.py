"""The Megatron-LM arguments under which an opened checkpoint loads."""

from collections import Counter
from typing import Any

from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.megatron.args.write import layout_args
from reshard.formats.megatron.common_state import language_args, storage_args, vocab_multiple, vocab_rows
from reshard.formats.megatron.parallel import checked_stages
from reshard.layout import Layout


def loading_args(checkpoint: Checkpoint, layout: Layout) -> dict[str, Any]:
    arch, saved, details = checkpoint.model.arch, checkpoint.settings, checkpoint.details
    checked_stages(arch, layout)
    if loader := details.get("loader"):
        raise InputError(
            f"{checkpoint.store.url} has its tensors in the order of {loader}, whose own modules megatron-core and "
            "Megatron-LM lack. Convert it with --to megatron, and use that."
        )
    multiple = vocab_multiple(saved)
    rows = saved.get("padded_vocab_size")
    if not rows or rows % layout.tp:
        rows = vocab_rows(arch.vocab, multiple, layout.tp)
    legacy = checkpoint.format == "megatron-legacy"
    te = details.get("layer_spec", "te") != "local"
    grouped = details.get("experts", "grouped") == "grouped" and te and bool(arch.moe_layers)
    dtype = Counter(tensor.dtype for tensor in checkpoint.tensors.values()).most_common(1)[0][0]
    args = language_args(arch) | layout_args(layout)
    if details.get("key_scheme") == "per-layer" and len(arch.moe_layers) == arch.layers > 0:
        args["moe_layer_freq"] = [1] * arch.layers  # any list makes Megatron ask for per-layer keys
    return (
        args
        | storage_args(dtype if dtype in ("fp16", "fp32") else "bf16", "torch" if legacy else "torch_dist", te, grouped)
        | {"padded_vocab_size": rows, "make_vocab_size_divisible_by": multiple}
    )
