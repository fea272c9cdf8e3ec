"""Click's flags and their help, from the table of options."""

from typing import Any

import click

from reshard.options.row import Option, Topic
from reshard.options.table import options_of


class _OptionFlag(click.Option):
    """The function checks the value, so that a flag and a keyword are refused in the same words."""

    def __init__(self, field: str, option: Option) -> None:
        self.field = field
        self.topic = option.topic
        syntax = option.syntax
        settings: dict[str, Any] = {}
        if syntax.flag_type is bool:
            settings["is_flag"] = True
        else:
            settings["type"] = syntax.flag_type
        if option.default:
            settings["default"] = option.default
        super().__init__(
            [option.flag, *option.aliases, option.keyword],
            help=f"{option.help} Repeat for more." if syntax.repeats else option.help,
            metavar=syntax.metavar,
            multiple=syntax.repeats,
            required=option.required,
            show_default=True,
            **settings,
        )

    def make_metavar(self, ctx: click.Context) -> str:
        from reshard.api.choices import choices  # it loads the registries, which only a command's own help needs

        return "|".join(choices(self.field)) or super().make_metavar(ctx)


def parameters(usage: str) -> list[click.Parameter]:
    """The paths and the flags of a command. `usage` is its name, then its paths'."""
    name, *paths = usage.split()
    flags = [_OptionFlag(field, option) for field, option in options_of(name).items() if option.topic]
    flags.sort(key=lambda flag: not flag.required)
    json_flag = click.Option(["--json"], is_flag=True, help="Print one JSON object on standard output.")
    return [*map(_argument, paths), *flags, json_flag]


def write_by_topic(params: list[click.Parameter], ctx: click.Context, formatter: click.HelpFormatter) -> None:
    """Write the flags' help under their headings."""
    records: dict[Topic | None, list[tuple[str, str]]] = {}
    for parameter in params:
        if isinstance(parameter, click.Argument):
            continue
        topic = parameter.topic if isinstance(parameter, _OptionFlag) else Topic.OUTPUT
        if record := parameter.get_help_record(ctx):
            records.setdefault(topic, []).append(record)
    for topic in Topic:
        if topic in records:
            with formatter.section(topic.value):
                formatter.write_dl(records[topic])


def _argument(path: str) -> click.Argument:
    """`SRC...` takes one or more, and `[B]` can be left out."""
    if path.endswith("..."):
        return click.Argument([path.rstrip(".")], nargs=-1, required=True)
    return click.Argument([path.strip("[]")], required=not path.startswith("["))
