"""Shape rules: for each supported call, the symbolic shape of its result and a canonical form of the call.

A rule takes the trace's `Sizes`, then the call's arguments with steps in place of tensors. It returns the step to
record, or None to leave the call as it is. It adds a check for every assumption about sizes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from kexp.compiler.capture.pointwise import is_pointwise
from kexp.compiler.ir import Dim, Step, leaves, steps_in
from kexp.compiler.shapes import Sizes, age, equal, plain

RULES: dict[str, Callable[..., Step | None]] = {}  # by the name of the function or the method
WITH_MASKS = ("masked_fill", "scaled_dot_product_attention")  # the other rules are for floating-point tensors alone
WITH_SIZES = ("view", "reshape", "unflatten", "expand", "getitem", "masked_fill", "pad")  # others fix sizes


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


def _listed(values: Sequence[Any]) -> list[Any]:
    """Sizes and axes may be given one by one, or as a sequence."""
    return list(values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values)


def _inner(sizes: Sizes, step: Step, of: Step) -> Step:
    """Record an intermediate step of a rule."""
    step.dtype, step.site = of.dtype, of.site
    sizes.steps.append(step)
    return step


# Views


def _reshaped(x: Step, shape: Sequence[Dim]) -> Step:
    return Step("reshape", Tensor.reshape, (x, tuple(shape)), shape=tuple(shape))


def _narrowed(x: Step, axis: int, start: Dim, length: Dim) -> Step:
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return Step("narrow", Tensor.narrow, (x, axis, start, length), shape=shape)


@rule("view", "reshape")
def reshape(sizes: Sizes, x: Step, *wanted: Any) -> Step | None:
    shape = _listed(wanted)
    if not all(isinstance(dim, int | sympy.Expr) for dim in shape) or 0 in x.shape:
        return None
    shape = [sizes.fix(dim) if sizes.hint(dim) < 0 else dim for dim in shape]
    for dim in shape:
        if dim != -1:  # at another size it may be 0, or -1, which torch would infer
            sizes.require_positive(dim)
    if -1 in shape:
        shape[shape.index(-1)] = sizes.floor_divide(math.prod(x.shape), -math.prod(shape))
    sizes.equate(math.prod(shape), math.prod(x.shape))
    return _reshaped(x, shape)


@rule()
def flatten(sizes: Sizes, x: Step, start_dim: int = 0, end_dim: int = -1) -> Step | None:
    if not x.shape:
        return None
    start, stop = start_dim % len(x.shape), end_dim % len(x.shape) + 1
    return reshape(sizes, x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


@rule()
def unflatten(sizes: Sizes, x: Step, dim: Dim, parts: Sequence[Dim]) -> Step | None:
    axis = sizes.fix(dim) % len(x.shape)
    if -1 in parts and all(isinstance(part, int) for part in parts):
        sizes.fix(x.shape[axis])
    return reshape(sizes, x, (*x.shape[:axis], *parts, *x.shape[axis + 1 :]))


@rule()
def unsqueeze(sizes: Sizes, x: Step, dim: int) -> Step | None:
    axis = dim % (len(x.shape) + 1)
    return reshape(sizes, x, (*x.shape[:axis], 1, *x.shape[axis:]))


@rule()
def squeeze(sizes: Sizes, x: Step, dim: int) -> Step | None:
    """The tracer has checked whether that size is 1."""
    if not isinstance(dim, int) or sizes.hint(x.shape[dim]) != 1:
        return None
    return reshape(sizes, x, [size for axis, size in enumerate(x.shape) if axis != dim % len(x.shape)])


@rule()
def permute(sizes: Sizes, x: Step, *dims: Any) -> Step:
    order = tuple(axis % len(x.shape) for axis in _listed(dims))
    return Step("permute", Tensor.permute, (x, order), shape=tuple(x.shape[axis] for axis in order))


@rule("transpose", "swapaxes")
def transpose(sizes: Sizes, x: Step, dim0: int, dim1: int) -> Step:
    order = list(range(len(x.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(sizes, x, order)


RULES.update(dict.fromkeys(("t", "T"), lambda sizes, x: permute(sizes, x, list(range(len(x.shape)))[::-1])))
RULES.update(mT=lambda sizes, x: transpose(sizes, x, -1, -2))
RULES.update(contiguous=lambda sizes, x: Step("contiguous", Tensor.contiguous, (x,), shape=x.shape))


@rule()
def expand(sizes: Sizes, x: Step, *wanted: Any) -> Step | None:
    shape = _listed(wanted)
    if steps_in(shape):
        return None
    had = (1,) * (len(shape) - len(x.shape)) + x.shape
    shape = [old if new == -1 else new for old, new in zip(had, shape, strict=True)]
    spread = [(old, new) for old, new in zip(had, shape, strict=True) if not equal(old, new)]
    if not all(old == 1 and isinstance(new, int) and new > 0 for old, new in spread):
        return None
    return Step("expand", Tensor.expand, (x, tuple(shape)), shape=tuple(shape))


@rule()
def getitem(sizes: Sizes, x: Step, index: Any) -> Step | None:
    """Handles only constant indices and slices that select the same part at every size."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if 0 in x.shape or not all(type(leaf) is int or leaf is None or leaf is Ellipsis for leaf in leaves(parts)):
        return None
    place = parts.index(Ellipsis) if Ellipsis in parts else len(parts)
    parts[place : place + 1] = [slice(None)] * (len(x.shape) - sum(part not in (None, Ellipsis) for part in parts))
    axes, cuts, shape = iter(enumerate(x.shape)), [], []
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        axis, dim = next(axes)
        if (cut := _cut(part, dim)) is None:
            return None
        cuts += [] if cut == (0, dim) else [(axis, *cut)]
        shape += cut[1:] if isinstance(part, slice) else []
    for axis, start, length in cuts:
        x = _inner(sizes, _narrowed(x, axis, start, length), x)
    return _reshaped(x, shape)


