"""Match users' patterns against parameter paths."""

import difflib
import fnmatch
from collections.abc import Iterable


def matches(pattern: str, path: str) -> bool:
    """Whether the pattern's parts, which may hold `*` and `?`, are a run of the path's parts."""
    return any(True for _ in _ends(pattern, path))


def names_leaf(pattern: str, path: str) -> bool:
    """Whether the pattern names the leaf itself, and not only a module above it."""
    return not pattern.endswith(("/*", "/")) and path.count("/") + 1 in _ends(pattern, path)


def no_match(pattern: str, paths: Iterable[str]) -> str:
    """A sentence about a pattern that matches nothing, with the paths nearest to it."""
    count, runs = len(pattern.split("/")), dict[str, None]()
    for path in paths:
        parts = path.split("/")
        for start in range(max(1, len(parts) - count + 1)):
            runs["/".join(parts[start : start + count])] = None
    near = difflib.get_close_matches(pattern, runs, cutoff=0.5)
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else "print(net) lists them."
    return f"No parameter's path matches {pattern!r}. {hint}"


def _ends(pattern: str, path: str) -> Iterable[int]:
    wanted, parts = pattern.strip("/").split("/"), path.split("/")
    for start in range(len(parts) - len(wanted) + 1):
        pairs = zip(parts[start:], wanted, strict=False)
        if all(part == want or fnmatch.fnmatchcase(part, want) for part, want in pairs):
            yield start + len(wanted)
