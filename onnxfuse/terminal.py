"""Progress, tables and lines of text, fit for a terminal and for a pipe."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager


def printable(text: str) -> str:
    """Text from a model, with what would control the terminal spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def write(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> Iterator[str]:
    """A line for each row, never wrapped or cut. `right` has the columns to align that way."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(head, justify="right" if k in right else "left") for k, head in enumerate(heads)]
    grid = Table(*columns, box=None)
    for row in rows:
        grid.add_row(*(printable(str(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=sys.maxsize, color_system=None, markup=False, emoji=False).print(grid)
    return (f" {line}".rstrip() for line in text.getvalue().splitlines())


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """It is shown only if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description:<9}"), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total + 1)
