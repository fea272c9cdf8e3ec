"""A call of a command, spelt as the command line that does the same."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard.options import values
from reshard.options.row import Option
from reshard.options.table import options_of

HIDDEN = "***"


class Invocation(NamedTuple):
    command: str
    sources: tuple[str, ...]
    keywords: Mapping[str, Any]  # as they were given

    def words(self, *targets: str | os.PathLike[str]) -> list[str]:
        """The command line's words. Any option of a store may be a credential, so none of them is spelt out."""
        words = ["reshard", self.command, *self.sources, *map(str, targets)]
        options = {option.keyword: option for option in options_of(self.command).values()}
        for keyword, given in self.keywords.items():
            has_flag = options[keyword].topic is not None
            if has_flag and given is not None:
                words += _flag_words(options[keyword], given)
        return words


def _flag_words(option: Option, given: Any) -> Iterator[str]:
    syntax = option.syntax
    if syntax is values.SWITCH:
        if given:
            yield option.flag
        return
    if syntax is values.STORE_OPTIONS:
        texts = [HIDDEN for _ in option.parse(given) or ()]
    elif syntax is values.SETTINGS:
        texts = values.setting_pairs(option.parse(given))
    elif syntax.repeats:
        texts = list(option.parse(given))
    elif isinstance(given, bool):
        texts = [str(given).lower()]
    else:
        texts = [values.with_commas(given)]
    for text in texts:
        yield from (option.flag, text)
