"""Make a command of a function."""

import functools
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from reshard.cli.output import failures


class _TableCommand(click.Command):
    """Takes its flags from the table of options when it is used, so that `reshard --help` does without that."""

    def __init__(self, usage: str, function: Callable[..., None]) -> None:
        super().__init__(usage.split()[0], callback=self._run, help=function.__doc__)
        del self.params  # click has set an empty list, which would hide the property
        self._usage = usage
        self._function = function

    @functools.cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        from reshard.cli import flags

        return flags.parameters(self._usage)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from reshard.cli import flags

        flags.write_by_topic(self.get_params(ctx), ctx, formatter)

    def _run(self, json: bool, **values: Any) -> None:
        # The function has the same defaults, and refuses only an option that was really given.
        source_of = click.get_current_context().get_parameter_source
        given = {key: value for key, value in values.items() if source_of(key) != ParameterSource.DEFAULT}
        with failures(json):
            self._function(json=json, **given)


def command(usage: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a function into a command, whose failures are exit statuses. `usage` is its name, then its paths'."""
    return functools.partial(_TableCommand, usage)
