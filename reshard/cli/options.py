"""The flags that several commands share, and the decorator that adds them to a command."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from reshard.cli.output import failures
from reshard.errors import InputError

Command = Callable[..., None]
Group = Sequence[inspect.Parameter]


def _flag(name: str, kind: Any, default: Any, metavar: str | None, help: str, *aliases: str) -> inspect.Parameter:
    spelt = "--" + name.replace("_", "-").replace("-options", "-option")
    option = typer.Option(spelt, *aliases, help=help, metavar=metavar)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _count(name: str, help: str, *aliases: str) -> inspect.Parameter:
    return _flag(name, int | None, None, "N", help, *aliases)


def _text(name: str, default: str | None, metavar: str, help: str, *aliases: str) -> inspect.Parameter:
    return _flag(name, str | None, default, metavar, help, *aliases)


def _switch(name: str, help: str, *aliases: str) -> inspect.Parameter:
    return _flag(name, bool, False, None, help, *aliases)


LAYOUT: Group = (
    _count("tp", "Tensor parallel size.", "--tensor-model-parallel-size"),
    _count("pp", "Pipeline parallel size.", "--pipeline-model-parallel-size"),
    _count(
        "vpp",
        "Virtual stages on each pipeline rank.",
        "--virtual-pipeline-model-parallel-size",
        "--num-virtual-stages-per-pipeline-rank",
    ),
    _count("ep", "Expert parallel size.", "--expert-model-parallel-size"),
    _count("etp", "Tensor parallel size of the experts; TP unless given.", "--expert-tensor-parallel-size"),
    _count("first_stage_layers", "Layers in the first pipeline stage.", "--decoder-first-pipeline-num-layers"),
    _count("last_stage_layers", "Layers in the last pipeline stage.", "--decoder-last-pipeline-num-layers"),
    _switch("count_embedding", "Count the embedding as a layer.", "--account-for-embedding-in-pipeline-split"),
    _switch("count_loss", "Count the loss as a layer.", "--account-for-loss-in-pipeline-split"),
    _text("pipeline_layout", None, "TEXT", "Each stage, as in 'Et|tt|tt|L'.", "--pipeline-model-parallel-layout"),
)
SOURCE: Group = (
    _text("like", None, "HF_DIR", "Config, tokenizer and side files, for a source that lacks them."),
    _count("iteration", "Which iteration of a Megatron run; the tracker's unless given."),
    _text("mtp", "keep", "keep|drop", "What to do with multi-token prediction layers."),
    _text(
        "rope_interleaved", None, "false|true", "nanotron's order of RoPE rows: overrides a source, chooses a target."
    ),
    _text("adapter", None, "PATH", "A LoRA adapter to merge into the source: PEFT, ms-swift or Megatron Bridge."),
    _switch("drop_dummy_heads", "Drop a vision tower's dummy heads even if they are not zero."),
    _flag("src_options", list[str] | None, None, "K=V", "An fsspec option for the source. Repeat for more."),
)
DESTINATION: Group = (
    _flag("dst_options", list[str] | None, None, "K=V", "An fsspec option for the target, or for B. Repeat for more."),
)
OPTIMIZER: Group = (
    _text("optimizer", None, "keep|drop", "Optimizer state: kept between Megatron checkpoints, else dropped."),
    _switch("from_master", "Take the optimizer's fp32 master weights as the source's model."),
)
TARGET: Group = (
    *OPTIMIZER,
    _text("dtype", "keep", "keep|bf16|fp16|fp32|fp8", "The weights' type."),
    _text("layer_spec", None, "te|local|both", "Whose key names to write: both for torch_dist, te for rank files."),
    _text("experts", None, "grouped|sequential", "Expert names in rank files: grouped with te, else sequential."),
    _text("key_scheme", "auto", "auto|stacked|per-layer", "The keys of torch_dist."),
    _text(
        "mtp_module", None, "NAME", "In rank files: transformer_layer up to megatron-core 0.16, else mtp_model_layer."
    ),
    _count(
        "vocab_multiple", "Pad the vocabulary to this times TP: the source's, or 128.", "--make-vocab-size-divisible-by"
    ),
    _text("max_shard_size", "5GB", "SIZE", "The largest safetensors file."),
    _text("verify", "bytes", "bytes|none|forward", "How to prove the result."),
)
EXECUTOR: Group = (_text("executor", "auto", "auto|ray|local", "auto is Ray inside a Ray job or with RAY_ADDRESS."),)
WORKERS: Group = (
    *EXECUTOR,
    _count("workers", "How many movers; from the CPUs at hand unless given."),
    _text("memory_per_worker", "512MiB", "SIZE", "The most that one mover may use."),
)
FORWARD: Group = (
    _text("verify_dtype", "fp32", "fp32|bf16", "The type that the forward check computes in."),
    _text("prompt", None, "TEXT", "The forward check's prompt, in place of the built-in one."),
)
REPORT: Group = (_text("report", None, "FILE.html", "Also write the result as one self-contained page."),)
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]


def with_flags(*groups: Group) -> Callable[[Command], Command]:
    """Add these flags to a command, which gets them in **options, and turn its failures into exit statuses."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            with failures(values.get("json", False)):
                command(**{k: _pairs(v) if k.endswith("_options") else v for k, v in values.items()})

        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        parameters = [*own, *(parameter for group in groups for parameter in group)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _pairs(given: list[str] | None) -> dict[str, str]:
    # The text is left out of the message, since it may be a secret.
    if any("=" not in pair for pair in given or ()):
        raise InputError("--src-option and --dst-option each take KEY=VALUE, as in endpoint_url=http://localhost:9000.")
    return dict(pair.split("=", 1) for pair in given or ())
