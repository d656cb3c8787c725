"""Splits a function into its leading linear layer and the rest."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kexp.kernels.rowir.nodes import NotARowProgram, Plan
from kexp.kernels.rowir.planning import trace
from kexp.runtime.modes import all_keywords

ALONG_LAST_AXIS = ("size // shape[-1]", "shape[-1]")
TAKEN = re.compile(r"x|weight|bias|[mnk]|[nk]_stride|leading|depth|panels")  # by a layer's Python function
# Maps each way to write a GEMM to (x, the KxN matrix, bias). Any other keyword is a TypeError.
SPELLINGS: dict[Callable[..., Any], Callable[..., tuple[Any, Any, Any]]] = {
    F.linear: lambda input, weight, bias=None: (input, weight.t(), bias),
    torch.matmul: lambda input, other: (input, other, None),
    torch.mm: lambda input, mat2: (input, mat2, None),
    torch.addmm: lambda input, mat1, mat2: (mat1, mat2, input),
}
SPELLINGS |= {getattr(torch.Tensor, name): SPELLINGS[getattr(torch, name)] for name in ("matmul", "mm", "addmm")}


@dataclass(frozen=True)
class LeadingLinear:
    """`x`, `weight`, `bias` and `others` are indices into the function's arguments."""

    x: int
    weight: int
    bias: int | None
    transposed: bool  # the weight is KxN
    others: tuple[int, ...]
    rest: Callable[..., Any]  # takes the GEMM's output, then `others`
    product: torch.Tensor  # the GEMM's output, as a meta tensor
    depth: int  # K


class _Found(Exception):
    """Stops a run at its first GEMM, and carries the operands."""


class _Replace(TorchFunctionMode):
    """Calls `replacement` in place of the first GEMM, with that GEMM's operands."""

    def __init__(self, replacement: Callable[..., Any]) -> None:
        super().__init__()
        self.pending = [replacement]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SPELLINGS and self.pending:
            return self.pending.pop()(*SPELLINGS[func](*args, **kwargs or {}))
        return func(*args, **all_keywords(func, kwargs))


def split(function: Callable[..., Any], arguments: Sequence[Any]) -> LeadingLinear:
    """Raises `NotARowProgram` unless the first GEMM's operands are the function's own, unmodified arguments."""
    blanks = [torch.empty(x.shape, dtype=x.dtype, device="meta") if torch.is_tensor(x) else x for x in arguments]
    x, matrix, bias = _first_product(function, blanks)
    weight = matrix if matrix._base is None else matrix._base
    places = {id(blank): place for place, blank in enumerate(blanks) if torch.is_tensor(blank) and not blank._version}
    if any(id(operand) not in places for operand in (x, weight, bias) if operand is not None):
        raise NotARowProgram("its first matrix product is not of its own arguments")
    layouts = [(view.shape, view.stride()) for view in (weight.t(), weight)] if weight.dim() == 2 else []
    if (matrix.shape, matrix.stride()) not in layouts or (bias is not None and bias.shape != matrix.shape[1:]):
        raise NotARowProgram("its first matrix product is not a linear layer")
    product = x.new_empty((*x.shape[:-1], matrix.shape[1]))
    # x stays available to `rest` if its shape allows it to be a residual.
    used_up = [weight, *([] if bias is None else [bias]), *([] if x.shape == product.shape else [x])]
    others = tuple(place for place, blank in enumerate(blanks) if not any(blank is each for each in used_up))

    def rest(*given: Any) -> Any:
        result, values = given[0], list(blanks)
        values[places[id(x)]] = torch.empty((*result.shape[:-1], x.shape[-1]), dtype=x.dtype, device="meta")
        for place, value in zip(others, given[1:], strict=True):
            values[place] = value
        with _Replace(lambda *operands: result.clone()):  # a copy, since later steps may work in place
            return function(*values)

    transposed = layouts.index((matrix.shape, matrix.stride())) == 1
    return LeadingLinear(
        places[id(x)], places[id(weight)], places.get(id(bias)), transposed, others, rest, product, x.shape[-1]
    )


def trace_epilogue(function: Callable[..., Any], arguments: Sequence[Any]) -> Plan:
    """Trace `function(output of a GEMM, *operands)` on examples. Raises `NotARowProgram` unless it is elementwise."""
    clashes = any(map(TAKEN.fullmatch, inspect.signature(function).parameters))
    plan = trace((lambda *unnamed: function(*unnamed)) if clashes else function, arguments)
    stage = plan.stages[0]
    if not (
        plan.lead == plan.parameters[0]
        and [tensor.shape for tensor in plan.made] == ["shape"]
        and not plan.returns_tuple
        and not stage.program.reduces
        and stage.sizes == ALONG_LAST_AXIS
        and all(number in plan.parameters for number in stage.numbers)
    ):
        raise NotARowProgram("it is not one elementwise function of the GEMM's output")
    return plan


def epilogue_declines(plan: Plan) -> list[str]:
    """Python conditions, on the operands and on the GEMM's output `shape`, under which the epilogue does not apply."""
    return [
        *(condition for condition in plan.declines if condition not in ("not shape", "not shape[-1]")),
        *(f"{x.name}.dtype is not torch.{x.dtype} or {x.name}.shape != {x.shape}" for x in plan.inputs[1:]),
    ]


def _first_product(function: Callable[..., Any], blanks: Sequence[Any]) -> tuple[Any, ...]:
    def stop(*operands: Any) -> None:
        raise _Found(*operands)

    try:
        with torch.no_grad(), _Replace(stop):
            function(*blanks)
    except _Found as found:
        return found.args
    except Exception as error:  # the function can run arbitrary code
        raise NotARowProgram(f"tracing it raised {type(error).__name__}: {error}".splitlines()[0]) from error
    raise NotARowProgram("it has no matrix product")
