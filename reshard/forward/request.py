"""What a forward check is told about a checkpoint. Nothing here comes from reshard's weight tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.containers.sharded import Arrays
from reshard.layout import Layout
from reshard.loaders import CORE
from reshard.storage import Reader

MEGATRON = ("megatron", "megatron-legacy")


class Sizes(NamedTuple):
    """A language model's sizes, in any format. They plan a check and cut adapters: no model is built from them."""

    layers: int  # as transformers counts them
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocabulary: int
    tied: bool = False  # the head is the embedding
    experts: int = 0
    expert_ffn: int = 0
    mtp_layers: int = 0  # those that are stored, however often a run repeats them


class RequestedEdits(NamedTuple):
    """What the user has asked to change in a Hugging Face side. Its config says so already."""

    layers: tuple[int, ...] = ()  # those that are kept
    resized: bool = False  # its tables may have another vocabulary than the config
    base: tuple[Reader, Mapping[str, Any]] | None = None  # the folder and config of a model that gives missing parts


@dataclass(frozen=True)
class Side:
    """One of the two checkpoints of a comparison, or the one of an eval."""

    format: str  # "hf", "megatron" (torch_dist), "megatron-legacy" or "nanotron"
    store: Reader  # the folder that holds the weights: for Megatron, the iteration's
    layout: Layout  # the layout to run: as saved, or as the user asked
    config: Mapping[str, Any]  # the Hugging Face config.json: its own, or that of --like, or one made from its args
    side_files: Mapping[str, bytes]  # tokenizer, chat template and so on, by their Hugging Face names
    sizes: Sizes
    has_multipliers: bool = False  # its config scales the embedding, the residual stream, attention or the logits
    # Only Megatron's formats have these: first as `reshard args` gives them, then as driver/saved.py reads them.
    megatron_args: Mapping[str, Any] = field(default_factory=dict)
    loader: str = CORE  # the tool that builds the model, and so names the tensors of its tower
    flags: tuple[str, ...] | None = None  # the words of `reshard args`, where the loader builds the model from those
    adapter: Reader | None = None  # the folder of a LoRA adapter, which is merged into the weights as they are read
    rope_interleaved: bool | None = None  # for nanotron: the user's word, where it overrules the checkpoint's
    unmapped: tuple[str, ...] = ()  # saved settings that the converter found no place for
    unknown_keys: tuple[str, ...] = ()  # and such keys of the config, by their dotted names
    arrays: Arrays | None = None  # a trainer's shards under transformers' names, in place of Hugging Face files
    edits: RequestedEdits = field(default_factory=RequestedEdits)
    accepted: tuple[str, ...] = ()  # the names of the differences to leave out of a comparison
    is_guessed: bool = False  # its model_type has no family, so the check has never met its class
    is_target: bool = False  # it runs as its loader would build it. A reference runs as it was saved
    stock_modules: bool = False  # nothing says that its loader has other modules than the installed megatron-core's
    latent_norm_epsilon: float | None = None  # for transformers, in place of the one that its code fixes

    @property
    def is_megatron(self) -> bool:
        """Whether megatron-core runs it. transformers runs every other format."""
        return self.format in MEGATRON
