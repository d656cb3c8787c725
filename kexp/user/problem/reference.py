"""A problem's model in float64, and the scale against which its errors are measured."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kexp.ops.op import Arguments, as_tuple, row_peak
from kexp.runtime.modes import all_keywords
from kexp.user.problem.variations import is_continuous

NARROW = (torch.float32, torch.bfloat16, torch.float16)
CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
NUDGE = 2.0**-12  # far above float32's rounding, and small enough for a model to respond linearly
UNFOLDED_BYTES = 64 << 20  # in float64, torch copies a whole batch once for each tap of a convolution
MAGNIFIED = 8  # a row that moves by less than this many floors is covered by its floor, whatever a nudge finds
NUDGED_VALUES = 6  # the minimum number of output differences behind each row's scale


class Float64Mode(TorchFunctionMode):
    """Widens what a model casts or creates in a narrower type. Convolutions run on a few samples at a time."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [_widened(arg) for arg in args]
        kwargs = {key: _widened(arg) for key, arg in all_keywords(func, kwargs).items()}
        if func is F.rms_norm and kwargs.get("eps") is None:  # its default eps depends on the dtype
            kwargs["eps"] = torch.finfo(torch.float32).eps
        if re.fullmatch(r"conv\dd", getattr(func, "__name__", "")) and len(args) > 1 and args[0].dim() == args[1].dim():
            samples = max(UNFOLDED_BYTES // max(args[0][:1].nbytes * args[1][:1, :1].numel(), 1), 1)
            parts = [func(part, *args[1:], **kwargs) for part in args[0].split(samples)]
            return torch.cat(parts) if len(parts) > 1 else parts[0]
        return _widened((torch.Tensor.double if func in CASTS else func)(*args, **kwargs))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in NARROW:
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value


def _tensors(arguments: Arguments) -> list[Any]:
    return [torch.from_numpy(value) if isinstance(value, np.ndarray) else _widened(value) for value in arguments]


def in_float64(model: Callable[..., Any], *arguments: Any) -> tuple[np.ndarray, ...]:
    tensors = _tensors(arguments)
    with torch.no_grad(), Float64Mode():
        outputs = as_tuple(model(*tensors))
    return tuple(output.numpy().copy() for output in outputs)


def error_scale(
    model: Callable[..., Any],
    usual: Iterable[float],
    arguments: Arguments,
    outputs: Sequence[np.ndarray],
    precision: float,
) -> list[np.ndarray]:
    """Includes each output's `usual` size, since an op like exp(x) - 1 has as much error on small inputs."""
    peaks, sizes = [row_peak(output.astype(np.float64)) for output in outputs], list(usual)
    floors = [peak + size for peak, size in zip(peaks, sizes, strict=True)]
    parts = zip(peaks, _sensitivity(model, arguments, outputs, floors), sizes, strict=True)
    return [peak + precision * (moved + size) for peak, moved, size in parts]


def _sensitivity(
    model: Callable[..., Any], arguments: Arguments, outputs: Sequence[np.ndarray], floors: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Per row, the outputs' change per relative change of the arguments: the size of the terms that cancel in them.

    A row in which few elements move, as in a sharp softmax, is as good as narrow: one nudge can miss it by chance. That
    matters where such a row moves far more than its floor, which is the rest of its scale.
    """
    generator = torch.Generator().manual_seed(0)
    peaks = [np.zeros(row_peak(output).shape) for output in outputs]
    narrowest = min(np.atleast_1d(output).shape[-1] for output in outputs)

    def nudged(value: Any) -> Any:
        if not is_continuous(value):
            return value
        # Towards zero, which keeps a probability under 1.
        return value * (1 - 2 * NUDGE * torch.rand(value.shape, generator=generator))

    for count in range(1, NUDGED_VALUES + 1):
        with suppress(RuntimeError):  # the nudge left the model's domain
            moved = in_float64(model, *map(nudged, _tensors(arguments)))
            for peak, new, old, floor in zip(peaks, moved, outputs, floors, strict=True):
                if new.shape == old.shape:  # a selection's length follows the values
                    change = np.abs(np.atleast_1d(np.subtract(new, old, dtype=np.float64)))
                    most = row_peak(change)
                    np.maximum(peak, most / NUDGE, out=peak)
                    is_sparse = change.sum(-1, keepdims=True) < NUDGED_VALUES / 2 * most
                    narrowest = 1 if (is_sparse & (most / NUDGE > MAGNIFIED * floor)).any() else narrowest
        if count * narrowest >= NUDGED_VALUES:
            break
    return peaks
