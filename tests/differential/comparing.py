"""Finds the first difference between what two twins showed. Rounding, however much a program amplifies it, is none."""

from dataclasses import dataclass

import torch
from torch.overrides import TorchFunctionMode

# Of a tensor's largest value. A difference beyond it is then weighed against the program's own sensitivity.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
NOISE_MARGIN = 8  # how far beyond the largest of a few samples of rounding noise another may fall
ROUNDED = {
    *("linear", "addmm", "matmul", "__matmul__", "bmm", "einsum", "scaled_dot_product_attention", "softmax"),
    *("layer_norm", "rms_norm", "mean", "var", "sum", "gelu", "silu", "tanh", "sigmoid", "erf", "cat", "sin"),
    *("conv1d", "conv2d", "conv_transpose1d", "group_norm", "instance_norm", "cumsum", "logsumexp"),
}


@dataclass(frozen=True)
class Difference:
    aspect: str  # such as values, strides, aliasing, exception or crash
    detail: str
    step: int | None = None


class Jitter(TorchFunctionMode):
    """Moves the input and the result of each step that rounds by about one unit in the last place of its row.

    How far the results then move is how far two correct implementations may be apart. Unlike a float64 twin, it needs
    no change to programs that cast or that branch on a dtype, and it cannot be small by the luck of one rounding.
    """

    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", None) not in ROUNDED or not args:
            return func(*args, **kwargs or {})
        return self._moved(func(self._moved(args[0]), *args[1:], **kwargs or {}))

    def _moved(self, x):
        if not isinstance(x, torch.Tensor) or not x.is_floating_point() or not x.numel():
            return x
        sizes = x.detach().abs().nan_to_num(0, 0)
        sizes = sizes.where(sizes < torch.finfo(x.dtype).max / 2, 0)  # the fill of a mask is not a row's scale
        noise = torch.empty_like(x).uniform_(-1, 1, generator=self._generator)
        return x + noise * sizes.amax(-1, keepdim=True) * torch.finfo(x.dtype).eps


def first_difference(expected, found, jittered):
    """Each is a list of observations, one a step. `jittered()` gives more such lists, of eager under `Jitter`."""
    for step, (eager, ours) in enumerate(zip(expected, found, strict=True)):
        for key in eager | ours:
            (aspect, path), left, right = key, eager.get(key, "nothing"), ours.get(key, "nothing")
            if not isinstance(left, torch.Tensor) or not isinstance(right, torch.Tensor):
                if left != right:
                    return Difference(aspect, f"{path} is {right}, and in eager {left}".strip(), step)
                continue
            if torch.equal(left, right):
                continue
            error, allowed = _distance(left, right), TOLERANCES.get(left.dtype, 0) * _largest(left)
            if error <= allowed:
                continue
            noise = max(_distance(left, other[step].get(key, left)) for other in jittered())
            if error > allowed + NOISE_MARGIN * noise:
                detail = f"{path} is off by {error:.3g} in {_largest(left):.3g}, where rounding explains {noise:.3g}"
                return Difference("NaN or infinity" if error == torch.inf else aspect, detail, step)
    return None


def _largest(x):
    return x.double().abs().nan_to_num(0, 0).max().item()


def _distance(left, right):
    """Infinite unless both are finite in the same places."""
    if left.shape != right.shape or not torch.equal(left.isfinite(), right.isfinite()):
        return torch.inf
    return _largest(left.double() - right.double())
