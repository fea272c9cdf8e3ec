"""Check a call's arguments against the table of options, and sort them into the records that the layers below take."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reshard.api.choices import choices, chosen
from reshard.api.steps import at_steps
from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.target import WriteOptions
from reshard.edits.edits import flag_edits
from reshard.errors import InputError
from reshard.formats.format import Format
from reshard.formats.nanotron.format import NANOTRON
from reshard.formats.registry import FORMATS, WRITABLE
from reshard.layout import Layout
from reshard.options.invocation import Invocation
from reshard.options.row import Need
from reshard.options.table import OPTIONS, ForPlanner, ForReaders, ForWriters, OptionTable, options_of
from reshard.planner.budget import Budget
from reshard.planner.request import Request
from reshard.progress import Progress
from reshard.run.checks.scan import Scanner
from reshard.run.executor import Executor, LocalExecutor
from reshard.run.mover.worker import Setup
from reshard.sources.locations import Location
from reshard.sources.open import SourceSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(OptionTable):
    """A call's arguments: the value of each option, and the records that are made of those."""

    invocation: Invocation
    source: SourceSpec
    request: Request
    layout: Layout | None  # None if no layout option was given
    budget: Budget
    given: tuple[str, ...]  # the options that ask for something
    one_of_several: bool = False  # whether this is the job of one iteration among others

    @property
    def has_several_iterations(self) -> bool:
        return self.iteration is not None and self.source.reading.iteration is None

    def target_format(self) -> Format:
        """The format of --to. An option that it does not take is refused."""
        if self.to is None:
            raise InputError(f"Name the target's format with --to: {', '.join(WRITABLE[:-1])} or {WRITABLE[-1]}.")
        for name in self.given:
            option = OPTIONS[name]
            if option.formats and self.to not in option.formats:
                takers = " or ".join(option.formats)
                raise InputError(f"{option.flag} is for --to {takers}, and --to is {self.to}. Leave it out.")
        self.require_loader_of(FORMATS[self.to])
        return FORMATS[self.to]

    def refuse_those_that_need(self, need: Need, **words: str) -> None:
        """For a job that lacks something: refuse the options that depend on it. `words` complete the refusal."""
        for name in self.given:
            if need in OPTIONS[name].needs:
                raise InputError(f"{OPTIONS[name].flag} {need.value.format(**words)}")

    def require_loader_of(self, format: Format) -> None:
        if self.loader and self.loader not in format.loaders:
            raise InputError(
                f"--loader {self.loader} loads no {format.title} checkpoint. Choose from {', '.join(format.loaders)}."
            )

    def require_rope_order_applies(self, *formats: str) -> None:
        """`formats` are those of the checkpoints that the command reads or writes."""
        if self.rope_interleaved is not None and NANOTRON.name not in formats:
            raise InputError("--rope-interleaved is for nanotron's checkpoints, and this job has none. Leave it out.")

    def start(self, setup: Setup) -> Executor:
        if self.executor == "local":
            return LocalExecutor(setup, self.workers)
        from reshard_actors.pool import RayExecutor  # Ray is slow to import

        return RayExecutor(setup, self.workers)

    @contextlib.contextmanager
    def scanner(self, a: Checkpoint, b: Checkpoint, progress: Progress) -> Iterator[Scanner]:
        """Workers that read these two checkpoints."""
        with self.start(Setup(a.stores() | b.stores(), self.budget.memory)) as executor:
            yield Scanner(executor, self.budget, progress)


def parse(command: str, source: Location | Sequence[Location], keywords: Mapping[str, Any]) -> Options:
    """The options of a call of this command. Several sources are averaged."""
    parsed = parse_keywords(command, keywords)
    table = OptionTable(**parsed)
    if table.executor == "auto":
        table = dataclasses.replace(table, executor=_usual_executor())
    if table.family and table.verify == "bytes":
        table = dataclasses.replace(table, verify="forward")
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    spec, iteration = at_steps(command, _source(sources, table), table)
    table = dataclasses.replace(table, iteration=iteration)
    layout = _layout(table)
    equal_parts = str((table.dst_options or {}).get("equal_parts")).lower() == "true"
    return Options(
        **_values_for(OptionTable, table),
        invocation=Invocation(command, tuple(map(str, sources)), keywords),
        source=spec,
        request=_request(table, layout or Layout()),
        layout=layout,
        budget=Budget(table.memory_per_worker, equal_parts),
        given=tuple(name for name, value in parsed.items() if _asks_for_something(name, value)),
    )


def parse_keywords(command: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values, by the names of their fields. A keyword that is None counts as left out."""
    names = {option.keyword: name for name, option in options_of(command).items()}
    parsed = {}
    for keyword, value in keywords.items():
        if keyword not in names:
            raise TypeError(f"unexpected keyword argument {keyword!r}")
        if value is None:
            continue
        name = names[keyword]
        if choices(name):
            value = chosen(name, value)
        parsed[name] = OPTIONS[name].parse(value)
    return parsed


def _asks_for_something(name: str, value: object) -> bool:
    """A size or a number does, even if it is the usual one. `auto`, `False` and an empty list do not."""
    option = OPTIONS[name]
    if option.default and not option.choices:
        return True
    return bool(value != option.default_value)


def _values_for(record: Any, table: OptionTable) -> dict[str, Any]:
    """The options that have the names of this dataclass's fields."""
    return {field.name: getattr(table, field.name) for field in dataclasses.fields(record)}


def _layout(table: OptionTable) -> Layout | None:
    sizes = {name: value for name, value in _values_for(Layout, table).items() if value}
    return Layout(**sizes) if sizes else None


def _source(sources: Sequence[Location], table: OptionTable) -> SourceSpec:
    first, *others = sources or [""]  # opening that says that the path is empty
    reading = ReadOptions(
        **_values_for(ForReaders, table),
        keep_mtp=table.mtp != "drop",
        refresh_mtp=table.mtp == "refresh",
    )
    return SourceSpec(
        location=first,
        store_options=table.src_options,
        like=table.like,
        adapter=table.adapter,
        reading=reading,
        edits=flag_edits(table),
        fill_from=table.fill_from,
        others=tuple(others),
    )


def _request(table: OptionTable, layout: Layout) -> Request:
    return Request(
        **_values_for(ForPlanner, table),
        reading=ForReaders(**_values_for(ForReaders, table)),
        writing=WriteOptions(layout, **_values_for(ForWriters, table), rope_interleaved=bool(table.rope_interleaved)),
        accept=table.accept,
    )


def _usual_executor() -> str:
    if os.environ.get("RAY_ADDRESS") or os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR"):
        return "ray"
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return "ray"
    return "local"