def _cut(part: Any, dim: Dim) -> tuple[Dim, Dim] | None:
    if isinstance(part, list | tuple) or (isinstance(part, slice) and part.step not in (None, 1)):
        return None
    if isinstance(dim, int):
        taken = range(dim)[part]
        return (taken, 1) if isinstance(taken, int) else (taken.start, len(taken)) if taken else None
    if part in (slice(None), slice(0, None)):
        return 0, dim
    return (0, 1) if part in (0, slice(1), slice(0, 1)) else (dim - 1, 1) if part in (-1, slice(-1, None)) else None


def pieces(sizes: Sizes, name: str, x: Step, results: Sequence[Tensor], dim: int) -> list[Step]:
    """The results of `split`, `chunk` and `unbind`."""
    axis = dim % len(x.shape)
    sizes.fix(x.shape[axis])
    if name == "unbind":
        parts = [_inner(sizes, _narrowed(x, axis, start, 1), x) for start in range(len(results))]
        return [_reshaped(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    lengths = [result.shape[axis] for result in results]
    return [_narrowed(x, axis, sum(lengths[:place]), length) for place, length in enumerate(lengths)]


# Arithmetic


def broadcast(sizes: Sizes, shapes: Sequence[tuple[Dim, ...]]) -> tuple[Dim, ...]:
    """Broadcast shapes. A size that is 1 in the example is only checked to be 1 or the result's size."""
    result = []
    for dims in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        varying = sorted((dim for dim in dims if dim != 1), key=lambda dim: (sizes.hint(dim) == 1, age(dim)))
        for dim in varying[1:]:
            if sizes.hint(dim) != 1:
                sizes.equate(varying[0], dim)
            elif not equal(dim, varying[0]):
                sizes.check("{} in (1, {})", dim, varying[0])
        result.append(varying[0] if varying else 1)
    return tuple(result[::-1])


def broadcast_to(sizes: Sizes, shape: tuple[Dim, ...], target: tuple[Dim, ...]) -> None:
    """Check that an operand broadcasts to `target` without enlarging it, as an in-place call requires."""
    for dim, full in zip(shape[::-1], target[::-1], strict=False):
        if sizes.hint(dim) != 1:
            sizes.equate(dim, full)
        elif dim != 1 and not equal(dim, full):
            sizes.check("{} in (1, {})", dim, full)


def pointwise(sizes: Sizes, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
    shape = broadcast(sizes, [step.shape for step in steps_in((args, kwargs))])
    return Step("pointwise", function, args, kwargs, shape)


@rule()
def masked_fill(sizes: Sizes, x: Step, mask: Step, value: Any) -> Step:
    """A fill with -inf is left for the attention pattern to find."""
    fuses = value != -math.inf and is_pointwise("where", x.dtype, (mask, value, x), {})
    shape = broadcast(sizes, [x.shape, mask.shape])
    return Step("pointwise" if fuses else "shaped", Tensor.masked_fill, (x, mask, value), shape=shape)


def batch_norm(sizes: Sizes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    """`F.batch_norm` with running statistics. It is not among `RULES`, whose calls are trusted to change no input."""
    x, *vectors = steps_in((args, kwargs))
    if kwargs["training"] or not all(len(vector.shape) == 1 for vector in vectors):
        return None
    for vector in vectors:
        sizes.equate(x.shape[1], vector.shape[0])
    return Step("pointwise" if len(x.shape) == 2 else "by_channel", F.batch_norm, args, kwargs, x.shape)


# The width of a rotary table must stay a constant, since models slice their heads by it.
RULES.update(cos=lambda sizes, x: Step("shaped", Tensor.cos, (x,), shape=x.shape))
RULES.update(sin=lambda sizes, x: Step("shaped", Tensor.sin, (x,), shape=x.shape))


def _is_last(x: Step, dim: Any) -> bool:
    return _listed([dim]) in ([-1], [len(x.shape) - 1])


def _per_row(function: Any, x: Step, dim: Any, keeps: bool, /, *args: Any, **kwargs: Any) -> Step | None:
    """A reduction to one value a row, written as `function(x, *args, **kwargs)`."""
    return Step("reduction", function, (x, *args), kwargs, (*x.shape[:-1], 1)) if keeps and _is_last(x, dim) else None


def _reduction(function: Any, sizes: Sizes, x: Step, dim: Any, keepdim: bool = False) -> Step | None:
    return _per_row(function, x, dim, keepdim, -1, True) or over_axes(function, x, dim, keepdim)


def over_axes(function: Any, x: Step, dim: Any, keepdim: bool) -> Step | None:
    dims = _listed([dim])
    if set(map(type, dims)) != {int} or not x.shape or 0 in x.shape:
        return None
    axes = tuple(sorted(axis % len(x.shape) for axis in dims))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes)
    return Step("reduce", function, (x, dim, keepdim), shape=shape, detail=axes)


def _moment(
    function: Any, sizes: Sizes, x: Step, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Step | None:
    correction = int(unbiased) if correction is None else correction
    return _per_row(function, x, dim, keepdim, -1, correction=correction, keepdim=True)


def _softmax(function: Any, sizes: Sizes, x: Step, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Step | None:
    converted = [] if dtype in (None, x.dtype) else [dtype]
    if _is_last(x, dim):
        return Step("reduction", function, (x, -1, *converted), shape=x.shape)
    is_of_channels = type(dim) is int and dim % len(x.shape) == 1
    return Step("shaped", function, (x, 1, *converted), shape=x.shape) if is_of_channels else None


for _rule, _names in (
    (_reduction, ("mean", "sum", "amax", "amin", "logsumexp")),
    (_moment, ("var", "std")),
    (_softmax, ("softmax", "log_softmax")),
):
    RULES.update({name: functools.partial(_rule, getattr(Tensor, name)) for name in _names})


@rule("linalg_vector_norm")
def vector_norm(sizes: Sizes, x: Step, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Step | None:
    return _per_row(torch.linalg.vector_norm, x, dim, keepdim, ord, -1, True) if type(ord) in (int, float) else None


@rule()
def norm(sizes: Sizes, x: Step, p: Any, dim: Any, keepdim: bool, dtype: Any, out: None = None) -> Step | None:
    return None if dtype else vector_norm(sizes, x, 2 if p == "fro" else p, dim, keepdim)


@rule()
def normalize(sizes: Sizes, x: Step, p: Any, dim: Any, eps: Any, out: None) -> Step | None:
    is_plain = _is_last(x, dim) and {type(p), type(eps)} <= {int, float}
    return Step("reduction", F.normalize, (x, p, -1, eps), shape=x.shape) if is_plain else None


def _norm(function: Any, defaults: dict[str, Any], sizes: Sizes, x: Step, shape: Any, *args: Any, **kwargs: Any) -> Any:
    if len(_listed([shape])) != 1:
        return None
    given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    if isinstance(given["eps"], Step | sympy.Expr):
        return None
    width = sizes.fix(sizes.equate(x.shape[-1], _listed([shape])[0]))
    for vector in steps_in(given.values()):
        sizes.equate(vector.shape[0], width)
    return Step("reduction", function, (x, (width,), *(given[name] for name in defaults)), shape=x.shape)


RULES.update(
    layer_norm=functools.partial(_norm, F.layer_norm, {"weight": None, "bias": None, "eps": 1e-5}),
    rms_norm=functools.partial(_norm, F.rms_norm, {"weight": None, "eps": None}),
)


@rule("cat", "concat")
def cat(sizes: Sizes, tensors: Sequence[Step], dim: int = 0) -> Step | None:
    shapes = [tensor.shape for tensor in tensors if tensor.shape != (0,)]
    if not shapes:
        return None
    axis = dim % len(shapes[0])
    shape = [
        plain(sum(dims)) if place == axis else functools.reduce(sizes.equate, dims)
        for place, dims in enumerate(zip(*shapes, strict=True))
    ]
    return Step("cat", torch.cat, (list(tensors), axis), shape=tuple(shape))


# Matmuls


@rule()
def linear(sizes: Sizes, x: Step, weight: Step, bias: Step | None = None) -> Step | None:
    if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    sizes.equate(x.shape[-1], weight.shape[1])
    return Step("linear", F.linear, (x, weight, bias), shape=(*x.shape[:-1], weight.shape[0]))


@rule()
def addmm(sizes: Sizes, bias: Step | None, x: Step, weight: Step) -> Step | None:
    return linear(sizes, x, _inner(sizes, transpose(sizes, weight, 0, 1), weight), bias)


@rule()
def bmm(sizes: Sizes, a: Step, b: Step) -> Step | None:
    """Unlike `matmul`, it does not broadcast."""
    sizes.equate(a.shape[0], b.shape[0])
    a.shape, b.shape = (tuple(map(sizes.resolve, x.shape)) for x in (a, b))
    return matmul(sizes, a, b)


@rule("matmul", "mm")
def matmul(sizes: Sizes, a: Step, b: Step) -> Step | None:
    if len(b.shape) == 2:
        return addmm(sizes, None, a, b)
    if min(len(a.shape), len(b.shape)) < 2:
        return None
    sizes.equate(a.shape[-1], b.shape[-2])
    shape = (*broadcast(sizes, [a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    return Step("matmul", torch.matmul, (a, b), shape=shape)


@rule()
def scaled_dot_product_attention(
    sizes: Sizes,
    query: Step,
    key: Step,
    value: Step,
    attn_mask: Step | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Step | None:
    tensors = (query, key, value)
    if any(len(x.shape) != 4 or 0 in x.shape for x in tensors) or len({sizes.hint(x.shape[0]) for x in tensors}) > 1:
        return None
    heads, shared, value_heads = (sizes.fix(x.shape[1]) for x in tensors)
    if shared != value_heads or heads % shared or isinstance(scale, Step):
        return None
    batch = functools.reduce(sizes.equate, [x.shape[0] for x in tensors])
    _, _, size = (sizes.fix(x.shape[3]) for x in tensors)
    keys = sizes.equate(key.shape[2], value.shape[2])
    if attn_mask is not None:
        for dim, full in zip(attn_mask.shape[::-1], (keys, query.shape[2], heads, batch), strict=False):
            if dim != 1 and not equal(dim, full):
                sizes.check("{} in (1, {})", dim, full)
    args, options = (*tensors, attn_mask), {"is_causal": is_causal, "scale": scale, "enable_gqa": heads != shared}
    return Step("attention", F.scaled_dot_product_attention, args, options, (batch, heads, query.shape[2], size))
