"""The flags, and the decorator that makes a command of a function."""

from collections.abc import Callable, Sequence
from typing import Any

import click
from click.core import ParameterSource

from reshard.cli.output import failures
from reshard.errors import InputError

Group = Sequence[click.Parameter]


class _Choice(click.types.StringParamType):
    """The function checks the value. Only --help asks what the choices are, which takes the registries."""

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        from reshard.api.options import CHOICES

        return "|".join(filter(None, CHOICES[str(param.name)]))


def flag(name: str, help: str, *aliases: str, **settings: Any) -> click.Option:
    spelt = "--" + name.replace("_", "-").replace("-options", "-option")
    return click.Option([spelt, *aliases, name], help=help, show_default=True, **settings)


def count(name: str, help: str, *aliases: str, default: int | None = None) -> click.Option:
    return flag(name, help, *aliases, type=int, default=default, metavar="N")


def text(name: str, default: str | None, metavar: str, help: str, *aliases: str) -> click.Option:
    return flag(name, help, *aliases, default=default, metavar=metavar)


def choice(name: str, default: str | None, help: str) -> click.Option:
    return flag(name, help, default=default, type=_Choice())


def switch(name: str, help: str, *aliases: str) -> click.Option:
    return flag(name, help, *aliases, is_flag=True)


def store_options(name: str, whose: str) -> click.Option:
    return flag(name, f"An fsspec option for {whose}. Repeat for more.", multiple=True, metavar="K=V")


LAYOUT: Group = (
    count("tp", "Tensor parallel size.", "--tensor-model-parallel-size"),
    count("pp", "Pipeline parallel size.", "--pipeline-model-parallel-size"),
    count(
        "vpp",
        "Virtual stages on each pipeline rank.",
        "--virtual-pipeline-model-parallel-size",
        "--num-virtual-stages-per-pipeline-rank",
    ),
    count("ep", "Expert parallel size.", "--expert-model-parallel-size"),
    count("etp", "Tensor parallel size of the experts; TP unless given.", "--expert-tensor-parallel-size"),
    count("first_stage_layers", "Layers in the first pipeline stage.", "--decoder-first-pipeline-num-layers"),
    count("last_stage_layers", "Layers in the last pipeline stage.", "--decoder-last-pipeline-num-layers"),
    switch("count_embedding", "Count the embedding as a layer.", "--account-for-embedding-in-pipeline-split"),
    switch("count_loss", "Count the loss as a layer.", "--account-for-loss-in-pipeline-split"),
    text("pipeline_layout", None, "TEXT", "Each stage, as in 'Et|tt|tt|L'.", "--pipeline-model-parallel-layout"),
)
SOURCE: Group = (
    text("like", None, "HF_DIR", "Config, tokenizer and side files, for a source that lacks them."),
    text(
        "iteration", None, "N", "Which step of a run; the tracker's unless given. convert also takes all, or 100,200."
    ),
    choice("mtp", "keep", "Multi-token prediction layers. refresh takes their embedding and head from the main ones."),
    choice("rope_interleaved", None, "nanotron's order of RoPE rows: overrides a source, chooses a target."),
    text("adapter", None, "PATH", "A LoRA adapter to merge into the source: PEFT, ms-swift, Megatron Bridge or verl."),
    switch("drop_dummy_heads", "Drop a vision tower's dummy heads even if they are not zero."),
    store_options("src_options", "the source"),
)
EDITS: Group = (
    text("layers", None, "0-3,60", "Take only these layers, counted from 0, and renumber them."),
    text("fill_from", None, "BASE", "Take MTP layers and a vision tower that the source lacks from this model."),
    flag("set", "Change a config key to a JSON value. Repeat for more.", multiple=True, metavar="KEY=VALUE"),
    count("vocab_size", "Resize the embedding and the head. New rows are the mean of the old ones."),
)
WEIGHTS: Group = (text("weights", None, "1,1,2", "Each source's share of an average; equal unless given."),)
DESTINATION: Group = (store_options("dst_options", "the target, or for B"),)
OPTIMIZER: Group = (
    choice("optimizer", None, "Optimizer state: kept between Megatron checkpoints, else dropped."),
    switch("from_master", "Take the optimizer's fp32 master weights as the source's model."),
)
LOADER: Group = (
    choice("loader", None, "The program that will load the output. It decides orders, names and keys."),
    choice("model_class", None, "How Megatron numbers the layers; as that tool does unless given."),
)
ACCEPT: Group = (
    flag("accept", "Go on despite a difference that a refusal names. Repeat for more.", multiple=True, metavar="NAME"),
)
TARGET: Group = (
    *OPTIMIZER,
    *LOADER,
    choice("dtype", "keep", "The weights' type."),
    flag("keep_plain", "Modules that --dtype leaves unquantised. Repeat for more.", multiple=True, metavar="PATTERN"),
    choice("layer_spec", None, "Whose key names to write: both for torch_dist, te for rank files."),
    choice("experts", None, "Expert names in rank files: grouped with te, else sequential."),
    choice("key_scheme", "auto", "The keys of torch_dist."),
    text("mtp_module", None, "NAME", "In rank files: mtp_model_layer, or transformer_layer for megatron-core 0.16."),
    count(
        "vocab_multiple", "Pad the vocabulary to this times TP: the source's, or 128.", "--make-vocab-size-divisible-by"
    ),
    text("max_shard_size", "5GB", "SIZE", "The largest safetensors file."),
)
VERIFY: Group = (choice("verify", "bytes", "How to prove the result."),)
EXECUTOR: Group = (choice("executor", "auto", "auto is Ray inside a Ray job or with RAY_ADDRESS."),)
WORKERS: Group = (
    *EXECUTOR,
    count("workers", "How many movers; from the CPUs at hand unless given."),
    text("memory_per_worker", "512MiB", "SIZE", "The most that one mover may use."),
)
DEVICE: Group = (choice("device", "auto", "Where models run. auto takes GPUs where there are any."),)
FORWARD: Group = (
    *DEVICE,
    choice("verify_dtype", "fp32", "The type that the forward check computes in."),
    text("prompt", None, "TEXT", "The forward check's prompt, in place of the built-in one."),
)
REPORT: Group = (text("report", None, "FILE.html", "Also write the result as one self-contained page."),)
TO: Group = (flag("to", "The target's format.", required=True, type=_Choice()),)
CONVERSION: Group = (*LAYOUT, *TARGET, *VERIFY, *ACCEPT, *SOURCE, *EDITS, *DESTINATION, *WORKERS)
OVERWRITE: Group = (switch("overwrite", "Replace what reshard wrote there before."),)
CLUSTER: Group = (
    count("nodes", "Project the time on this many nodes."),
    count("node_cpus", "CPUs on each of those nodes.", default=64),
    flag("node_gbit", "Each node's network, in Gbit/s.", type=float, default=100, metavar="N"),
)
LEVEL: Group = (choice("level", "bytes", "forward also runs both models."),)
DATA: Group = (
    flag("data", "Text, or JSON Lines with text, or with input_ids and labels.", required=True, metavar="FILE"),
    store_options("data_options", "the data file"),
    count("dp", "The least data parallel size.", default=1),
    text("dtype", "fp32", "fp32|bf16", "The type to compute in."),
    count("sequence_length", "Tokens in a window: 2048, or the model's limit."),
    count("batch_size", "Windows in a microbatch: up to 8, or 2048 tokens."),
)


