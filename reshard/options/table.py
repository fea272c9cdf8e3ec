"""The table of options. The flags, their help, the checks of their values and each format's options follow from it.

To add an option, write its row in the class for the layer that will use it, and its key in keywords.py.
"""

# ruff: noqa: RUF009  (a row is a dataclass field)

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reshard.engines import ENGINES
from reshard.loaders import LOADERS
from reshard.options import values
from reshard.options.row import Need, Option, Topic, row, rows
from reshard.options.steps import LastSteps, StepRange
from reshard.options.values import CHOICE, COUNT, LARGE_COUNT, SIZE, STORE_OPTIONS, SWITCH, names, text

PathText = str | os.PathLike[str]
StoreSettings = Mapping[str, Any] | None
OnProgress = Callable[[str, int, int], object]

# The commands that share options.
_WRITING = ("convert", "average", "plan")
_CHECKING = (*_WRITING, "verify")
_STREAMING = (*_CHECKING, "diff")
_PLACING = (*_CHECKING, "args", "eval")
_READING = (*_STREAMING, "open")  # `open` is a function, with no command
_OPENING = (*_READING, "args", "eval", "inspect")
_EXPORTING = (*_WRITING, "open")
_FORWARD = ("convert", "plan", "verify")

_MEGATRON = ("megatron", "megatron-legacy")


@dataclass(frozen=True, kw_only=True)
class ForReaders:
    """What a format's reader finds in its ReadOptions."""

    rope_interleaved: bool | None = row(
        values.FALSE_OR_TRUE,
        _OPENING,
        Topic.SOURCE,
        "nanotron's order of RoPE rows: overrides a source, chooses a target.",
        choices=("false", "true"),
    )
    drop_dummy_heads: bool = row(
        SWITCH, _OPENING, Topic.SOURCE, "Drop the heads that only pad a tensor, even if not zero.", default=False
    )


@dataclass(frozen=True, kw_only=True)
class ForPlanner:
    """What the planner finds in its Request."""

    dtype: str = row(
        CHOICE, _EXPORTING, Topic.TARGET, "The weights' type.", default="keep", choices=("keep", "bf16", "fp16", "fp32")
    )
    keep_plain: tuple[str, ...] = row(
        names("PATTERN"), _EXPORTING, Topic.TARGET, "Modules that --dtype leaves unquantised.", default=()
    )
    mtp: str = row(
        CHOICE,
        _OPENING,
        Topic.SOURCE,
        "Multi-token prediction layers. refresh takes their embedding and head from the main ones.",
        default="keep",
        choices=("keep", "drop", "refresh"),
    )
    optimizer: str | None = row(
        CHOICE,
        _CHECKING,
        Topic.TARGET,
        "Optimizer state: kept for the trainer that saved it, else dropped.",
        choices=("keep", "drop"),
    )
    from_master: bool = row(
        SWITCH,
        (*_CHECKING, "open"),
        Topic.TARGET,
        "Take the optimizer's fp32 master weights as the source's model.",
        default=False,
        needs=(Need.B,),
    )


@dataclass(frozen=True, kw_only=True)
class ForWriters:
    """What a format's writer finds in its WriteOptions. None leaves the choice to the format."""

    loader: str | None = row(
        CHOICE,
        (*_EXPORTING, "args"),
        Topic.TARGET,
        "The program that will load the output. It decides orders, names and keys.",
        choices=(*LOADERS, *ENGINES),
        formats=(*_MEGATRON, "hf", "peft"),
    )
    model_class: str | None = row(
        CHOICE,
        (*_WRITING, "args"),
        Topic.TARGET,
        "How Megatron numbers the layers; as that tool does unless given.",
        choices=("gpt", "hybrid"),
        formats=_MEGATRON,
    )
    layer_spec: str | None = row(
        CHOICE,
        _WRITING,
        Topic.TARGET,
        "Whose key names to write: both for torch_dist, te for rank files.",
        choices=("te", "local", "both"),
        formats=_MEGATRON,
    )
    experts: str | None = row(
        CHOICE,
        _WRITING,
        Topic.TARGET,
        "Expert names in rank files: grouped with te, else sequential.",
        choices=("grouped", "sequential"),
        formats=_MEGATRON,
    )
    key_scheme: str = row(
        CHOICE,
        _WRITING,
        Topic.TARGET,
        "The keys of torch_dist.",
        default="auto",
        choices=("auto", "stacked", "per-layer"),
        formats=("megatron",),
    )
    lr: float | None = row(
        values.RATE,
        _WRITING,
        Topic.TARGET,
        "For another trainer's optimizer state: the Megatron job's --lr, or else the source's peak rate.",
        formats=("megatron",),
    )
    min_lr: float | None = row(
        values.RATE, _WRITING, Topic.TARGET, "For that state: the job's --min-lr, or else 0.", formats=("megatron",)
    )
    mtp_module: str | None = row(
        CHOICE,
        _WRITING,
        Topic.TARGET,
        "In rank files: mtp_model_layer, or transformer_layer for megatron-core 0.16.",
        choices=("mtp_model_layer", "transformer_layer"),
        formats=("megatron-legacy",),
    )
    vocab_multiple: int | None = row(
        COUNT,
        _WRITING,
        Topic.TARGET,
        "Pad the vocabulary to this times TP: the source's, or 128.",
        aliases=("--make-vocab-size-divisible-by",),
        formats=_MEGATRON,
    )
    max_shard_size: int = row(
        SIZE, _WRITING, Topic.TARGET, "The largest file of weights.", default="5GB", formats=("hf", "megatron")
    )
    world_size: int | None = row(
        COUNT, _WRITING, Topic.LAYOUT, "The ranks of the verl job that will load the output.", formats=("verl",)
    )
    fsdp_size: int | None = row(
        COUNT,
        _WRITING,
        Topic.LAYOUT,
        "How many of those share one copy of the model: as in the source, or all.",
        formats=("verl",),
    )


