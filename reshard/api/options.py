"""The keyword arguments that several functions share, and their parsing. Each is the flag of the same name."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from reshard.api import values
from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.target import WriteOptions
from reshard.edits.edits import Edits
from reshard.encodings.registry import LIKE
from reshard.encodings.registry import WRITABLE as QUANTISATIONS
from reshard.engines import ENGINES
from reshard.errors import InputError
from reshard.formats.format import Format
from reshard.formats.nanotron.format import NANOTRON
from reshard.formats.registry import FORMATS, WRITABLE
from reshard.layout import Layout
from reshard.loaders import LOADERS
from reshard.planner.budget import Budget
from reshard.planner.request import Request
from reshard.progress import Callback, Progress
from reshard.run.checks.scan import Scanner
from reshard.run.executor import Executor, LocalExecutor
from reshard.run.mover.worker import Setup
from reshard.sources.open import Location, SourceSpec, StoreOptions
from reshard.text import parse_size


class LayoutOptions(TypedDict, total=False):
    tp: int | None
    pp: int | None
    vpp: int | None
    ep: int | None
    etp: int | None
    first_stage_layers: int | None
    last_stage_layers: int | None
    count_embedding: bool
    count_loss: bool
    pipeline_layout: str | None


class SourceOptions(TypedDict, total=False):
    like: Location | None
    iteration: int | str | Sequence[int] | None
    mtp: str
    adapter: Location | None
    drop_dummy_heads: bool
    rope_interleaved: bool | str | None
    src_options: StoreOptions


class WorkerOptions(TypedDict, total=False):
    executor: str
    workers: int | None
    memory_per_worker: int | str
    progress: bool
    on_progress: Callback | None


class EditOptions(TypedDict, total=False):
    layers: str | Sequence[int] | None
    fill_from: Location | None
    set: Mapping[str, Any] | Sequence[str] | None
    vocab_size: int | None


class DeviceOptions(TypedDict, total=False):
    device: str


class OptimizerOptions(TypedDict, total=False):
    optimizer: str | None
    from_master: bool


class AcceptOptions(TypedDict, total=False):
    accept: str | Sequence[str] | None


class LoaderOptions(TypedDict, total=False):
    loader: str | None
    model_class: str | None


class TargetOptions(OptimizerOptions, LoaderOptions, AcceptOptions, total=False):
    dtype: str
    keep_plain: str | Sequence[str] | None
    layer_spec: str | None
    experts: str | None
    key_scheme: str
    mtp_module: str | None
    vocab_multiple: int | None
    max_shard_size: int | str | None
    dst_options: StoreOptions


class PlacedOptions(LayoutOptions, SourceOptions, total=False):
    pass


class ArgsOptions(PlacedOptions, LoaderOptions, AcceptOptions, total=False):
    pass


class DiffOptions(SourceOptions, EditOptions, WorkerOptions, total=False):
    pass


class EvalOptions(PlacedOptions, DeviceOptions, total=False):
    executor: str
    progress: bool


class CheckOptions(PlacedOptions, EditOptions, WorkerOptions, DeviceOptions, total=False):
    pass


class VerifyOptions(CheckOptions, OptimizerOptions, AcceptOptions, total=False):
    pass


class ConvertOptions(CheckOptions, TargetOptions, total=False):
    pass


# The first of each is the default.
CHOICES: dict[str, tuple[str | None, ...]] = {
    "to": (None, *WRITABLE),
    "dtype": ("keep", "bf16", "fp16", "fp32", *QUANTISATIONS, LIKE),
    "layer_spec": (None, "te", "local", "both"),
    "experts": (None, "grouped", "sequential"),
    "key_scheme": ("auto", "stacked", "per-layer"),
    "loader": (None, *LOADERS, *ENGINES),
    "model_class": (None, "gpt", "hybrid"),
    "mtp": ("keep", "drop", "refresh"),
    "optimizer": (None, "keep", "drop"),
    "mtp_module": (None, "transformer-layer", "mtp-model-layer"),
    "rope_interleaved": (None, "false", "true"),
    "executor": ("auto", "ray", "local"),
    "verify": ("bytes", "none", "forward"),
    "level": ("bytes", "forward"),
    "verify_dtype": ("fp32", "bf16"),
    "device": ("auto", "cpu", "gpu"),
}
_ALIASES = {alias: name for name, format in FORMATS.items() for alias in format.aliases}
_ALIASES |= {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
Weights = str | Sequence[float] | None
_COUNTS = ("tp", "pp", "vpp", "ep", "etp", "first_stage_layers", "last_stage_layers", "workers", "vocab_multiple")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choice(name: str, value: object) -> str:
    """The value in its usual spelling, or the default for None. Empty where the default is left to a format."""
    if value is None:
        return CHOICES[name][0] or ""
    spelt = str(value).strip().lower().replace("_", "-")
    spelt = _ALIASES.get(spelt, spelt)
    if spelt not in CHOICES[name]:
        raise InputError(f"{_flag(name)} is {value!r}. Choose from {', '.join(filter(None, CHOICES[name]))}.")
    return spelt


@dataclasses.dataclass(frozen=True)
class Options:
    """A call's arguments, checked, and sorted by the layer that takes them."""

    source: SourceSpec
    request: Request
    layout: Layout | None  # None if no layout option was given
    budget: Budget
    dst_options: StoreOptions
    executor: str
    workers: int | None
    device: str
    progress: bool
    on_progress: Callback | None
    given: tuple[str, ...]  # the names of the arguments that have other than their default value
    one_of_several: bool = False  # iterations

    def target_format(self, to: str) -> Format:
        if not (name := choice("to", to)):
            raise InputError(f"Name the target's format with --to: {', '.join(WRITABLE[:-1])} or {WRITABLE[-1]}.")
        for option in self.given:
            takers = [format.name for format in FORMATS.values() if option in format.options]
            if takers and name not in takers:
                raise InputError(
                    f"{_flag(option)} is for --to {' or '.join(takers)}, and --to is {name}. Leave it out."
                )
        self.require_loader_of(FORMATS[name])
        return FORMATS[name]

    def require_loader_of(self, format: Format) -> None:
        loader = self.request.writing.loader
        if loader and loader not in format.loaders:
            raise InputError(
                f"--loader {loader} loads no {format.title} checkpoint. Choose from {', '.join(format.loaders)}."
            )

    def require_rope_order_applies(self, *formats: str) -> None:
        """`formats` are those of the checkpoints that the command reads or writes."""
        if "rope_interleaved" in self.given and NANOTRON.name not in formats:
            raise InputError("--rope-interleaved is for nanotron's checkpoints, and this job has none. Leave it out.")

    def start(self, setup: Setup) -> Executor:
        if self.executor == "local":
            return LocalExecutor(setup, self.workers)
        from reshard_actors.pool import RayExecutor  # Ray is slow to import

        return RayExecutor(setup, self.workers)

    @contextlib.contextmanager
    def scanner(self, a: Checkpoint, b: Checkpoint, progress: Progress) -> Iterator[Scanner]:
        with self.start(Setup(a.stores() | b.stores(), self.budget.memory)) as executor:
            yield Scanner(executor, self.budget, progress)


