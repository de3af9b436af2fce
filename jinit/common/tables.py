"""Tables for the terminal and for notebooks. Every cell is shown as plain text."""

import abc
import io
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

Section: TypeAlias = "RenderableType"
"""A table, or a line of text."""


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Section:
    """A table without its empty columns. `None` is an empty cell."""
    from rich import box, table, text

    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    used = [i for i in range(len(headers)) if not cells or any(row[i] for row in cells)]
    result = table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for i in used:
        result.add_column(text.Text(headers[i]), overflow="fold")
    for row in cells:
        result.add_row(*(text.Text(row[i]) for i in used))
    return result


class Tabular(abc.ABC):
    """An object that prints as tables and lines of text."""

    @abc.abstractmethod
    def sections(self) -> Iterable[Section]:
        """What to show, from top to bottom."""

    def __repr__(self) -> str:
        lines = self._render().export_text().splitlines()
        return "\n".join(line.rstrip() for line in lines)

    def _repr_html_(self) -> str:
        return self._render().export_html(inline_styles=True, code_format="<pre>{code}</pre>")

    def _render(self) -> "Console":
        from rich.console import Console

        # No width limit, so that a path or a fix is never cut and can be pasted.
        console = Console(
            file=io.StringIO(), width=sys.maxsize >> 48, record=True, force_jupyter=False
        )
        for section in self.sections():
            console.print(section, markup=False, highlight=False, emoji=False)
        return console
