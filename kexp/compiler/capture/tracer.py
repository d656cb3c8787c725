"""Records the torch calls of a forward as steps, while they run on real tensors with symbolic sizes."""

import contextlib
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kexp.compiler.capture import conv_rules, layer_rules, shape_rules  # noqa: F401 - the first adds to RULES
from kexp.compiler.capture.argument_edits import write_back
from kexp.compiler.capture.decompositions import decomposition_of
from kexp.compiler.capture.fast_paths import DEFINED, FastPaths, is_detecting_causality
from kexp.compiler.capture.instructions import set_hook
from kexp.compiler.capture.mutation import ReadOnly
from kexp.compiler.capture.observers import add_replicas
from kexp.compiler.capture.places import running_place
from kexp.compiler.capture.pointwise import POINTWISE, is_pointwise
from kexp.compiler.capture.recording import CASTS, OF_OBJECT, Original, Recording
from kexp.compiler.ir import Graph, Step, Untraceable, leaves, mapped, steps_in
from kexp.compiler.printer import function_name, is_operator, short_name
from kexp.compiler.shapes import OF_SIZES, Size
from kexp.runtime.flat import edited
from kexp.runtime.modes import all_keywords

# Reads that need no guard: the checks on arguments and weights determine them, or they cannot change a result.
SETTLED = {
    *("dtype", "device", "layout", "dim", "ndim", "ndimension", "element_size", "itemsize", "get_device", "type"),
    *("is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_mps", "is_xpu", "is_meta", "is_nested", "is_sparse"),
    *("result_type", "hash"),
}
OF_AUTOGRAD = {"requires_grad", "grad_fn", "is_leaf"}  # need a guard only on the caller's tensors and their views
GUARDED = OF_AUTOGRAD | {"is_contiguous", "is_inference"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
READ_STRIDES = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "_reshape_alias", "set_"}
READ_STRIDES |= {"resize_", "resize_as_"}
CHANGE_OBJECT = {"requires_grad_", "share_memory_", "rename_"}  # these mutate the tensor object, not its values
VALUE_SHAPED = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "ipow", "imod", "iand", "ior", "ixor"}
IN_PLACE_OPERATORS |= {"ilshift", "irshift"}
WITH_INTEGERS = {*shape_rules.WITH_MASKS, *layer_rules.POSITIONS}  # rules that read or give other than floats
CUT_KEYWORDS = {"dim", "chunks", "split_size", "split_size_or_sections"}
ENTERED = "multi_head_attention_forward"  # written in Python, and worth tracing into
ON_HOST = "on host"  # marks the calls that read a tensor's value on the host


def finish(tracer: "Tracer", result: Any) -> tuple[Graph, dict[sympy.Symbol, Any], tuple[Any, ...]]:
    """Return the graph, the values that its symbols must equal, and a key for its control-flow path."""
    recording, sizes = tracer.recording, tracer.sizes
    result = write_back(recording, result)
    for step in recording.steps:
        step.args, step.kwargs, step.shape = mapped(sizes.resolve, (step.args, step.kwargs, step.shape))
    for original in recording.originals.values():
        original.args, original.kwargs = mapped(sizes.resolve, (original.args, original.kwargs))
    device = next((device for device in recording.devices if device.type != "cpu"), torch.device("cpu"))
    returned = steps_in([result, *(step.args for step in recording.steps if step.kind == "python")])
    steps, result = add_replicas(recording, mapped(sizes.resolve, result))
    returns_given = not recording.given_steps.isdisjoint(returned)
    graph = Graph(_checks_first(steps), result, sizes.hints, device, returns_given).pruned()
    known = {symbol: sizes.resolve(symbol) for symbol in sizes.known}
    checks = [step for step in graph.steps if step.kind == "check" and step.detail is not OF_SIZES]
    read = [(step.function, *map(_constant, leaves(step.args))) for step in checks]
    given = [(step.dtype, len(step.shape), step.detail) for step in graph.steps if step.example is not None]
    return graph, known, (tracer.control_path, read, given, len(sizes.hints))


