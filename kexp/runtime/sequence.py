"""Turns consecutive kernel calls into a table, which one loop in C then runs.

A flat forward's file has each such sequence as a Python function of addresses and sizes. That function runs only once
for each model, on placeholders, with kernels that note their arguments.
"""

import array
import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kexp.runtime import native

FILE = "kernels/sequence.cpp"


class _Callee(ctypes.Structure):
    _fields_ = (("call", ctypes.c_int64), ("kinds", ctypes.c_char_p))  # as in host.h


@dataclass(frozen=True)
class _Placeholder:
    """One of the integers that the sequence is called with, plus a constant. The first of them is always zero."""

    index: int
    constant: int = 0

    def __add__(self, constant: int) -> "_Placeholder":
        return _Placeholder(self.index, self.constant + constant)


class Table:
    def __init__(self) -> None:
        self._words, self._most_arguments = array.array("q"), 0

    def function(self, library: ctypes.CDLL, name: str) -> Callable[..., None]:
        """Like `native.function`, but a call of the result only joins the table."""
        callee = ctypes.CFUNCTYPE(ctypes.POINTER(_Callee))((f"kexp_callee_{name}", library))().contents
        call, kinds = callee.call, callee.kinds.decode()

        def note(*arguments: Any) -> None:
            self._words.extend((call, len(kinds)))
            self._most_arguments = max(self._most_arguments, len(kinds))
            for kind, argument in zip(kinds, arguments, strict=True):
                is_given = isinstance(argument, _Placeholder)
                index, constant = (argument.index, argument.constant) if is_given else (0, argument)
                self._words.extend((index, *struct.unpack("q", struct.pack(kind, constant))))

        return note

    def record(self, calls: Callable[..., None], bound: tuple[Any, ...], library: ctypes.CDLL) -> Callable[..., None]:
        """Return a function of `values` that does what `calls(bound, *values)` would with real kernels."""
        calls(bound, *map(_Placeholder, range(1, calls.__code__.co_argcount)))
        run, words, most_arguments = native.function(library, "run_sequence"), self._words, self._most_arguments

        def sequence(*values: int) -> None:
            given = array.array("q", (0, *values))  # each call has its own, so threads share nothing that changes
            run(*words.buffer_info(), most_arguments, given.buffer_info()[0])

        return sequence


def flattened(bound: Sequence[Any]) -> list[Any]:
    """A forward's bound values, followed by those of its sequences."""
    return [*bound, *(inner for kind, spec in bound if kind == "sequence" for inner in spec["bound"])]
