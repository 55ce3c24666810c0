"""HTML built as a tree, so that no text can become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

from tuner.text import format_time, plain

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """`name` is such as "td" or "td.figure.muted". An attribute `data_key` becomes `data-key`."""
    name, *classes = name.split(".")
    element = Element(name, {key.replace("_", "-"): plain(str(value)) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + plain(child)
        elif child:
            element.text = (element.text or "") + plain(child)
    return element


def table(header: Sequence[str], rows: Iterable[Sequence[Child]], figures: range = range(0)) -> Element:
    """The columns in `figures` are set flush right."""

    def line(name: str, cells: Sequence[Child]) -> Element:
        return tag("tr", *(tag(name + ".figure" * (at in figures), cell) for at, cell in enumerate(cells)))

    return tag("table", tag("thead", line("th", header)), tag("tbody", *(line("td", row) for row in rows)))


def html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")


def duration(time_us: float | None) -> str:
    return format_time(time_us).replace("us", "\N{MICRO SIGN}s")


def factor(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
