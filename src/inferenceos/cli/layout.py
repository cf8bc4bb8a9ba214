"""Builds text and tables in which untrusted text cannot act as markup or an escape code."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

View = Iterator[RenderableType]


def plain(text: object, style: str = "") -> Text:
    shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))
    return Text("".join(shown), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a table. With no headings, it has two columns: labels and values."""
    grid = Table(box=None, show_header=bool(headings), pad_edge=False)
    for heading in headings or ("", ""):
        grid.add_column(plain(heading), overflow="fold")
    for row in rows:
        grid.add_row(*(plain("unknown" if cell is None else cell) for cell in row))
    return grid
