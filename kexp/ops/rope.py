import math

import numpy as np
import torch

from kexp.errors import KexpError
from kexp.ops.cases import ROW_VALUES, mixed_cases, timed_cases
from kexp.ops.inputs import LAYOUTS, Sampler
from kexp.ops.op import Arguments, Counts, Op
from kexp.records import Case, Shape, shape_text

BASE = 10000.0  # of the frequencies, as in Llama
ODD_SHAPES = ((1, 1, 1, 2), (2, 3, 5, 6), (1, 5, 3, 34), (3, 1, 7, 80), (1, 2, 67, 130), (2, 2, 2, 256))


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def halves_in_place(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half, out = x.shape[-1] // 2, x * cos
    out[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
    out[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return out


def reference(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    half = x.shape[-1] // 2
    return x * cos + np.roll(x, half, -1) * np.repeat([-1.0, 1.0], half) * sin


def angles(sampler: Sampler, shape: Shape, per_sample: bool) -> torch.Tensor:
    """One for each position and pair. Positions start past 0, where every layout of the pairs gives the same."""
    length, width = shape[-2:]
    if width % 2:
        raise KexpError(f"RoPE turns pairs of features, so D in BxHxSxD must be even, not {width}.")
    starts = torch.randint(1, 2048, (shape[0], 1, 1) if per_sample else (), generator=sampler.generator)
    return (torch.arange(length) + starts)[..., None] * BASE ** -(torch.arange(0, width, 2) / width)


def inputs(sampler: Sampler, shape: Shape, *, per_sample: bool = False) -> Arguments:
    table = angles(sampler, shape, per_sample).tile(2)
    return sampler.data(shape), table.cos().to(sampler.dtype), table.sin().to(sampler.dtype)


def cases(shape: Shape) -> list[Case]:
    small = (2, 3, 5, shape[-1])
    return [
        *(Case(values, small, values) for values in ("normal", *ROW_VALUES)),
        *(Case(f"shape_{shape_text(odd)}", odd, "shifted") for odd in (*ODD_SHAPES, (2, 3, 1, shape[-1]))),
        *(Case(f"layout_{layout}", small, layout=layout) for layout in LAYOUTS[1:]),
        Case("empty_batch", (0, *small[1:])),
        Case("odd_row_scales", (2, 3, 23, shape[-1]), "row_scales"),
        Case("tables_per_sample", small, options={"per_sample": True}, optional=True),  # Bx1xSxD, as in transformers
        *mixed_cases(small, ("cos", "sin")),
        *timed_cases(shape),
    ]


def counts(shape: Shape) -> Counts:
    size = math.prod(shape)
    return Counts(3 * size, 2 * size + 2 * math.prod(shape[-2:]), size, eager_elements_moved=10 * size)


OP = Op(
    formula="x * cos + cat(-x[D/2:], x[:D/2]) * sin",
    baseline=rope,
    reference=reference,
    inputs=inputs,
    cases=cases,
    counts=counts,
    summed=lambda shape: 2,
    rewrites=(halves_in_place,),
    axes="BxHxSxD",
    frozen=("cos", "sin"),
    is_linear=True,
)
