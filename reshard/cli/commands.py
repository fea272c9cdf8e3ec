"""The commands. Each calls the function of its name, and prints the result."""

from typing import Any

import reshard
from reshard.cli.command import command
from reshard.cli.output import show, showing_late_failure


@command("convert SRC DST")
def convert(src: str, dst: str, json: bool, **options: Any) -> None:
    """Convert a checkpoint to another format or layout.

    SRC and DST are paths or URLs, and DST is an empty or new folder.

    \b
    Example:
      reshard convert s3://models/qwen3 s3://ckpt/qwen3 --to megatron --tp 2 --pp 2 --ep 8 --verify forward
    """
    with showing_late_failure(json, warned=True):
        show(reshard.convert(src, dst, progress=True, **options), json, warned=True)


@command("average SRC... DST")
def average(src: tuple[str, ...], dst: str, json: bool, **options: Any) -> None:
    """Write the weighted mean of several checkpoints of one model.

    They may differ in format and layout. The first gives the config and the tokenizer.

    \b
    Example:
      reshard average run/iter_0001000 run/iter_0002000 qwen3-soup --to hf --weights 1,2
      reshard average run qwen3-soup --to hf --iteration last:3
    """
    with showing_late_failure(json, warned=True):
        show(reshard.average(src, dst, progress=True, **options), json, warned=True)


@command("plan SRC...")
def plan(src: tuple[str, ...], json: bool, **options: Any) -> None:
    """Say what a conversion would cost, or why it would be refused. Writes nothing.

    SRC is a checkpoint, or a config.json alone. Several are planned as their average.

    \b
    Example:
      reshard plan config.json --to megatron --pp 8 --ep 16
    """
    source = src[0] if len(src) == 1 else src
    with showing_late_failure(json, warned=False):
        show(reshard.plan(source, **options), json)


@command("inspect CKPT")
def inspect(ckpt: str, json: bool, **options: Any) -> None:
    """Show a checkpoint's format, family, layout and types. Checks from the headers alone that it is whole.

    \b
    Example:
      reshard inspect s3://ckpt/qwen3
    """
    show(reshard.inspect(ckpt, **options), json)


@command("verify A [B]")
def verify(a: str, json: bool, b: str | None = None, **options: Any) -> None:
    """Check that A and B hold the same model, whoever wrote them, or that A alone is sound.

    A is the reference, and B may be in any format. Alone, A is scanned for NaN, infinity, matrices of zeros and equal
    experts, and compared with its own reshard.json if it has one.

    \b
    Example:
      reshard verify qwen3-hf qwen3-megatron --level forward
    """
    show(reshard.verify(a, b, progress=True, **options), json)


@command("diff A B")
def diff(a: str, b: str, json: bool, **options: Any) -> None:
    """List the tensors that differ between A and B, and by how much.

    \b
    Example:
      reshard diff qwen3-hf qwen3-megatron
    """
    show(reshard.diff(a, b, progress=True, **options), json)


@command("eval CKPT")
def evaluate(ckpt: str, json: bool, **options: Any) -> None:
    """Measure a checkpoint's loss and perplexity on a data file.

    \b
    Example:
      reshard eval mixtral-megatron --data held-out.jsonl --tp 2 --pp 2 --ep 2
    """
    show(reshard.eval(ckpt, progress=True, **options), json)


@command("args CKPT")
def args(ckpt: str, json: bool, **options: Any) -> None:
    """Print the Megatron-LM flags that load a checkpoint.

    CKPT may be a config.json alone.

    \b
    Example:
      reshard args qwen3-megatron --tp 4 --ep 8
    """
    show(reshard.args(ckpt, **options), json)


@command("clean DST")
def clean(dst: str, json: bool, **options: Any) -> None:
    """Remove an unfinished conversion at DST, and its open uploads.

    \b
    Example:
      reshard clean s3://ckpt/qwen3
    """
    show(reshard.clean(dst, **options), json)
