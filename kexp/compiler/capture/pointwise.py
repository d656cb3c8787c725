"""Which calls a row kernel can compute element by element."""

from typing import Any

import sympy
import torch
import torch.nn.functional as F

from kexp.compiler.ir import leaves, steps_in

# These tables name what the row IR can do over the last axis. A test fails if the two disagree.
ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "rtruediv", "radd", "rmul", "neg", "to"}
ARITHMETIC |= {"subtract", "multiply", "divide", "true_divide", "negative"}
POINTWISE = ARITHMETIC | {
    *("pow", "square", "sqrt", "rsqrt", "reciprocal", "abs", "exp", "expm1", "log", "log1p", "erf", "tanh"),
    *("clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "addcmul"),
    *("sigmoid", "silu", "gelu", "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "softplus", "mish"),
    *("hardtanh", "hardswish", "hardsigmoid", "softshrink", "log_sigmoid", "softsign", "tanhshrink", "where"),
    *("exp2", "log2", "log10", "erfc", "special_ndtr", "xlogy", "logaddexp", "lerp", "addcdiv"),
    *("absolute", "special_expit", "special_erf", "special_erfc", "special_log1p", "special_expm1"),
}
BY_CHANNEL = (F.batch_norm, F.prelu)  # pointwise but for their vectors, which run along axis 1
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
DISCONTINUOUS = COMPARISONS | {"isnan", "isinf", "sign", "threshold", "_threshold", "hardshrink"}
LOGICAL = {"and", "or", "invert", *(f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "not"))}


def is_pointwise(name: str, dtype: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a row kernel can compute this call, whose result has `dtype`, element by element."""
    parts = leaves((args, kwargs))
    operands = steps_in(parts)
    floats = [x for x in operands if x.dtype and x.dtype.is_floating_point]
    masks = [x for x in operands if x.dtype is torch.bool]
    if not operands or len(floats + masks) < len(operands) or any(isinstance(part, sympy.Expr) for part in parts):
        return False
    # Code that only builds a mask stays with torch, which broadcasts with no assumption about sizes.
    if masks and not any(x.shape for x in floats) and not any(x.kind == "pointwise" for x in masks):
        return False
    if name in DISCONTINUOUS:
        # Rounding must not pick the side. A kernel rounds neither constants nor intermediates to 16 bits, and it may
        # round a value that it computes twice, as for `x == x.amax(-1, True)`, in two ways.
        is_exact = operands[0].dtype is torch.float32 or (name in COMPARISONS and parts[1:] == [0])
        return len(operands) == 1 and is_exact
    if name in LOGICAL:
        return not floats
    return dtype.is_floating_point and (name in POINTWISE or (name in ("max", "min") and len(operands) == 2))
