"""Numbers that are short to print, and the same in whatever order they were multiplied."""


def significant(number: float, digits: int) -> float:
    """The number, rounded to this many significant digits."""
    return float(f"{number:.{digits}g}")
