"""HTML in which text stays text: whatever is not already Markup is escaped."""

import html
from collections.abc import Iterable


class Markup(str):
    __slots__ = ()


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. A trailing underscore is dropped from an attribute's name, and others become hyphens."""
    named = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    return Markup(f"<{name}{named}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Markup:
    return Markup("".join(c if isinstance(c, Markup) else html.escape(str(c)) for c in children if c is not None))


def section(title: str, *children: object) -> Markup:
    return tag("section", tag("h2", title), *children)


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", cell) for cell in header)), *body)
