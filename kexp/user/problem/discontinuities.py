"""Extra tolerance at discontinuities ("steps"): rounding may move a value across a threshold, or change a ranking.

The float64 model runs twice more, with each step's input shifted up and then down by its possible rounding error. An
output that changes in those runs gets that change as extra tolerance.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kexp.ops.op import Arguments
from kexp.user.problem.reference import in_float64

THRESHOLDS = ("gt", "ge", "lt", "le", "round", "floor", "ceil", "trunc", "sign", "sgn", "threshold", "hardshrink")
RANKINGS = ("argmax.default", "argmin.default", "max.dim", "min.dim", "topk.default", "sort.default", "sort.stable")
# Where only a gradient jumps, with the place of the input that decides. The others' derivatives use the comparisons.
KINKS = {"relu": 0, "elu_backward": 5}
KINKS |= {f"{name}_backward": 1 for name in ("hardtanh", "leaky_relu", "hardswish", "hardsigmoid")}
FLOAT32_ERRORS = 4  # as for an output
TIE = 1e-14  # separates equal values, and reorders no others


class Discontinuities(TorchDispatchMode):
    """Records the input of each discontinuous op that a model runs."""

    def __init__(self, kinks: bool = False) -> None:
        super().__init__()
        self.kinks = KINKS if kinks else {}
        self.seen: list[torch.Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        truncates = name == "_to_copy" and not (kwargs.get("dtype") or torch.float32).is_floating_point
        is_step = truncates or name.removesuffix("_") in THRESHOLDS or func.__name__ in RANKINGS
        place = 0 if is_step else self.kinks.get(name.removesuffix("_"))
        if place is not None and args[place].is_floating_point() and args[place].numel():
            return self.take(func, args[:place], args[place], args[place + 1 :], kwargs)
        return func(*args, **kwargs)

    def take(self, func: Any, before: Arguments, x: torch.Tensor, args: Arguments, kwargs: dict[str, Any]) -> Any:
        self.seen.append(x.clone())
        return func(*before, x, *args, **kwargs)


class _Leaning(Discontinuities):
    def __init__(self, lean: int, in_float32: Sequence[torch.Tensor], dtype: torch.dtype, kinks: bool) -> None:
        super().__init__(kinks)
        self.lean, self.in_float32, self.dtype, self.reordered = lean, iter(in_float32), dtype, False

    def take(self, func: Any, before: Arguments, x: torch.Tensor, args: Arguments, kwargs: dict[str, Any]) -> Any:
        shift = self.lean * self._doubt(x)
        if func.__name__ not in RANKINGS:
            return func(*before, x.add_(shift) if func._schema.is_mutable else x + shift, *args, **kwargs)
        named = dict(zip((each.name for each in func._schema.arguments[1:]), args, strict=False)) | kwargs
        sorts, result = func.overloadpacket.__name__ in ("topk", "sort"), func(x, *args, **kwargs)
        if sorts and not named.get("stable"):  # PyTorch promises no order among equals
            shift += self.lean * TIE * (x.abs() + TIE)
        chosen = result if torch.is_tensor(result) else result[1]
        others = func(x + 2 * shift * _by_rank(x, chosen, named.get("dim", -1 if sorts else None)), *args, **kwargs)
        self.reordered |= not chosen.equal(others if torch.is_tensor(others) else others[1])
        return others if torch.is_tensor(result) else (result[0], others[1])

    def _doubt(self, x: torch.Tensor) -> torch.Tensor:
        """Bound x's error: one rounding to the dtype, plus float32's error so far. Zero if x is exact in the dtype."""
        narrow = next(self.in_float32, x)
        if narrow.shape != x.shape or x.to(self.dtype).to(x.dtype).equal(x):
            return torch.zeros_like(x)
        size, lost = x.abs().nan_to_num(0, 0), (narrow - x).abs().nan_to_num(0, 0)
        return torch.finfo(self.dtype).eps * (size + size.mean(-1, True)) + FLOAT32_ERRORS * lost.amax(-1, True)


def _by_rank(x: torch.Tensor, chosen: torch.Tensor, dim: int | None) -> torch.Tensor:
    """Alternate 1 and -1 at the chosen indices, so that neighbours in rank move together in one of the two runs."""
    rows = (x.flatten() if dim is None else x.movedim(dim, -1)).contiguous()
    places = (chosen.movedim(dim, -1) if dim is not None and chosen.dim() == x.dim() else chosen).contiguous()
    places = places.view(*rows.shape[:-1], -1)
    turns = (1 - 2 * (torch.arange(places.shape[-1]) % 2)).to(x.dtype).expand(places.shape)
    signs = torch.zeros_like(rows).scatter_(-1, places, turns)
    return signs.view(x.shape) if dim is None else signs.movedim(-1, dim)


def leeway(
    model: Callable[..., Any],
    arguments: Arguments,
    outputs: Sequence[np.ndarray],
    dtype: torch.dtype,
    kinks: bool = False,
) -> list[np.ndarray]:
    """Per element, how far the float64 `outputs` move. Infinite for an index that moves: several could be right."""
    given = (torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in arguments)
    narrow = [x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in given]
    with torch.no_grad(), Discontinuities(kinks) as steps:
        model(*narrow)
    found = [np.zeros(output.shape) for output in outputs]
    for lean in (1, -1) if steps.seen else ():
        with _Leaning(lean, steps.seen, dtype, kinks) as leaning:
            moved = in_float64(model, *arguments)
        for most, new, old in zip(found, moved, outputs, strict=True):
            if new.shape == old.shape:
                jump = np.nan_to_num(np.abs(np.subtract(new, old, dtype=np.float64)), posinf=0)
                is_index = leaning.reordered and old.dtype.kind == "i"
                np.maximum(most, np.where(jump > 0, np.inf, 0) if is_index else jump, out=most)
    return found