def _checks_first(steps: list[Step]) -> list[Step]:
    """Hoist each size check to where its symbols are declared, so that a call that fails it does so early."""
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
        self.control_path: list[str] = []
        self.refusal: Untraceable | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        hook = sys.gettrace()
        try:
            set_hook(None)
            name, kwargs = short_name(func), all_keywords(func, kwargs)
            if name in DEFINED and not is_operator(func):
                if not all(x.numel() for x in args if isinstance(x, Tensor)):
                    raise Untraceable(f"calls {name} on an empty tensor")
                with self:
                    return getattr(FastPaths(self.recording, self._read_mask), DEFINED[name])(*args, **kwargs)
            if name == ENTERED and hasattr(torch.overrides, "redispatch_function"):
                with self:
                    return torch.overrides.redispatch_function(func, types, args, kwargs)
            if decomposed := decomposition_of(func, args, kwargs):
                with self:
                    if (result := decomposed()) is not NotImplemented:
                        return result
            return self._handle_outside_inference(func, name, args, kwargs)
        except Untraceable as refusal:
            self.refusal = refusal
            raise
        except Exception as error:  # the traced code may catch it, and no check says when it would be raised again
            self.refusal = Untraceable(f"goes on after {func.__name__} raised {type(error).__name__}", running_place())
            raise
        finally:
            set_hook(hook)

    def _handle_outside_inference(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Handle the call outside inference mode, in which tensors have no version counter."""
        if not torch.is_inference_mode_enabled():
            return self._handle(func, name, args, kwargs)
        self.recording.in_inference_mode = True
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._handle(func, name, args, kwargs)
        finally:
            self.recording.in_inference_mode = False

    def _handle(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording = self.recording
        if name in ("shape", "size", "numel", "nelement", "len"):
            return self._size(name, recording.step(args[0]).shape, *args[1:], *kwargs.values())
        if name in SETTLED and (name != "type" or len(args) + len(kwargs) == 1):
            return func(*args, **kwargs)
        if name in GUARDED:
            return self._guarded(func, name, args, kwargs)
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        _refuse_unrepeatable(name, kwargs, tensors)
        recorded = mapped(recording.encode, (args, kwargs)) if tensors else None
        if name == "setitem" or name in IN_PLACE_OPERATORS or name.endswith("_") or kwargs.get("inplace"):
            if not args or not isinstance(args[0], Tensor):
                raise Untraceable(f"calls {name}, which changes tensors in place")
            return self._edit(func, name, args, kwargs, tensors)
        result = self._run(func, name, args, kwargs, tensors)
        if recorded is None and not isinstance(result, Tensor):
            mapped(lambda leaf: self.sizes.fix(leaf.dim) if type(leaf) is Size else leaf, (args, kwargs))
            return result
        args, kwargs = recorded or mapped(recording.encode, (args, kwargs))
        self._note(func, name, args, kwargs)
        if isinstance(result, Tensor):
            step = self._step(func, name, args, kwargs, tensors, result)
            returns_input = step.kind == "same" and result is tensors[0]
            recording.originals[step] = Original(func, args, kwargs, returns_input)
            return recording.bind_result(result, step, name, tensors, kwargs)
        if isinstance(result, tuple | list) and all(isinstance(x, Tensor | None) for x in result):
            return self._several(func, name, args, kwargs, tensors, result)
        return self._number(func, name, args, kwargs, result)

    def _run(self, func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        args, kwargs = mapped(self._hint, (args, kwargs))
        if name == "data":
            return args[0].detach()  # shares the version counter, unlike `.data`
        if not is_operator(func) and (name in shape_rules.RULES or name in CASTS or not tensors):
            return func(*args, **kwargs)
        with ReadOnly(name, tensors):
            return func(*args, **kwargs)

    def _note(self, func: Any, name: str, args: Any, kwargs: Any) -> None:
        if _is_random(name, args, kwargs):
            raise Untraceable(f"calls {name}, which draws random numbers")
        if torch.is_grad_enabled() or kwargs.get("requires_grad"):
            raise Untraceable("computes gradients")
        function_name(func)  # raises if the forward could not name it
        self.control_path.append(name)

    def _guarded(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Read a tensor property, and add a check that it has the same value on later calls."""
        step, value = self.recording.step(args[0]), func(*args, **kwargs)
        if name in OF_AUTOGRAD and step not in self.recording.given_steps:
            return value
        if value is not None and type(value) is not bool:
            raise Untraceable("computes gradients")
        keywords = "".join(f"{key}={given}" for key, given in kwargs.items())
        read = f"{{}}.{name}" if name in OF_AUTOGRAD else f"{{}}.{name}({keywords})"
        self.recording.add(Step("check", read if value else f"not {read}", (step,), detail=OF_OBJECT))
        return value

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
        if is_operator(func) or "memory_format" in kwargs:
            return _call(func, args, kwargs)
        if name in DROPOUTS | CASTS | {"detach", "data"} and _is_same(tensors[0], result):
            return Step("same", func, args, kwargs, inputs[0].shape)
        if name in CASTS:
            cast, converts = (inputs[0], result.dtype), result.dtype is not tensors[0].dtype
            if converts and result.device == tensors[0].device and is_pointwise("to", result.dtype, cast, {}):
                return shape_rules.pointwise(self.sizes, Tensor.to, cast, {})
        elif is_pointwise(name, result.dtype, args, kwargs):
            return shape_rules.pointwise(self.sizes, func, args, kwargs)
        floats = result.is_floating_point() and bool(tensors) and all(x.is_floating_point() for x in tensors)
        if func is F.batch_norm and (step := shape_rules.batch_norm(self.sizes, args, kwargs)):
            return step
        if func is F.instance_norm and (step := layer_rules.instance_norm(self.sizes, args[0], kwargs)):
            return step
        if func is F.embedding:
            return Step("lookup", func, args, kwargs, (*args[0].shape, args[1].shape[1]), may_raise=True)
        if name in shape_rules.RULES and (floats or name in WITH_INTEGERS) and result.dim():
            if name not in (*shape_rules.WITH_SIZES, *layer_rules.WITH_SIZES):
                args, kwargs = mapped(self.sizes.fix, (args, kwargs))
            rule = shape_rules.RULES[name]
            if _accepts(rule, len(args), tuple(kwargs)) and (step := rule(self.sizes, *args, **kwargs)):
                return step
        return _call(func, args, kwargs)

    def _edit(self, func: Any, name: str, given: Any, keywords: Any, tensors: list[Tensor]) -> Any:
        """Record an in-place call as an out-of-place one, and rebind the tensor to its result."""
        recording, plain = self.recording, name[1:] if name in IN_PLACE_OPERATORS else name.removesuffix("_")
        args, kwargs = mapped(recording.encode, (given, keywords))
        self._note(func, plain, args, kwargs)
        if plain in DROPOUTS:  # at inference it does nothing
            return given[0]
        recording.begin_edit(given[0], tensors, keeps_shape=not (is_operator(func) or _changes_view(name)))
        given, keywords = mapped(self._hint, (given, keywords))
        mode = torch.inference_mode() if given[0].is_inference() else contextlib.nullcontext()
        with mode, ReadOnly(name, [x for x in tensors if x is not given[0]]):
            result = func(*given, **keywords)
        original = Original(edited, (func, *args), kwargs, is_edit=True)
        step = None if is_operator(func) else self._out_of_place(func, plain, args, kwargs)
        recording.originals[step := step or _call(edited, original.args, kwargs)] = original
        recording.end_edit(given[0], step)
        return result

    def _out_of_place(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Step | None:
        x, operands = args[0], steps_in((args, kwargs))
        function = func if kwargs.get("inplace") else getattr(Tensor, name, None)
        alike = {step.dtype for step in operands} == {x.dtype} and name in POINTWISE
        if name == "masked_fill" and not kwargs:
            step = Step("shaped", Tensor.masked_fill, args, shape=x.shape)
        elif alike and function and is_pointwise(name, x.dtype, args, kwargs):
            step = Step("pointwise", function, args, {k: v for k, v in kwargs.items() if k != "inplace"}, x.shape)
        else:
            return None
        for operand in operands:
            shape_rules.broadcast_to(self.sizes, operand.shape, x.shape)
        return step

    def _several(self, func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor], result: Any) -> Any:
        is_cut = name in ("split", "chunk", "unbind") and not is_operator(func) and set(kwargs) <= CUT_KEYWORDS
        if is_cut and len(tensors) == 1 and all(x.is_floating_point() and x.numel() for x in result):
            args, kwargs = mapped(self.sizes.fix, (args, kwargs))
            given = args[1:] if name == "unbind" else args[2:]
            axis = kwargs.get("dim", given[0] if given else 0)
            steps = shape_rules.pieces(self.sizes, name, args[0], result, axis)
            for index, step in enumerate(steps):
                call = (Tensor.select, (args[0], axis, index)) if name == "unbind" else (step.function, step.args)
                self.recording.originals[step] = Original(call[0], call[1], {})
        elif steps := _values_and_indices(func, name, args, kwargs, tensors):
            self.recording.originals |= {step: Original(step.function, step.args, {}) for step in steps}
        else:
            whole = self.recording.add(_call(func, args, kwargs))
            self.recording.check("len({}) == {}", whole, len(result))
            steps = [Step("call", operator.getitem, (whole, index)) for index in range(len(result))]
        bind, pairs = self.recording.bind_result, zip(result, steps, strict=True)
        return type(result)([x if x is None else bind(x, step, name, tensors, kwargs) for x, step in pairs])

    def _number(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        """Record a scalar read on the host. A branch on a mask has few paths; one on activations rarely repeats."""
        if not self.recording.computed.isdisjoint(steps_in((args, kwargs))) and not is_detecting_causality():
            raise Untraceable(f"reads computed values in Python, through {name}")
        if type(result) is not bool and (type(result) is not int or name != "item"):
            raise Untraceable(f"reads a tensor in Python, through {name}")
        step = self.recording.add(Step("call", func, args, kwargs, detail=ON_HOST, may_raise=True))
        if type(result) is int:
            return self.sizes.wrap(self.sizes.declare(step, [result])[0])
        self.recording.check("{}" if result else "not {}", step)
        return result

    def _read_mask(self, condition: Tensor) -> bool:
        """Branch on a condition that is known to be about a mask, even one that was computed from activations."""
        with torch._C.DisableTorchFunction():
            self.recording.computed.discard(self.recording.step(condition))
        return bool(condition)


def _call(function: Any, args: Any, kwargs: Any) -> Step:
    """Record a generic call. It may raise on other inputs, unless it takes only constants or is a plain slice."""
    varying = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Step | sympy.Expr)]
    is_slice = function is Tensor.__getitem__ and len(varying) == 1
    if is_slice:
        parts = args[1] if isinstance(args[1], tuple) else args[1:]
        is_slice = all(part is None or part is Ellipsis or type(part) is slice for part in parts)
    return Step("call", function, args, kwargs, may_raise=is_operator(function) or (bool(varying) and not is_slice))


