"""Tells from raw memory, in one call into C, that nothing which a guard reads has changed.

This is only a shortcut to "unchanged". Any difference leads to the guard's own check in Python, which decides.
"""

import array
import ctypes
import itertools
from collections.abc import Callable, Iterable
from typing import Any

FILE = "kernels/spans.cpp"
WORD = 8  # bytes

Span = tuple[int, int]  # an address, and a number of bytes
Comparison = Callable[[], bool]


def never() -> bool:
    """The comparison where there is no shortcut."""
    return False


class Spans:
    """They are compared in order, up to the first that differs. So one may lie behind a pointer in an earlier one."""

    def __init__(self, library: ctypes.CDLL, spans: Iterable[Span]) -> None:
        numbers = array.array("Q", itertools.chain.from_iterable(spans))
        self._table = array.array("Q", [len(numbers) // 2]).tobytes() + numbers.tobytes()
        self._nbytes = sum(numbers[1::2])
        self._make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("kexp_comparison", library))

    def holding(self, expected: bytes) -> Comparison:
        """Return a test of whether the spans, joined, are `expected`. The caller keeps their memory alive."""
        assert len(expected) == self._nbytes
        return self._make(self._table + expected)


def words(values: Iterable[int]) -> bytes:
    return array.array("Q", values).tobytes()


def words_at(address: int, nbytes: int) -> list[int]:
    return array.array("Q", ctypes.string_at(address, nbytes // WORD * WORD)).tolist()


def field_of(owner: Any, word: int) -> int | None:
    """The offset in a Python object of the one word that has this value, if any. So no layout is assumed."""
    found = words_at(id(owner), type(owner).__basicsize__)
    return found.index(word) * WORD if found.count(word) == 1 else None
