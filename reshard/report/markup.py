"""HTML in which text stays text: whatever is not already Markup is escaped."""

import html
from collections.abc import Iterable


class Markup(str):
    __slots__ = ()


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. A trailing underscore is dropped from an attribute's name, and others become hyphens."""
    opening = name
    for key, value in attributes.items():
        attribute = key.rstrip("_").replace("_", "-")
        opening += f' {attribute}="{html.escape(str(value))}"'
    return Markup(f"<{opening}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Markup:
    """The children one after another. None is left out."""
    return Markup("".join(_escaped(child) for child in children if child is not None))


def _escaped(child: object) -> str:
    return child if isinstance(child, Markup) else html.escape(str(child))


def section(title: str, *children: object) -> Markup:
    return tag("section", tag("h2", title), *children)


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> Markup:
    return tag("table", _row("th", header), *(_row("td", row) for row in rows))


def _row(cell_tag: str, cells: Iterable[object]) -> Markup:
    return tag("tr", *(tag(cell_tag, cell) for cell in cells))
