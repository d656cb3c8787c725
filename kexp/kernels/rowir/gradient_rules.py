"""The rules that replace the usual ones while a function is traced for its gradient.

Most decompositions differentiate as they stand. These would not: they would overflow where the derivative does not,
differ from PyTorch at a kink or a tie, or spend a pass over the row on terms that cancel. They use two more steps,
whose value is their first argument's: `detach` passes no gradient on, and `slope(y, x, s)` gives x s times it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kexp.kernels.rowir import basic_rules, layer_rules
from kexp.kernels.rowir.tracer import RULES, RowRecording, Traced, apply, convert, index

Rule = Callable[..., Any]


def _detach(x: Tensor) -> Tensor:
    return apply("detach", x) if x.is_floating_point() else x


def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
    return apply("where", condition, a, b)


def _with_slope(rule: Rule, slope: Rule) -> Rule:
    def traced(x: Any, *args: Any, **options: Any) -> Tensor:
        if not (isinstance(x, Traced) and x.is_floating_point()):
            return rule(x, *args, **options)
        with RowRecording():
            return _with_slopes(rule(x, *args, **options), (x, slope(x, *args, **options)))

    return traced


def _under(changes: dict[str, Rule], rule: Rule) -> Rule:
    def traced(*args: Any, **options: Any) -> Any:
        with RowRecording(GRADIENT_RULES | changes):
            return rule(*args, **options)

    return traced


def _between(x: Tensor, low: float, high: float) -> Tensor:
    return _where((x > low) & (x < high), 1.0, 0.0)


def _sigmoid_slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 - x.sigmoid())


def _gelu_slope(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return apply("normal_cdf", x) + x * (x * x * (-0.5 * layer_rules.LOG2_E)).exp2() * (2 * math.pi) ** -0.5
    x, scale = x.clamp(-100, 100), 2 * math.sqrt(2 / math.pi)  # beyond, its slope is 0 or 1, and x^3 may overflow
    share = (x * (x * x * (0.044715 * scale) + scale)).sigmoid()
    return share * (1 + (1 - share) * x * (x * x * (3 * 0.044715 * scale) + scale))


def _elu_slope(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return _where(x > 0, float(scale), (x * input_scale).exp() * (alpha * scale * input_scale))


def _power_slope(x: Tensor, exponent: float) -> Any:
    return basic_rules.power(x, exponent - 1) * exponent if exponent != 1 else 1.0


# The derivative with respect to the first argument, as a function of the operator's arguments.
SLOPES: dict[str, Rule] = {
    "sigmoid": _sigmoid_slope,
    "silu": lambda x: x.sigmoid() * (1 + x * (1 - x.sigmoid())),
    "log_sigmoid": lambda x: (-x).sigmoid(),
    "softplus": lambda x, beta=1, threshold=20: _where(x * beta > threshold, 1.0, (x * beta).sigmoid()),
    "gelu": _gelu_slope,
    "elu": _elu_slope,
    "selu": lambda x: _elu_slope(x, *layer_rules.SELU),
    "celu": lambda x, alpha=1.0: _elu_slope(x, alpha, 1, 1 / alpha),
    "erfc": lambda x: (-x * x).exp() * (-2 / math.sqrt(math.pi)),
    "relu6": lambda x: _between(x, 0, 6),
    "hardtanh": lambda x, low=-1, high=1: _between(x, low, high),
    "hardsigmoid": lambda x: _between(x, -3, 3) * (1 / 6),
    "hardswish": lambda x: _where(x <= -3, 0.0, _where(x < 3, x * (1 / 3) + 0.5, 1.0)),
    "pow": _power_slope,
}


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """At a bound, the whole gradient goes to x."""
    x = x if low is None else _where(x < low, low, x)
    return x if high is None else _where(x > high, high, x)


def _extreme(name: str) -> Rule:
    """Along an axis, `torch.max` and `torch.min` give the whole gradient to the first of equal elements."""

    def traced(x: Traced, dim: Any = None, keepdim: bool = False) -> Any:
        if not isinstance(dim, int):
            return RULES[name](x, dim, keepdim)
        places = _where(x == RULES[name](x, dim, True)[0], index(x, dim), math.inf)
        is_first = index(x, dim) == places.amin(dim, True)
        return _where(is_first, x, 0).sum(dim, keepdim), RULES[name](x, dim, keepdim)[1]

    return traced


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    """The variance does not depend on the mean, since the deviations sum to zero."""
    dims = list(range(-len(shape), 0))
    mean = torch.ops.aten.mean(x, dims, True)
    normal = (x - mean) * ((x - _detach(mean)).square().mean(dims, True) + eps).rsqrt()
    return layer_rules.affine(normal, weight, bias, x.dtype)


def _with_slopes(y: Tensor, *pairs: tuple[Tensor, Tensor]) -> Tensor:
    result = _detach(y)
    for x, slope in pairs:
        result = apply("slope", result, x, slope)
    return convert(result, y.dtype)  # type: ignore[arg-type]


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return _with_slopes(RULES["xlogy"](x, y), (x, _where((x == 0) & (y <= 0), 0.0, y.log())), (y, x / y))


def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Any = None, reduction: int = layer_rules.MEAN) -> Tensor:
    """PyTorch keeps its slope finite at 0 and 1."""
    loss = layer_rules.binary_cross_entropy(x, target, None, layer_rules.NO_REDUCTION)
    slopes = (x, (x - target) / ((1 - x) * x).clamp_min(1e-12)), (target, (-x).log1p() - x.log())
    return layer_rules.reduced(layer_rules.affine(_with_slopes(loss, *slopes), weight, None, x.dtype), reduction)


# A softmax does not depend on the maximum that it subtracts.
_STEADY_PEAK = {"amax": lambda *args: _detach(RULES["amax"](*args))}
# PyTorch gives a norm of zero the gradient 0.
_FLAT_AT_ZERO = {
    "sqrt": _with_slope(RULES["sqrt"], lambda x: _where(x == 0, 0.0, 0.5 / x.sqrt())),
    "pow": _with_slope(RULES["pow"], lambda x, exponent: _where(x == 0, 0.0, _power_slope(x, exponent))),
}
_NORMS = ("linalg_vector_norm", "norm", "frobenius_norm", "dist", "pairwise_distance", "std", "std_mean")

GRADIENT_RULES: dict[str, Rule] = RULES | {
    **{name: _with_slope(RULES[name], slope) for name, slope in SLOPES.items()},
    **{
        name: _under(_STEADY_PEAK, RULES[name])
        for name in ("softmax", "log_softmax", "logsumexp", "cross_entropy_loss")
    },
    **{name: _under(_FLAT_AT_ZERO, RULES[name]) for name in _NORMS},
    **{name: _extreme(name) for name in ("max", "min")},
    "xlogy": _xlogy,
    "binary_cross_entropy": _binary_cross_entropy,
    "detach": _detach,
    "relu": lambda x: _where(x <= 0, 0, x),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "layer_norm": _layer_norm,
}
