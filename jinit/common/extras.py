"""Optional dependencies. They are imported when used, so `import jinit` stays quick."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def require(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module.split('.')[0]}, from jinit's '{extra}' extra. In jinit's folder, "
            f"run: pip install '.[{extra}]'"
        ) from error


def new_figure(rows: int, columns: int, height: float = 3.2) -> tuple["Figure", Any]:
    """A figure and its grid of axes, outside pyplot's global state."""
    size = (4.4 * columns + 1.6, height * rows)
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def plain_legend(figure: "Figure", lines: Mapping[str, Any]) -> None:
    """A legend that shows names as they are, even with `$` or a leading `_`."""
    legend = figure.legend(lines.values(), ["-"] * len(lines), loc="outside right upper")
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=name, parse_math=False)
