"""A traced region: a list of steps, each of which uses only earlier ones."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import sympy
import torch

from kexp.runtime.guards.paths import AttrPath

Dim = Any  # an int, or a polynomial in the symbols that steps declare
Place = tuple[str, int]  # a file and a line

StepKind = Literal[
    # What the tracer records
    "python",  # `function` is an expression with {} for each of `args`; it reads an argument, or builds a result
    "check",  # the same, and a condition under which the trace holds
    "write",  # the same, and a statement that changes an argument; all of them come after every check
    "bound",  # a value that is looked up once for each module; `detail` says how
    "weight",  # a tensor of the module; `detail` is its attribute path
    "call",  # any torch function, whose result's sizes are read when it has run
    "same",  # a call that returns its input
    "replica",  # a view whose strides or aliasing can be observed, which torch makes as the model wrote it
    # Calls whose shape follows from a rule. One that is only "shaped" is left to torch.
    "reshape", "permute", "narrow", "expand", "contiguous",
    "pointwise", "reduction", "lookup", "cat", "linear", "matmul", "attention", "shaped",
    "by_channel",  # a batch norm or a PReLU of an image: pointwise, but its vectors run along axis 1
    "conv",  # `detail` is its geometry
    "weight_norm",  # of two weights, so a convolution can pack its result
    "pad",  # with zeros, along an image's spatial axes
    "pool",  # `detail` has the options of that op
    "group_norm",  # or an instance norm; `detail` is the number of groups
    "reduce", "cumsum",  # `detail` has the axes. A "reduction" is over the last axis alone, and keeps it
    # What the passes add
    "rope",
    "append",  # a `cat` onto a KV cache. Its `args` are the old tensor's holder and key, that tensor, and new tokens
    "kernel",  # `detail` is its spec. A GEMM's `args` are x, its weights, its biases and its epilogue's operands.
    # A convolution's are x, its weight, its bias or None, and its epilogue's operands, with a row for each pixel
    "output",  # one of a row kernel's results
    "entry",  # a kernel that is called with tensors
]  # fmt: skip
VIEWS = ("reshape", "permute", "narrow", "expand", "contiguous", "replica")

_SEQUENCES = (tuple, list)


class Untraceable(Exception):
    """The call cannot become a flat forward. The message completes "because it ..."."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.place = place  # for a cause that is found only after its line has run


@dataclass(eq=False, repr=False)
class Step:
    kind: StepKind
    function: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[Dim, ...] = ()
    dtype: torch.dtype | None = None  # None for anything but a tensor
    declares: tuple[sympy.Symbol, ...] = ()  # its sizes, or the integer that it is
    detail: Any = None
    site: AttrPath = ()  # the inner module that made the call
    was_contiguous: bool = True  # in the example; it says what is worth a kernel, never what is correct
    is_channels_last: bool = False  # in the example, or after a convolution's kernel; it too is only a guess
    example: torch.Tensor | None = None  # for weights and arguments
    strides: tuple[Dim, ...] | None = None  # eager's, where they can be observed; torch must see the value with them
    may_raise: bool = False  # on values or sizes that pass every check, so it runs even if nothing uses it

    @property
    def inputs(self) -> list["Step"]:
        return steps_in((*self.args, *self.kwargs.values()))

    def become(self, kind: StepKind, function: Any, *args: Any, detail: Any = None) -> None:
        """Rewrite the step in place to compute the same value another way, so that its users need no change."""
        self.kind, self.function, self.args, self.kwargs, self.detail = kind, function, args, {}, detail
        self.may_raise = False


@dataclass(frozen=True)
class Graph:
    steps: list[Step]
    result: Any  # steps and constants, in tuples
    hints: dict[sympy.Symbol, int]  # each symbol's value in the traced call
    device: torch.device
    returns_given: bool = False  # a result may share memory with an argument or a weight

    def copy(self) -> "Graph":
        twins: dict[Step, Step] = {}
        for step in self.steps:
            args, kwargs = replaced((step.args, step.kwargs), twins)
            twins[step] = dataclasses.replace(step, args=args, kwargs=kwargs)
        return dataclasses.replace(self, steps=list(twins.values()), result=replaced(self.result, twins))

    def pruned(self) -> "Graph":
        """Return the graph with dead steps removed."""
        needed = set(steps_in([self.result]))
        for step in reversed(self.steps):
            if step in needed or step.declares or step.may_raise or step.kind in ("check", "write"):
                needed.update([step, *step.inputs])
        return dataclasses.replace(self, steps=[step for step in self.steps if step in needed])

    def users(self) -> dict[Step, list[Step]]:
        """Map each step to its users, in order. The region's result counts as a final user."""
        found = defaultdict(list)
        for step in (*self.steps, Step("python", args=(self.result,))):
            for used in step.inputs:
                found[used].append(step)
        return found

    def hint(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(dim if isinstance(dim, int) else int(dim.xreplace(self.hints)) for dim in dims)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to every leaf of nested tuples, lists, dicts and slices."""
    if isinstance(tree, tuple):
        return tuple([mapped(function, part) for part in tree])
    if isinstance(tree, list):
        return [mapped(function, part) for part in tree]
    if isinstance(tree, dict):
        return {key: mapped(function, part) for key, part in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves(parts: Iterable[Any]) -> list[Any]:
    found = []
    for part in parts:
        if isinstance(part, _SEQUENCES):
            found += leaves(part)
        elif isinstance(part, dict):
            found += leaves(part.values())
        elif type(part) is slice:
            found += part.start, part.stop, part.step
        else:
            found.append(part)
    return found


def steps_in(parts: Iterable[Any]) -> list[Step]:
    return list({leaf: None for leaf in leaves(parts) if type(leaf) is Step})


def replaced(tree: Any, values: dict[Step, Any]) -> Any:
    return mapped(lambda leaf: values.get(leaf, leaf) if type(leaf) is Step else leaf, tree)
