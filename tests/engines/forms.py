"""The columns of the matrix: what is converted, with which options, and whose logits are right for the result."""

import functools
import re
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch

import reshard
from reshard.families.registry import BUILT_IN, MULTIMODAL
from tests.engines import models, reference, twins
from tests.engines.expected import CONTROL
from tests.engines.verdict import Verdict
from tests.support import peers, weights

QUANTISED = ("fp8", "fp8-ue8m0", "int4", "mxfp4", "mxfp8", "nvfp4")
KINDS = {kind.model_type: kind for kind in (*BUILT_IN, *MULTIMODAL.values())}
# They have no spelling for quantised experts.
KEEP_PLAIN = {"granitemoe": ["experts"], "gemma4": ["experts"], "muse_spark": ["experts"]}
# Other cuts drop the first layer, which moves every pattern. These families refuse that.
CUTS = {"beam": [0], "kimi_k3": [0, 1, 2], "qwen3_vl": [0, 1, 3], "qwen3_vl_moe": [0, 1, 3]}
# SGLang builds Llama 4's tower only if an index of shards names it, as at any real size.
ALWAYS = {"llama4": {"max_shard_size": "2MB"}}
# Bridge's saves of these have widths that an engine refuses.
_NOT_FROM_BRIDGE = {"glm_moe_dsa", "nemotron_h", *twins.CONFIGS}


@dataclass(frozen=True)
class Export:
    source: Path
    options: dict = field(default_factory=dict)
    right: Path | torch.Tensor | None = None  # the model that it must compute; None is its own values in fp32
    to: str = "hf"


class Row:
    """A twin, and the other checkpoints of the same model. Each is made when a form first needs it."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.twin = models.save(folder / "hf", name)
        self.controls: dict[str, Verdict] = {}  # the twin's, by loader

    @functools.cached_property
    def megatron(self) -> Path:
        """A Megatron checkpoint that carries no Hugging Face files."""
        run = self.folder / "megatron"
        build = KINDS[weights.config(self.twin)["model_type"]].builds[0]
        peers.convert_accepting(self.twin, run, "megatron", loader=build.loader)
        shutil.rmtree(next(run.glob("iter_*/huggingface")))
        return run

    @functools.cached_property
    def adapter(self) -> tuple[Path, torch.Tensor]:
        """PEFT's adapter on the attention and the dense MLPs, and PEFT's logits."""
        model, _ = reference.load(self.twin)
        targets = [
            name
            for name, module in model.named_modules()
            if re.search(r"(self_attn|mlp)\.([qkvo]|gate|up|down)_proj$", name) and "vis" not in name
        ]
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, init_lora_weights=False)
            adapted = peft.get_peft_model(model, settings).eval()
            adapted.save_pretrained(self.folder / "adapter")
        logits = reference.forward(adapted)
        assert reference.error(reference.logits(self.twin), logits) > 0.4, "The adapter changes too little to be seen"
        return self.folder / "adapter", logits


def _with_like(row: Row) -> Export:
    return Export(row.megatron, {"like": row.twin}, row.twin)


def _without_like(row: Row) -> Export:
    name = f"bridge_{row.name}"
    if name not in peers.BRIDGE or row.name in _NOT_FROM_BRIDGE:
        return Export(row.megatron, right=row.twin)
    saved = peers.unpack(name, row.folder)
    return Export(saved / "torch_dist", right=saved / "hf")


def _in_dtype(dtype: str, row: Row) -> Export:
    if dtype in QUANTISED:
        return Export(row.twin, {"dtype": dtype, "keep_plain": KEEP_PLAIN.get(row.name, [])})
    return Export(row.twin, {"dtype": dtype}, row.twin)


def _cut(row: Row) -> Export:
    but_the_first = list(range(1, reshard.inspect(row.twin).layers))
    return Export(row.twin, {"layers": CUTS.get(row.name, but_the_first)})


def _resized(row: Row) -> Export:
    return Export(row.twin, {"vocab_size": 333})


def _merged(row: Row) -> Export:
    folder, logits = row.adapter
    return Export(row.twin, {"adapter": folder, "dtype": "fp32"}, logits)


def _unmerged(row: Row) -> Export:
    folder, logits = row.adapter
    return Export(row.twin, {"adapter": folder}, logits, to="peft")


FORMS: dict[str, Callable[[Row], Export]] = {
    CONTROL: lambda row: Export(row.twin, right=row.twin),
    "like": _with_like,
    "no-like": _without_like,
    "parts": _with_like,
    "fp16": functools.partial(_in_dtype, "fp16"),
    **{dtype: functools.partial(_in_dtype, dtype) for dtype in QUANTISED},
    "cut": _cut,
    "vocab": _resized,
    "merged": _merged,
    "lora": _unmerged,
}
