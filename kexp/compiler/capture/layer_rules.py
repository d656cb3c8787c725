"""Shape rules for pooling, for group and instance norm, and for positions and running sums along an axis."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kexp.compiler.capture.shape_rules import RULES, over_axes, rule
from kexp.compiler.ir import Step, leaves
from kexp.compiler.shapes import Sizes, plain
from kexp.ops.geometry import per_axis

POOLS = [f"{how}{kind}_pool{rank}d" for how in ("", "adaptive_") for kind in ("max", "avg") for rank in (1, 2, 3)]
WITH_SIZES = (*POOLS, "group_norm")  # these stay torch's where an option is a symbolic size, which need not be fixed
POSITIONS = ("argmax", "argmin")


def _pool(
    name: str,
    sizes: Sizes,
    x: Step,
    kwargs: dict[str, Any],
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **flags: Any,
) -> Step | None:
    """torch has already accepted these arguments. `detail` has the options of the op `pool`, but for the layout."""
    rank, adaptive = int(name[-2]), name.startswith("adaptive")
    stride = size if stride in (None, [], ()) else stride
    flags = {"ceil_mode": False, "count_include_pad": True, "divisor_override": None} | flags
    numbers = leaves([size, stride, padding, dilation, flags["divisor_override"] or 0])
    if len(x.shape) != rank + 2 or 0 in x.shape or set(map(type, numbers)) != {int} or 0 in leaves([size]):
        return None
    given = {"size": size, "stride": stride, "padding": padding, "dilation": dilation}
    axes = {key: per_axis(value, rank) for key, value in given.items()}
    pooled = []
    for length, taps, step, margin, gap in zip(x.shape[2:], *axes.values(), strict=True):
        # The last window starts at `length + slack` at most. In ceil mode it may overhang, but starts inside x.
        slack = margin - (taps - 1) * gap - 1
        slack = min(slack + step - 1, -1) if flags["ceil_mode"] else slack
        pooled.append(taps if adaptive else sizes.floor_divide(length + margin + slack + step, step))
        sizes.require_positive(pooled[-1])
        if name == "avg_pool3d":  # it refuses a window that is larger than x, whatever the padding
            sizes.require_positive(plain(length - taps + 1))
    options = axes | flags | {"kind": "max" if "max" in name else "avg", "adaptive": adaptive}
    return Step("pool", getattr(F, name), (x, size), kwargs, (*x.shape[:2], *pooled), detail=options)


def _max_pool(
    name: str,
    sizes: Sizes,
    x: Step,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Step | None:
    kwargs = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return _pool(name, sizes, x, kwargs, kernel_size, **kwargs)


def _avg_pool(
    name: str,
    sizes: Sizes,
    x: Step,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Step | None:
    kwargs = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    kwargs |= {} if divisor_override is None else {"divisor_override": divisor_override}
    return _pool(name, sizes, x, kwargs, kernel_size, **kwargs)


def _adaptive_pool(name: str, sizes: Sizes, x: Step, output_size: Any, return_indices: bool = False) -> Step | None:
    return _pool(name, sizes, x, {}, output_size)


for _name in POOLS:
    _rule: Any = _adaptive_pool if _name.startswith("adaptive") else _max_pool if "max" in _name else _avg_pool
    RULES[_name] = functools.partial(_rule, _name)


def _channels(sizes: Sizes, x: Step, weight: Any, bias: Any, eps: Any) -> int | None:
    """The channels of a norm that a kernel can compute. They are not fixed unless its weights do that anyway."""
    vectors = [vector for vector in (weight, bias) if vector is not None]
    if len(vectors) == 1 or any(len(vector.shape) != 1 for vector in vectors) or type(eps) not in (int, float):
        return None
    for vector in vectors:
        sizes.equate(x.shape[1], vector.shape[0])
    channels = sizes.resolve(x.shape[1])
    return channels if isinstance(channels, int) and 0 not in x.shape else None


@rule()
def group_norm(
    sizes: Sizes, x: Step, num_groups: Any, weight: Step | None = None, bias: Step | None = None, eps: Any = 1e-5
) -> Step | None:
    if type(num_groups) is not int or (channels := _channels(sizes, x, weight, bias, eps)) is None:
        return None
    if channels == num_groups:  # `F.group_norm` refuses a single value for each channel
        if math.prod(map(sizes.hint, x.shape)) == channels:
            return None
        sizes.require_positive(plain(x.shape[0] * math.prod(x.shape[2:]) - 1))
    arguments = num_groups, weight, bias, float(eps)
    return Step("group_norm", F.group_norm, (x, *arguments), shape=x.shape, detail=num_groups)


def instance_norm(sizes: Sizes, x: Step, kwargs: dict[str, Any]) -> Step | None:
    """`F.instance_norm` with no running statistics. It is not among `RULES`, whose calls must change no input."""
    weight, bias, eps = kwargs["weight"], kwargs["bias"], kwargs["eps"]
    if kwargs["running_mean"] or kwargs["running_var"] or len(x.shape) < 3:
        return None
    if (channels := _channels(sizes, x, weight, bias, eps)) is None:
        return None
    sizes.require_positive(plain(math.prod(x.shape[2:]) - 1))  # it refuses a single pixel
    arguments = None, None, weight, bias, True, 0.1, float(eps)
    return Step("group_norm", F.instance_norm, (x, *arguments), shape=x.shape, detail=channels)


@rule()
def prelu(sizes: Sizes, x: Step, weight: Step) -> Step | None:
    """Like a batch norm, it is pointwise where its weight is a scalar or runs along the last axis."""
    if weight.shape in ((), (1,)):
        return Step("pointwise", F.prelu, (x, weight), shape=x.shape)
    if not isinstance(weight.shape[0], int):
        return None
    sizes.equate(x.shape[1], weight.shape[0])
    return Step("pointwise" if len(x.shape) == 2 else "by_channel", F.prelu, (x, weight), shape=x.shape)


def _position(function: Any, sizes: Sizes, x: Step, dim: Any, keepdim: bool = False) -> Step | None:
    return over_axes(function, x, dim, keepdim) if x.dtype and x.dtype.is_floating_point else None


RULES.update({name: functools.partial(_position, getattr(Tensor, name)) for name in POSITIONS})


def extreme(name: str, x: Step, dim: Any, keepdim: bool = False) -> list[Step]:
    """The values and the indices of `max` or `min` along an axis, as a step each. Either may turn out to be unused."""
    steps = (over_axes(getattr(Tensor, f"{prefix}{name}"), x, dim, keepdim) for prefix in ("a", "arg"))
    return [step for step in steps if step]


@rule()
def cumsum(sizes: Sizes, x: Step, dim: Any) -> Step | None:
    if type(dim) is not int or 0 in x.shape:
        return None
    return Step("cumsum", torch.cumsum, (x, dim), shape=x.shape, detail=(dim % len(x.shape),))
