"""Records the torch calls of a forward as steps, while they run on real tensors with symbolic sizes."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kexp.models.regions import rules
from kexp.models.regions.aliasing import CASTS
from kexp.models.regions.graph import Graph, Step, Untraceable, leaves, mapped, steps_in
from kexp.models.regions.recording import Recording, version
from kexp.models.regions.sizes import OF_SIZES, Size
from kexp.models.regions.spelling import function_name, short_name
from kexp.runtime.flat import edited

# What the checks on arguments and weights settle, or what cannot change a result.
SETTLED = {
    *("dtype", "device", "layout", "dim", "ndim", "ndimension", "element_size", "itemsize", "get_device", "type"),
    *("is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_mps", "is_xpu", "is_meta", "is_nested", "is_sparse"),
    *("requires_grad", "grad_fn", "is_leaf", "is_contiguous", "is_inference", "result_type", "hash"),
}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
READ_STRIDES = {"as_strided", "as_strided_", "set_", "resize_", "resize_as_"}
VALUE_SHAPED = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "ipow", "imod", "iand", "ior", "ixor"}
ENTERED = {"multi_head_attention_forward"}  # written in Python, and worth seeing into
ON_HOST = "on host"  # marks the calls that give Python a tensor's value


def finish(tracer: "Tracer", result: Any) -> tuple[Graph, dict[sympy.Symbol, Any], tuple[Any, ...]]:
    """The graph, what its declared symbols must equal, and what tells its control-flow path from another."""
    recording = tracer.recording
    sizes = recording.sizes

    def resolve(leaf: Any) -> Any:
        return sizes.resolve(leaf) if isinstance(leaf, sympy.Expr) else leaf

    for step in recording.steps:
        step.args, step.kwargs, step.shape = mapped(resolve, (step.args, step.kwargs, step.shape))
    device = next((device for device in recording.devices if device.type != "cpu"), torch.device("cpu"))
    graph = Graph(_checks_first(recording.steps), mapped(resolve, result), sizes.hints, device).pruned()
    known = {symbol: sizes.resolve(symbol) for symbol in sizes.known}
    checks = [step for step in graph.steps if step.kind == "check" and step.detail is not OF_SIZES]
    read = [(step.function, *map(_constant, leaves(step.args))) for step in checks]
    given = [(step.dtype, len(step.shape), step.detail) for step in graph.steps if step.example is not None]
    return graph, known, (tracer.course, read, given, len(sizes.hints))


def _checks_first(steps: list[Step]) -> list[Step]:
    """Each check of sizes moves up to where they become known, so that a call which misses has cost little."""
    declared = {symbol: place for place, step in enumerate(steps) for symbol in step.declares}
    places = {}
    for place, step in enumerate(steps):
        if step.detail is not OF_SIZES:
            places[step] = place
        elif symbols := sympy.Tuple(*step.args).free_symbols:
            places[step] = max(declared[symbol] for symbol in symbols)
    return sorted(places, key=places.__getitem__)


def _constant(leaf: Any) -> Any:
    return leaf.detail if isinstance(leaf, Step) else leaf


class Tracer(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording, self.sizes = recording, recording.sizes
        self.course: list[str] = []
        self.refusal: Untraceable | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = short_name(func), kwargs or {}
        if name in ENTERED and hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        try:
            return self._handle(func, name, args, kwargs)
        except Untraceable as refusal:
            self.refusal = refusal
            raise

    def _handle(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in ("shape", "size", "numel", "nelement", "len"):
            return self._size(name, self.recording.step(args[0]).shape, *args[1:], *kwargs.values())
        if name in SETTLED and (name != "type" or len(args) + len(kwargs) == 1):
            return func(*args, **kwargs)
        if name in READ_STRIDES or name in VALUE_SHAPED or kwargs.get("out") is not None:
            raise Untraceable(f"calls {name}" + (" with `out`" if "out" in kwargs else ""))
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(torch.is_autocast_enabled(device) for device in {x.device.type for x in tensors} - {"meta"}):
            raise Untraceable("runs under autocast")
        in_place = name == "setitem" or name in IN_PLACE_OPERATORS or name.endswith("_") or kwargs.get("inplace")
        recorded = mapped(self.recording.encode, (args, kwargs)) if tensors else None
        if in_place:
            self.recording.begin_edit(args[0], tensors)
        versions = list(map(version, tensors))
        real_args, real_kwargs = mapped(self._hint, (args, kwargs))
        result = real_args[0].detach() if name == "data" else func(*real_args, **real_kwargs)  # its edits must count
        if recorded is None and not isinstance(result, Tensor):
            return result
        if isinstance(result, Tensor) and result.grad_fn is not None:
            raise Untraceable("computes gradients")
        args, kwargs = recorded or mapped(self.recording.encode, (args, kwargs))
        function_name(func)  # refuses what the forward could not name
        self.course.append(name)
        if in_place:
            self.recording.bind(tensors[0], self.recording.add(self._edit(func, name, args, kwargs)))
            return result
        if versions != list(map(version, tensors)) or _is_random(name, args, kwargs):
            raise Untraceable(f"calls {name}, which has effects beside its result")
        if isinstance(result, Tensor):
            step = self._step(func, name, args, kwargs, tensors, result)
            return self.recording.bind_result(result, step, name, tensors, kwargs)
        if isinstance(result, tuple | list) and all(isinstance(x, Tensor | None) for x in result):
            return self._several(func, name, args, kwargs, tensors, result)
        return self._number(func, name, args, kwargs, result)

    def _hint(self, leaf: Any) -> Any:
        return self.sizes.hint(leaf.dim) if type(leaf) is Size else leaf

    def _size(self, name: str, shape: tuple[Any, ...], axis: int | None = None) -> Any:
        if name == "len":
            return self.sizes.fix(shape[0])
        if name in ("numel", "nelement"):
            return self.sizes.wrap(math.prod(shape))
        return torch.Size(list(map(self.sizes.wrap, shape))) if axis is None else self.sizes.wrap(shape[axis])

    def _step(self, func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor], result: Tensor) -> Step:
        if name == "squeeze":  # the rank of its result depends on the sizes
            for axis in leaves((args[1:], kwargs)) or range(len(args[0].shape)):
                self.sizes.compare((args[0].shape or (1,))[axis], "==", 1)
        inputs = steps_in((args, kwargs))
        if name in DROPOUTS | CASTS | {"detach", "data"} and _is_same(tensors[0], result):
            return Step("same", func, args, kwargs, inputs[0].shape)
        floats = result.is_floating_point() and bool(tensors) and all(x.is_floating_point() for x in tensors)
        converts = floats and name in CASTS and result.dtype is not tensors[0].dtype
        if converts and result.device == tensors[0].device and "memory_format" not in kwargs:
            return rules.pointwise(self.sizes, Tensor.to, (inputs[0], result.dtype), {})
        if floats and name in rules.POINTWISE - CASTS and not _symbolic(args, kwargs):
            return rules.pointwise(self.sizes, func, args, kwargs)
        if func is F.embedding:
            return Step("lookup", func, args, kwargs, (*args[0].shape, args[1].shape[1]))
        if name in rules.RULES and (floats or name in rules.WITH_MASKS) and result.dim():
            rule = rules.RULES[name]
            if _accepts(rule, len(args), tuple(kwargs)) and (step := rule(self.sizes, *args, **kwargs)):
                return step
        return Step("call", func, args, kwargs)

    def _edit(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Step:
        plain = name[1:] if name in IN_PLACE_OPERATORS else name.removesuffix("_")
        if _is_random(plain, args, kwargs):
            raise Untraceable("draws random numbers")
        alike = {step.dtype for step in steps_in((args, kwargs))} == {args[0].dtype} and args[0].dtype.is_floating_point
        if plain in DROPOUTS:
            return Step("same", Tensor.detach, args[:1], shape=args[0].shape)
        if plain == "masked_fill" and not kwargs:
            return rules.masked_fill(self.sizes, *args)
        function = func if kwargs.get("inplace") else getattr(Tensor, plain, None)
        if alike and function and plain in rules.POINTWISE and not _symbolic(args, kwargs):
            return rules.pointwise(self.sizes, function, args, {k: v for k, v in kwargs.items() if k != "inplace"})
        return Step("call", edited, (func, *args), kwargs)

    def _several(self, func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor], result: Any) -> Any:
        if name in ("split", "chunk", "unbind") and all(x.is_floating_point() and x.numel() for x in result):
            given = args[1:] if name == "unbind" else args[2:]
            for size in _symbolic(args, kwargs):
                self.sizes.fix(size)
            steps = rules.pieces(self.sizes, name, args[0], result, kwargs.get("dim", given[0] if given else 0))
        else:
            whole = self.recording.add(Step("call", func, args, kwargs))
            self.recording.check("len({}) == {}", whole, len(result))
            steps = [Step("call", operator.getitem, (whole, index)) for index in range(len(result))]
        bind, pairs = self.recording.bind_result, zip(result, steps, strict=True)
        return type(result)([x if x is None else bind(x, step, name, tensors, kwargs) for x, step in pairs])

    def _number(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        """A branch on a mask takes few ways, each of which can be traced. One on activations would rarely repeat."""
        if any(map(self.recording.is_computed, steps_in((args, kwargs)))):
            raise Untraceable(f"reads computed values in Python, through {name}")
        if type(result) is not bool and (type(result) is not int or name != "item"):
            raise Untraceable(f"reads a tensor in Python, through {name}")
        step = self.recording.add(Step("call", func, args, kwargs, detail=ON_HOST))
        if type(result) is int:
            return self.sizes.wrap(self.sizes.declare(step, [result])[0])
        self.recording.check("{}" if result else "not {}", step)
        return result


def _symbolic(args: Any, kwargs: Any) -> list[sympy.Expr]:
    return [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, sympy.Expr)]


def _is_same(tensor: Tensor, result: Tensor) -> bool:
    return result is tensor or (result.dtype is tensor.dtype and result.is_set_to(tensor))


def _is_random(name: str, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """The generator's state shows this on the CPU. These are the usual ways on any device."""
    if name in DROPOUTS:
        return bool(kwargs.get("training", args[-1] is True) and kwargs.get("p", True))
    if name == "scaled_dot_product_attention":
        return bool(kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
    return name.startswith("rand") or name in ("bernoulli", "multinomial", "normal", "uniform", "exponential")


@functools.cache
def _accepts(rule: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(rule).bind(None, *[None] * positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
