"""A tensor with no data that records what is done to it.

Under inference mode even composite operators such as `layer_norm` reach `__torch_dispatch__` whole. Tracing this way
takes milliseconds at any size, and imports none of torch's compiler stack.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kexp.kernels.rowir import graph
from kexp.kernels.rowir.graph import Permuted, Space, Value
from kexp.kernels.rowir.nodes import CONDITIONS, NotARowProgram
from kexp.records import Shape

Dims = int | Sequence[int] | None
FLOATS = (torch.float32, torch.bfloat16, torch.float16)

RULES: dict[str, Callable[..., Any]] = {}  # by ATen name; each takes that operator's arguments


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


@dataclass
class Contents:
    """Shared by a tensor and its reshapes, so that a write through one shows in all."""

    value: Value
    writable: bool = True


class Traced(torch.Tensor):
    contents: Contents

    @staticmethod
    def __new__(cls, contents: Value | Contents, shape: Iterable[int], dtype: torch.dtype) -> "Traced":
        if dtype is torch.float64 or dtype.is_complex:
            raise NotARowProgram(f"it computes in {dtype}")
        tensor = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=torch.device("cpu"))
        tensor.contents = contents if isinstance(contents, Contents) else Contents(contents)
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({tuple(self.shape)}, {self.dtype})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotARowProgram(f"{func} met a traced tensor after its trace had ended")


class RowRecording(TorchDispatchMode):
    """Applies the rules. Doing so in the tensor subclass would import torch.distributed, which takes a second."""

    def __init__(self, rules: Mapping[str, Callable[..., Any]] = RULES) -> None:
        super().__init__()
        self.rules = rules

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(isinstance(leaf, Traced) for leaf in tree_leaves((args, kwargs))):
            if torch.Tag.nondeterministic_seeded in func.tags:
                raise NotARowProgram(f"{func} is random")
            return func(*args, **kwargs)
        with self:
            return _record(self.rules, func, args, kwargs)


def _record(rules: Mapping[str, Callable[..., Any]], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    if name in rules and "out" not in kwargs:
        return rules[name](*args, **kwargs)
    if name.endswith("_") and name[:-1] in rules:
        if not isinstance(args[0], Traced) or not args[0].contents.writable:
            raise NotARowProgram(f"{func} writes to an input, or to a tensor that is expanded, permuted or split")
        written = convert(rules[name[:-1]](*args, **kwargs), args[0].dtype)
        if written.shape != args[0].shape:
            raise NotARowProgram(f"{func} changes a tensor's shape in place")
        args[0].contents.value = written.contents.value
        return args[0]
    result = func.decompose(*args, **kwargs)
    if result is NotImplemented:
        raise NotARowProgram(f"{func} is neither elementwise nor a sum, maximum or minimum")
    return result


def value_of(x: Any) -> Value:
    if isinstance(x, Traced):
        return x.contents.value
    if not isinstance(x, torch.Tensor):
        return Value("constant", 1, detail=x)
    first = x.flatten()[0].item()
    if not (x == first).all():
        raise NotARowProgram("it uses a tensor that is neither an argument nor one value throughout")
    constant = Value("constant", 1, detail=float(first))
    return graph.broadcast(_nonzero(constant) if _is_condition(x) else constant, (), shape_of(x))


def shape_of(x: Any) -> Shape:
    return tuple(x.shape) if isinstance(x, torch.Tensor) else ()


def apply(op: str, *args: Any, floating: bool = False) -> Traced:
    """One elementwise step, with PyTorch's broadcasting and dtype. `floating` promotes integers."""
    if moved := next(filter(None, map(_moved_axes, args)), None):
        rank = len(moved.order)
        if all(len(shape_of(arg)) <= rank for arg in args):
            restored = [_put_back(arg, moved.order) if shape_of(arg) else arg for arg in args]
            if not any(map(_moved_axes, restored)):
                return permuted(apply(op, *restored, floating=floating), moved.order)
    conditions = len(args) if op in ("and", "or", "not") else int(op == "where")
    columns = [set(sizes) - {1} for sizes in zip_longest(*(shape_of(arg)[::-1] for arg in args), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in columns):
        raise NotARowProgram(f"the shapes {[shape_of(arg) for arg in args]} do not broadcast")
    shape = tuple(min(sizes, default=1) for sizes in reversed(columns))
    dtype = torch.bool if op in CONDITIONS else _promoted(args[conditions:])
    if floating and not dtype.is_floating_point:
        dtype = torch.float32
    values = [_as_condition(arg) if place < conditions else _as_number(arg) for place, arg in enumerate(args)]
    spread = tuple(graph.broadcast(value, shape_of(arg), shape) for value, arg in zip(values, args, strict=True))
    result = Value(op, math.prod(shape), spread)
    if dtype is torch.bool and op not in CONDITIONS:
        result = _nonzero(result)
    return Traced(result, shape, dtype)


def convert(x: Traced, dtype: torch.dtype | None, rounds: bool = False) -> Traced:
    """Change the dtype. Only an explicit cast sets `rounds`; between other steps, values stay in float32."""
    if dtype is None or dtype is x.dtype:
        return x
    if moved := _moved_axes(x):
        return permuted(convert(_put_back(x, moved.order), dtype, rounds), moved.order)
    if dtype is torch.bool:
        return Traced(_as_condition(x), x.shape, dtype)
    if x.dtype is not torch.bool and not dtype.is_floating_point and dtype is not torch.int64:
        raise NotARowProgram(f"it converts {x.dtype} to {dtype}")
    if x.is_floating_point() and not dtype.is_floating_point:
        raise NotARowProgram(f"it truncates {x.dtype} to {dtype}")
    value = _as_number(x)
    if rounds and dtype in FLOATS[1:]:
        value = Value("cast", value.size, (value,), dtype_name(dtype))
    return Traced(value, x.shape, dtype)


def reduce(op: str, x: Traced, dims: Dims = None, keepdim: bool = False) -> Traced:
    """Each run of neighbouring axes is one reduction, the innermost first."""
    if moved := _moved_axes(x):
        gone = [moved.order[axis] for axis in axes(x, dims)]
        left = [axis for axis in moved.order if keepdim or axis not in gone]
        return permuted(reduce(op, _put_back(x, moved.order), gone, keepdim), [sorted(left).index(a) for a in left])
    reduced, shape, value = axes(x, dims), list(x.shape), _as_number(x)
    for chosen, group in groupby(reversed(range(x.dim())), key=reduced.__contains__):
        run = list(group)
        if chosen:
            start, stop = run[-1], run[0] + 1
            space = Space(math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:]))
            value = graph.reduce(op, value, space)
            shape[start:stop] = [1] * len(run)
    kept = [size for axis, size in enumerate(shape) if keepdim or axis not in reduced]
    if x.dtype is torch.bool and op != "sum":
        return Traced(_nonzero(value), kept, torch.bool)
    return Traced(value, kept, x.dtype if x.is_floating_point() or op != "sum" else torch.int64)