def _values_and_indices(func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> list[Step]:
    """For `max` and `min` along an axis, where kernels are likely to compute the two."""
    if name not in ("max", "min") or is_operator(func) or not _accepts(layer_rules.extreme, len(args), tuple(kwargs)):
        return []
    return layer_rules.extreme(name, *args, **kwargs) if tensors[0].is_cpu and tensors[0].is_floating_point() else []


def _refuse_unrepeatable(name: str, kwargs: Mapping[str, Any], tensors: list[Tensor]) -> None:
    if name in READ_STRIDES or name in VALUE_SHAPED or name in CHANGE_OBJECT or kwargs.get("out") is not None:
        raise Untraceable(f"calls {name}" + (" with `out`" if "out" in kwargs else ""))
    if any(torch.is_autocast_enabled(device) for device in {x.device.type for x in tensors} - {"meta"}):
        raise Untraceable("runs under autocast")


def _changes_view(name: str) -> bool:
    """Whether an in-place call changes a tensor's shape or strides, as `t_` does, and not its values."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, one).tags for one in packet.overloads())


def _is_same(tensor: Tensor, result: Tensor) -> bool:
    return result is tensor or (result.dtype is tensor.dtype and result.is_set_to(tensor))


def _is_random(name: str, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Detect the usual random ops by name, on any device. On the CPU, the RNG state reveals any others."""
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
