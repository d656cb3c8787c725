"""What an op is."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kexp.records import Case, Shape

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Counts:
    """The work in one call."""

    flops: int
    elements_moved: int  # read or written by an ideal kernel: each input and output once
    elements_written: int  # of those
    eager_elements_moved: int | None = None  # where eager takes several passes
    reference_elements: int = 0  # that the reference holds besides, such as attention's scores


def row_counts(flops: int, read: int = 1, written: int = 1, vectors: int = 0, eager: int = 0) -> Callable[..., Counts]:
    """`Op.counts`, from the work per element. `vectors` is the number of weights, and `eager` what eager moves."""

    def counts(shape: Shape, **options: Any) -> Counts:
        size = math.prod(shape)
        return Counts(flops * size, (read + written) * size + vectors * shape[-1], written * size, eager * size or None)

    return counts


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def row_peak(values: np.ndarray) -> np.ndarray:
    """The largest finite magnitude in each row."""
    magnitude = np.abs(np.atleast_1d(values))
    return np.max(magnitude, axis=-1, keepdims=True, where=np.isfinite(magnitude), initial=0.0)


def output_peaks(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> Sequence[np.ndarray]:
    return [row_peak(output) for output in outputs]


@dataclass(frozen=True)
class Op:
    """`baseline` and `rewrites` are stored as text, so they may use only `torch` and `F` from their module."""

    formula: str
    baseline: Callable[..., Any]  # eager PyTorch; its name and signature are the op's
    reference: Callable[..., Any]  # the same in float64 NumPy, written independently
    inputs: Callable[..., Arguments]  # (sampler, shape, **options); only cases set its keyword-only parameters
    cases: Callable[[Shape], list[Case]]  # given the timed shape
    counts: Callable[..., Counts]  # (shape, **options)
    # The scale that errors are relative to: one array per output that broadcasts to it, from the float64 arguments and
    # outputs. `precision` is float32's ulp over the dtype's, the weight of terms that cancel in float32 accumulators.
    scale: Callable[[Arguments, Sequence[np.ndarray], float], Sequence[np.ndarray]] = output_peaks
    summed: Callable[[Shape], int] = lambda shape: shape[-1]  # the length of the sum behind one output
    rewrites: tuple[Callable[..., Any], ...] = ()  # the `torch` family
    constants: tuple[str, ...] = ()  # arguments that stay the same between calls, so a kernel may pack them
    axes: str | None = None  # such as "MxNxK", where the shape is not simply the first argument's
    shape_of: Callable[..., Shape] = lambda first, *rest: tuple(first.shape)
    source: str | None = None  # of a module that defines `baseline`, where that function was made at run time
    # The arguments that a kernel must update in place. `baseline` and `reference` return their new values last.
    updates: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()  # floating-point arguments that get no gradient
    is_for_inference: bool = False  # it rounds its arguments, so autograd's gradient is not one to train with
    is_linear: bool = False  # in the arguments that get one, so backward need not read them
    # From the dtype, the float64 arguments and the upstream gradients: by argument, what the usual algorithm cancels
    # or rounds in its gradient.
    gradient_terms: Callable[..., dict[str, np.ndarray]] | None = None
    # Where eager's own backward is inaccurate in half precision: the same in PyTorch, with float32 inside. Its error
    # sets the tolerance of gradients in place of eager's.
    careful: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return self.baseline.__name__

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.baseline).parameters)

    @property
    def options(self) -> list[str]:
        parameters = inspect.signature(self.inputs).parameters.values()
        return [each.name for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)][2:]


def on_rounded_arguments(exact: Op, rounded: Callable[..., Arguments], per_lane: int) -> Op:
    """A GEMM whose reference and tolerance are those of `exact`, on what `rounded` makes of the float64 arguments.

    `per_lane` of its terms take the memory and the multiply-add of one float32, and are counted as one.
    """

    def counts(shape: Shape, **options: Any) -> Counts:
        whole, weight = exact.counts(shape, **options), shape[-2] * shape[-1]
        moved = whole.elements_moved - weight + weight // per_lane
        return replace(whole, flops=whole.flops // per_lane, elements_moved=moved)

    return replace(
        exact,
        counts=counts,
        is_for_inference=True,
        reference=lambda *arguments: exact.reference(*rounded(*arguments)),
        scale=lambda arguments, *rest: exact.scale(rounded(*arguments), *rest),
    )