def _layout_row(syntax: values.Syntax, help: str, *aliases: str, default: bool | None = None) -> Any:
    """A field of Layout, which takes it by name. The aliases are Megatron's flags."""
    return row(syntax, _PLACING, Topic.LAYOUT, help, default=default, aliases=aliases, needs=(Need.B,))


def _edit_row(syntax: values.Syntax, help: str, **details: Any) -> Any:
    """Those that name an `edit` are made in the order of their rows."""
    return row(syntax, _READING, Topic.EDITS, help, needs=(Need.B,), **details)


@dataclass(frozen=True, kw_only=True)
class OptionTable(ForWriters, ForPlanner, ForReaders):
    """The value of every option, as the functions of reshard.api find it."""

    to: str | None = row(CHOICE, _WRITING, Topic.TARGET, "The target's format.", required=True)
    overwrite: bool = row(SWITCH, _WRITING, Topic.TARGET, "Replace what reshard wrote there before.", default=False)
    weights: str | Sequence[float] | None = row(
        text("1,1,2"), ("average", "plan"), Topic.TARGET, "Each source's share of an average; equal unless given."
    )

    tp: int | None = _layout_row(COUNT, "Tensor parallel size.", "--tensor-model-parallel-size")
    pp: int | None = _layout_row(COUNT, "Pipeline parallel size.", "--pipeline-model-parallel-size")
    vpp: int | None = _layout_row(
        COUNT,
        "Virtual stages on each pipeline rank.",
        "--virtual-pipeline-model-parallel-size",
        "--num-virtual-stages-per-pipeline-rank",
    )
    ep: int | None = _layout_row(COUNT, "Expert parallel size.", "--expert-model-parallel-size")
    etp: int | None = _layout_row(
        COUNT, "Tensor parallel size of the experts; TP unless given.", "--expert-tensor-parallel-size"
    )
    first_stage_layers: int | None = _layout_row(
        COUNT, "Layers in the first pipeline stage.", "--decoder-first-pipeline-num-layers"
    )
    last_stage_layers: int | None = _layout_row(
        COUNT, "Layers in the last pipeline stage.", "--decoder-last-pipeline-num-layers"
    )
    count_embedding: bool = _layout_row(
        SWITCH, "Count the embedding as a layer.", "--account-for-embedding-in-pipeline-split", default=False
    )
    count_loss: bool = _layout_row(
        SWITCH, "Count the loss as a layer.", "--account-for-loss-in-pipeline-split", default=False
    )
    pipeline_layout: str | None = _layout_row(
        text("TEXT"), "Each stage, as in 'Et|tt|tt|L'.", "--pipeline-model-parallel-layout"
    )

    like: PathText | None = row(
        text("HF_DIR"), _OPENING, Topic.SOURCE, "Config, tokenizer and side files, for a source that lacks them."
    )
    family: str | None = row(
        text("NAME|auto"),
        ("convert", "plan"),
        Topic.SOURCE,
        "Convert an unknown model_type as this family, if the forward check then passes.",
    )
    iteration: int | list[int] | str | StepRange | LastSteps | None = row(
        values.ITERATIONS,
        _OPENING,
        Topic.SOURCE,
        "A run's step, or latest. convert and average also take all, 100,200, 100-300 or last:3.",
    )
    adapter: PathText | None = row(
        text("PATH"),
        _OPENING,
        Topic.SOURCE,
        "A LoRA adapter to merge into the source: PEFT, ms-swift, Megatron Bridge or verl.",
        needs=(Need.B,),
    )
    src_options: StoreSettings = row(STORE_OPTIONS, _OPENING, Topic.SOURCE, "An fsspec option for the source.")

    layers: tuple[int, ...] | None = _edit_row(
        values.LAYERS, "Take only these layers, counted from 0, and renumber them.", edit="reshard.edits.layers:cut"
    )
    fill_from: PathText | None = _edit_row(
        text("BASE"), "Take MTP layers and a vision tower that the source lacks from this model."
    )
    vocab_size: int | None = _edit_row(
        LARGE_COUNT,
        "Resize the embedding and the head. New rows are the mean of the old ones.",
        edit="reshard.edits.vocabulary:resized",
    )
    set: Mapping[str, Any] = _edit_row(
        values.SETTINGS, "Change a config key to a JSON value.", default=(), edit="reshard.edits.settings:with_settings"
    )

    data: PathText | None = row(
        text("FILE"),
        ("eval",),
        Topic.DATA,
        "Text, or JSON Lines with text, or with input_ids and labels.",
        required=True,
    )
    data_options: StoreSettings = row(STORE_OPTIONS, ("eval",), Topic.DATA, "An fsspec option for the data file.")
    dp: int = row(COUNT, ("eval",), Topic.DATA, "The least data parallel size.", default=1)
    eval_dtype: str = row(
        CHOICE,
        ("eval",),
        Topic.DATA,
        "The type to compute in.",
        default="fp32",
        choices=("fp32", "bf16"),
        keyword="dtype",
    )
    sequence_length: int | None = row(
        LARGE_COUNT, ("eval",), Topic.DATA, "Tokens in a window: 2048, or the model's limit."
    )
    batch_size: int | None = row(
        LARGE_COUNT, ("eval",), Topic.DATA, "Windows in a microbatch: as many as make 2048 tokens."
    )

    verify: str = row(
        CHOICE,
        _EXPORTING,
        Topic.CHECKS,
        "How to prove the result.",
        default="bytes",
        choices=("bytes", "none", "forward"),
    )
    level: str = row(
        CHOICE,
        ("verify",),
        Topic.CHECKS,
        "forward also runs both models.",
        default="bytes",
        choices=("bytes", "forward"),
        needs=(Need.B,),
    )
    accept: tuple[str, ...] = row(
        names("NAME"),
        (*_CHECKING, "args", "open"),
        Topic.CHECKS,
        "Go on despite a difference that a refusal names.",
        default=(),
    )
    device: str = row(
        CHOICE,
        (*_FORWARD, "eval"),
        Topic.CHECKS,
        "Where models run. auto takes GPUs where there are any.",
        default="auto",
        choices=("auto", "cpu", "gpu"),
        needs=(Need.B, Need.FORWARD),
    )
    verify_dtype: str = row(
        CHOICE,
        _FORWARD,
        Topic.CHECKS,
        "The type that the forward check computes in.",
        default="fp32",
        choices=("fp32", "bf16"),
        needs=(Need.B, Need.FORWARD),
    )
    prompt: str | None = row(
        text("TEXT"),
        _FORWARD,
        Topic.CHECKS,
        "The forward check's prompt, in place of the built-in one.",
        needs=(Need.B, Need.FORWARD),
    )

    dst_options: StoreSettings = row(
        STORE_OPTIONS,
        (*_STREAMING, "clean"),
        Topic.RUNNING,
        "An fsspec option for the target, or for B.",
        needs=(Need.B,),
    )
    executor: str = row(
        CHOICE,
        (*_STREAMING, "eval"),
        Topic.RUNNING,
        "auto is Ray inside a Ray job or with RAY_ADDRESS.",
        default="auto",
        choices=("auto", "ray", "local"),
    )
    workers: int | None = row(COUNT, _READING, Topic.RUNNING, "How many workers; from the CPUs at hand unless given.")
    memory_per_worker: int = row(
        SIZE, _READING, Topic.RUNNING, "The most memory that one worker may use.", default="512MiB"
    )
    nodes: int | None = row(LARGE_COUNT, ("plan",), Topic.RUNNING, "Project the time on this many nodes.")
    node_cpus: int = row(
        LARGE_COUNT, ("plan",), Topic.RUNNING, "CPUs on each of those nodes.", default=64, needs=(Need.NODES,)
    )
    node_gbit: float = row(
        values.AMOUNT, ("plan",), Topic.RUNNING, "Each node's network, in Gbit/s.", default=100, needs=(Need.NODES,)
    )

    report: PathText | None = row(
        text("FILE.html"), _CHECKING, Topic.OUTPUT, "Also write the result as one self-contained page."
    )
    progress: bool = row(SWITCH, (*_STREAMING, "eval"), None, "Print progress on standard error.", default=False)
    on_progress: OnProgress | None = row(values.OBJECT, _STREAMING, None, "Called as each stage begins and advances.")


OPTIONS = rows(OptionTable)


def options_of(command: str) -> dict[str, Option]:
    """The options that a command takes, by the names of their fields."""
    return {name: option for name, option in OPTIONS.items() if command in option.commands}
