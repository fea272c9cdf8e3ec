"""Which models nanotron computes faithfully, and at which layouts."""

import dataclasses
import itertools

from reshard.blocks import in_format
from reshard.errors import InputError
from reshard.formats.nanotron.folder import MODEL_CONFIG
from reshard.formats.nanotron.model_config import differences, read_arch, write_config
from reshard.layout import Layout, nearest
from reshard.model import Arch

_ACTIVATIONS = ("silu", "swish", "relu", "relu2", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu")
_ELSEWHERE = "Use --to megatron or --to hf."
_UNSCALED = (
    f"{_ELSEWHERE} To train it in nanotron all the same, with unscaled positions, remove the scaling from the source's "
    "config.json and keep its rope_theta."
)
_LACKS = {
    "rope_scaling": "it ignores this RoPE scaling (rope_scaling)",
    "causal": "it always hides later tokens (is_causal)",
    "rope_fraction": "it rotates the whole of each head (partial_rotary_factor)",
    "head_dim": "its heads always share out the hidden size (head_dim)",
    "out_bias": "it has no bias on attention's output (attention_bias)",
    "mlp_bias": "it has no biases in the MLP",
    "qk_norm": "it has no norm on queries and keys",
    "window_layers": "its sliding window is on every layer or on none",
    "normalise_top_k": "it never renormalises the chosen experts' weights (norm_topk_prob)",
    "shared_gate": "its shared expert always has a gate",
    "labels": "it has no classifier head",
}


def check_model(arch: Arch) -> None:
    """Refuse an architecture unless the config that we would write means exactly that to nanotron."""
    if arch.vision:
        raise InputError(f"nanotron would not compute this model: it has no vision tower. {_ELSEWHERE}")
    if lacking := [block.title for block in arch.blocks if not in_format(type(block), "nanotron")]:
        faults = [f"it has no {title}" for title in lacking]
    elif arch.hidden % (2 * arch.heads):
        faults = [_LACKS["head_dim"]]
    else:
        lost = differences(arch, read_arch(write_config(arch, False, {}), MODEL_CONFIG))
        faults = [text for field, text in _LACKS.items() if field in lost]
        if not faults:
            faults = [f"it has no setting for {field.replace('_', ' ')}" for field in lost]
    if arch.activation not in _ACTIVATIONS:
        faults.append(f"it lacks the activation {arch.activation[:40]!r}")
    if faults:
        remedy = _UNSCALED if faults == [_LACKS["rope_scaling"]] else _ELSEWHERE
        raise InputError(f"nanotron would not compute this model: {'; '.join(faults)}. {remedy}")


def check_layout(arch: Arch, layout: Layout) -> None:
    if layout.ep > 1 or layout.etp not in (1, layout.tp):
        raise InputError("nanotron keeps all experts whole on every rank. Leave out --ep and --etp, or give them as 1.")
    if dataclasses.replace(layout, etp=0) != Layout(layout.tp, layout.pp):
        raise InputError(
            "nanotron places the layers on its stages by itself, and has no virtual stages. "
            f"Give --pp {layout.pp} with no --vpp and no placement flag."
        )
    if fault := tp_fault(arch, layout.tp):
        legal = [tp for tp in range(1, arch.kv_heads + 1) if not tp_fault(arch, tp)]
        raise InputError(
            f"nanotron cannot cut {fault} at TP {layout.tp}. The nearest legal is --tp {nearest(layout.tp, legal)}."
        )
    if layout.pp > arch.layers + 1:
        raise InputError(
            f"{arch.layers} layers and a head cannot fill {layout.pp} pipeline stages. "
            f"The nearest legal is --pp {arch.layers + 1}."
        )


def tp_fault(arch: Arch, tp: int) -> str | None:
    """A phrase for the first size that this TP does not divide, if there is one."""
    sizes = {"attention heads": arch.heads, "KV heads": arch.kv_heads, "shared expert columns": arch.shared_ffn}
    if len(arch.moe_layers) < arch.layers:
        sizes["MLP columns"] = arch.ffn
    return next((f"the {size} {name}" for name, size in sizes.items() if size % tp), None)


def block_stages(arch: Arch, vocab_rows: int, pp: int) -> list[int]:
    """The stage of each of params.blocks. A stage ends with the block that takes it past its share of the work."""
    layer = arch.hidden * (4 * arch.hidden + 3 * arch.ffn)
    costs = [0, *[layer] * arch.layers, 0, vocab_rows * arch.hidden]
    stages = []
    stage = 0
    total = sum(costs)
    for done in itertools.accumulate(costs):
        stages.append(stage)
        if done > total * ((stage + 1) / pp):  # in floating point, so that a tie falls as it does in nanotron
            stage += 1
    return stages