_TOPICS = {
    "Target": (*TO, *TARGET, *OVERWRITE, *WEIGHTS),
    "Layout": LAYOUT,
    "Source": SOURCE,
    "Edits": EDITS,
    "Data": DATA,
    "Checks": (*VERIFY, *LEVEL, *ACCEPT, *FORWARD),
    "Running": (*WORKERS, *DESTINATION, *CLUSTER),
}


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {title: [] for title in (*_TOPICS, "Output")}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows[next((title for title, held in _TOPICS.items() if parameter in held), "Output")].append(row)
        for title in filter(rows.get, rows):
            with formatter.section(title):
                formatter.write_dl(rows[title])


def command(usage: str, *groups: Group) -> Callable[[Callable[..., None]], click.Command]:
    """Make a function into a command, whose failures are exit statuses. `usage` is its name, then its paths'."""
    name, *paths = usage.split()
    parameters: list[click.Parameter] = [_argument(path) for path in paths]
    parameters += [option for group in groups for option in group]
    parameters.append(switch("json", "Print one JSON object on standard output."))

    def decorate(function: Callable[..., None]) -> click.Command:
        def run(**values: Any) -> None:
            # The function has the same defaults, and refuses only an option that was really given.
            source_of = click.get_current_context().get_parameter_source
            given = {key: value for key, value in values.items() if source_of(key) != ParameterSource.DEFAULT}
            with failures(values["json"]):
                parsed = {key: _pairs(value) if key.endswith("_options") else value for key, value in given.items()}
                function(**parsed | {"json": values["json"]})

        return _Command(name, callback=run, params=parameters, help=function.__doc__)

    return decorate


def _argument(path: str) -> click.Argument:
    """`SRC...` takes one or more, and `[B]` can be left out."""
    if path.endswith("..."):
        return click.Argument([path.rstrip(".")], nargs=-1, required=True)
    return click.Argument([path.strip("[]")], required=not path.startswith("["))


def _pairs(given: Sequence[str]) -> dict[str, str]:
    # The text is left out of the message, since it may be a secret.
    if any("=" not in pair for pair in given):
        raise InputError("--src-option and --dst-option each take KEY=VALUE, as in endpoint_url=http://localhost:9000.")
    return dict(pair.split("=", 1) for pair in given)
