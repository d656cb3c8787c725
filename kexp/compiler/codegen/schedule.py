"""The schedule: a flat forward as a list of typed instructions. Memory is planned on it, and it is then printed."""

import itertools
import keyword
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch

from kexp.compiler.ir import leaves
from kexp.compiler.layouts import Dims
from kexp.compiler.printer import Call, Var, call_text


@dataclass(frozen=True)
class Address:
    """A tensor's data pointer, plus `offset` bytes. A use keeps the tensor alive, but does not show it to torch."""

    tensor: Var
    offset: Any = 0

    @property
    def name(self) -> str:
        return f"{self.tensor.name}_at"


Operand: TypeAlias = Var | Address | sympy.Symbol


@dataclass(frozen=True)
class Require:
    condition: Call


@dataclass(frozen=True)
class Assign:
    target: Operand
    value: Call
    may_raise: bool = False  # so it stays even if nothing uses the target
    is_light: bool = False  # it is no torch computation, so it may move before kernel calls that it does not depend on


@dataclass(frozen=True)
class ReadSizes:
    tensor: Var
    sizes: tuple[sympy.Symbol, ...]
    nonzero: tuple[sympy.Symbol, ...]  # those that no other guard bounds


@dataclass(frozen=True)
class Allocate:
    """A kernel's result. It is contiguous unless it has strides."""

    tensor: Var
    shape: Dims
    strides: Dims | None
    dtype: torch.dtype


@dataclass(frozen=True)
class KernelCall:
    function: Var
    args: tuple[Any, ...]
    may_raise: bool = False  # an exception of its own, which a sequence could not pass on


@dataclass(frozen=True)
class KernelSequence:
    """Calls that run from C, with no Python between them."""

    function: Var
    calls: tuple[KernelCall, ...]


@dataclass(frozen=True)
class Free:
    values: tuple[Var, ...]


@dataclass(frozen=True)
class Write:
    """Changes an argument. No guard may follow it."""

    statement: Call


@dataclass(frozen=True)
class Return:
    value: Any


Instruction = Require | Assign | ReadSizes | Allocate | KernelCall | KernelSequence | Free | Write | Return


def defined(instruction: Instruction) -> list[Operand]:
    """Empty for an instruction that is there for its effect."""
    match instruction:
        case Assign(target):
            return [target]
        case ReadSizes(_, sizes):
            return list(sizes)
        case Allocate(tensor):
            return [tensor, Address(tensor)]
    return []


def used(instruction: Instruction) -> list[Operand]:
    match instruction:
        case Require(call) | Assign(_, call) | Write(call):
            return _operands(call.args, call.kwargs)
        case ReadSizes(tensor):
            return [tensor]
        case Allocate(_, shape, strides):
            return _operands(shape, strides)
        case KernelCall(function, args):
            return _operands(function, args)
        case Return(value):
            return _operands(value)
    return []


def _operands(*trees: Any) -> list[Operand]:
    found: list[Operand] = []
    for leaf in leaves(trees):
        if isinstance(leaf, Address):
            found += [Address(leaf.tensor), *_operands(leaf.offset)]
        elif isinstance(leaf, sympy.Expr):
            found += leaf.free_symbols
        elif isinstance(leaf, Var):
            found.append(leaf)
    return found


class Schedule:
    """Collects instructions. No value ever changes, so an expression or a guard that repeats is added only once."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.bound: dict[str, tuple[str, Any]] = {}  # by name: what the runtime looks up once for each module
        self._known: dict[str, Var] = {}  # by the text of a call or a binding
        self._guards: set[str] = set()
        self._names: set[str] = set()  # of the bindings, and of their addresses
        self._numbers = {"n": itertools.count(), "t": itertools.count()}

    def add(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)

    def has_sizes(self, shape: Dims) -> bool:
        """Whether the instructions so far define all that the shape is computed from."""
        return {operand for one in self.instructions for operand in defined(one)}.issuperset(_operands(shape))

    def fresh(self, is_size: bool = False) -> Var:
        prefix = "n" if is_size else "t"
        return Var(f"{prefix}{next(self._numbers[prefix])}", is_freed=not is_size)

    def require(self, condition: str, *args: Any) -> None:
        call = Call(condition, args)
        if (key := call_text(call)) not in self._guards:
            self._guards.add(key)
            self.add(Require(call))

    def once(self, function: Any, *args: Any, is_size: bool = False) -> Var:
        value = Call(function, args)
        if (key := call_text(value)) not in self._known:
            self._known[key] = self.fresh(is_size)
            self.add(Assign(self._known[key], value, is_light=is_size))
        return self._known[key]

    def bind(self, words: str, kind: str, spec: Any) -> Var:
        """Its name is made of `words`, which may be a user's. Of the kind "address", only its `Address` is defined."""
        if (key := repr((kind, spec))) not in self._known:
            name = re.sub(r"\W+", "_", words, flags=re.ASCII).strip("_")
            if not re.match(r"(self|run|bound)_|[A-Z][a-z]", name) or keyword.iskeyword(name):
                name = f"bound_{name}"
            stem, number = name, 1
            while not self._names.isdisjoint((name, f"{name}_at")):  # a bound tensor's own address may be read later
                name = f"{stem}_{(number := number + 1)}"
            self._names |= {name, f"{name}_at"}
            suffix = "_at" if kind == "address" else ""
            self._known[key], self.bound[name + suffix] = Var(name), (kind, spec)
        return self._known[key]