def permuted(x: Traced, order: Sequence[int]) -> Traced:
    shape, value, unmoved = [x.shape[axis] for axis in order], value_of(x), shape_of(x)
    if moved := _moved_axes(x):
        value, unmoved, order = moved.value, moved.shape, [moved.order[axis] for axis in order]
    if (long := [axis for axis in order if unmoved[axis] > 1]) != sorted(long):
        value = Value("permuted", value.size, detail=Permuted(value, unmoved, tuple(order)))
    return Traced(value, shape, x.dtype)


def _moved_axes(x: Any) -> Permuted | None:
    """Return x's pending permutation, if any. None after a reshape, since it can then no longer be undone."""
    if not isinstance(x, Traced) or x.contents.value.op != "permuted":
        return None
    moved = x.contents.value.detail
    return moved if shape_of(x) == tuple(moved.shape[axis] for axis in moved.order) else None


def _put_back(x: torch.Tensor, order: Sequence[int]) -> Traced:
    padded = Traced(value_of(x), (1,) * (len(order) - x.dim()) + shape_of(x), x.dtype)
    return permuted(padded, [order.index(axis) for axis in range(len(order))])


def axes(x: torch.Tensor, dims: Dims) -> set[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.dim())
    if any(not -max(x.dim(), 1) <= dim < max(x.dim(), 1) for dim in listed):
        raise NotARowProgram(f"a tensor of {x.dim()} axes has no axis {dims}")
    return {dim % x.dim() for dim in listed if x.dim()}


def count(x: torch.Tensor, dims: Dims = None) -> Traced:
    """Return a reduction's element count as a run-time value; a Python number would be baked in."""
    return Traced(Value("count", 1, detail=math.prod(x.shape[axis] for axis in axes(x, dims))), (), x.dtype)


def index(x: torch.Tensor, dim: int) -> Traced:
    """Each element's position along `dim`, in a shape that broadcasts against x."""
    size = x.shape[dim]
    value = Value("index", size) if size > 1 else value_of(0.0)
    return Traced(value, (size, *[1] * (x.dim() - 1 - dim % x.dim())), torch.int64)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_condition(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype is torch.bool


def _nonzero(value: Value) -> Value:
    return Value("ne", value.size, (value, _filled(0.0, value.size)))


def _filled(number: float, size: int) -> Value:
    return graph.broadcast(value_of(number), (), (size,))


def _as_condition(x: Any) -> Value:
    return value_of(x) if _is_condition(x) else _nonzero(value_of(x))


def _as_number(x: Any) -> Value:
    value = value_of(x)
    if not _is_condition(x):
        return value
    return Value("where", value.size, (value, _filled(1.0, value.size), _filled(0.0, value.size)))


def _promoted(args: Sequence[Any]) -> torch.dtype:
    small = [torch.empty([1][: x.dim()], dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in args]
    return torch.result_type(small[0], small[-1])
