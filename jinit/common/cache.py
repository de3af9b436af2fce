"""A cache that forgets, so that a program which changes at every call cannot fill the memory."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")
_CAPACITY = 8


class Cache:
    """The few values that were used last."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """The value for this key, which is made if there is none."""
        value = self._values.pop(key) if key in self._values else make()
        self._values[key] = value
        if len(self._values) > _CAPACITY:
            self._values.popitem(last=False)
        return value

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._values)