def parse(
    source: Location | Sequence[Location], given: Mapping[str, Any], kind: type, weights: Weights = None
) -> Options:
    """`kind` says which keyword arguments the function takes. Several sources are averaged."""
    if unknown := given.keys() - kind.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    get = given.get
    chosen: dict[str, Any] = {name: choice(name, get(name)) or None for name in CHOICES}
    for name in _COUNTS:
        if (value := get(name)) is not None and (type(value) is not int or not 0 < value < 2**20):
            raise InputError(f"{_flag(name)} is {value!r}. Give a whole number of 1 or more, and below {2**20:,}.")
    sizes = {field.name: given[field.name] for field in dataclasses.fields(Layout) if get(field.name)}
    layout = Layout(**sizes)
    rope = chosen["rope_interleaved"]
    mtp = chosen["mtp"]
    if not isinstance(iteration := values.iterations(get("iteration")), int | None):
        raise InputError("Only convert and plan take several iterations. Give --iteration one number.")
    if (rows := get("vocab_size")) is not None and (type(rows) is not int or not 0 < rows < 2**31):
        raise InputError(f"--vocab-size is {rows!r}. Give a whole number of 1 or more.")
    dummies = get("drop_dummy_heads", False)
    reading = ReadOptions(None, mtp != "drop", iteration, rope and rope == "true", dummies, mtp == "refresh")
    edits = Edits(
        () if get("layers") is None else values.layers(get("layers")), rows, values.settings(get("set") or {})
    )
    first, *others = [source] if isinstance(source, str | os.PathLike) else source or [""]
    shares = values.weights(weights, len(others) + 1)
    writing = WriteOptions(
        layout,
        parse_size("5GB" if get("max_shard_size") is None else given["max_shard_size"], "--max-shard-size"),
        **{name: chosen[name] for name in ("layer_spec", "experts", "key_scheme", "loader", "model_class")},
        vocab_multiple=get("vocab_multiple"),
        mtp_module=chosen["mtp_module"] and chosen["mtp_module"].replace("-", "_"),
        rope_interleaved=rope == "true",
    )
    plain = _repeated(get("keep_plain"))
    accept = _repeated(get("accept"))
    equal_parts = str((get("dst_options") or {}).get("equal_parts")).lower() == "true"
    return Options(
        SourceSpec(
            first, get("src_options"), get("like"), get("adapter"), reading, edits, get("fill_from"), (*others,), shares
        ),
        Request(writing, chosen["dtype"], mtp, rope, chosen["optimizer"], bool(get("from_master")), plain, accept),
        layout if sizes else None,
        Budget(parse_size(get("memory_per_worker", "512MiB"), "--memory-per-worker"), equal_parts),
        get("dst_options"),
        _usual_executor() if chosen["executor"] == "auto" else chosen["executor"],
        get("workers"),
        chosen["device"],
        get("progress", False),
        get("on_progress"),
        tuple(name for name in given if chosen.get(name, given[name]) != CHOICES.get(name, (None,))[0]),
    )


def one_of_several(asked: Options) -> Options:
    return dataclasses.replace(asked, one_of_several=True)


def refuse_without_forward(flag: str, asked: Options, verify_dtype: str, prompt: str | None) -> None:
    """For a job that runs no model. `flag` is the one that would make it do so."""
    given = {"device": "device" in asked.given, "verify_dtype": verify_dtype != "fp32", "prompt": prompt is not None}
    for name, is_given in given.items():
        if is_given:
            raise InputError(f"{_flag(name)} is for the forward check. Add {flag} forward, or leave it out.")


def _repeated(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The values of a flag that can be given several times."""
    if isinstance(given, str):
        return (given,)
    return tuple(given or ())


def _usual_executor() -> str:
    in_job = os.environ.get("RAY_ADDRESS") or os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")
    return "ray" if in_job or ("ray" in sys.modules and sys.modules["ray"].is_initialized()) else "local"
