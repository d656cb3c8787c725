"""Seeded tensors: the values and the memory layouts that a `Case` can name."""

import math
from collections.abc import Callable

import torch

from kexp.records import Case, Shape


class Sampler:
    """Samples one case's tensors, contiguous and on the CPU; `place` gives them their layout."""

    def __init__(self, case: Case, dtype: torch.dtype) -> None:
        self.values = case.values
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(case.seed)

    def normal(self, shape: Shape) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, shape: Shape) -> torch.Tensor:
        return torch.rand(shape, generator=self.generator)

    def data(self, shape: Shape) -> torch.Tensor:
        """Activations, with the case's kind of values. Several kinds, joined by +, take the rows in turn."""
        first, *others = self.values.split("+")
        x = VALUES[first](self, shape)
        for start, kind in enumerate(others, 1):
            rows = x.view(-1, shape[-1])[start :: len(others) + 1]
            rows.copy_(VALUES[kind](self, tuple(rows.shape)))
        return x.to(self.dtype)

    def weight(self, shape: Shape, std: float = 1.0) -> torch.Tensor:
        """Parameters: signed and ordinary in every case, so that the data alone is extreme."""
        return self.normal(shape).mul_(std).to(self.dtype)


def _heavy_tailed(sampler: Sampler, shape: Shape) -> torch.Tensor:
    return sampler.normal(shape).div_(sampler.uniform(shape).clamp_(min=1e-3).sqrt_())


def _row_scales(sampler: Sampler, shape: Shape) -> torch.Tensor:
    """Give each row its own mean, and its own scale from 0.001 to 30."""
    rows = (*shape[:-1], 1)
    return sampler.normal(shape).add_(sampler.normal(rows)).mul_(10 ** (4.5 * sampler.uniform(rows) - 3))


def _far_from_zero(sampler: Sampler, shape: Shape) -> torch.Tensor:
    """A tiny spread around a far larger mean, which a one-pass variance loses."""
    return 40000 * (1 + sampler.normal(shape) * max(3e-5, torch.finfo(sampler.dtype).eps))


def _huge(sampler: Sampler, shape: Shape) -> torch.Tensor:
    """Squares overflow float16, or come within reach of float32's limit."""
    return sampler.normal(shape) * (400 if sampler.dtype is torch.float16 else 1e15)


def _sprinkled(special: float) -> Callable[[Sampler, Shape], torch.Tensor]:
    """One special value in every second row: first, last, then anywhere. The rows between must stay clean."""

    def values(sampler: Sampler, shape: Shape) -> torch.Tensor:
        x = sampler.normal(shape)
        rows = x.view(-1, shape[-1])[::2]
        columns = torch.randint(shape[-1], (len(rows),), generator=sampler.generator)
        columns[:1], columns[1:2] = 0, shape[-1] - 1
        rows[torch.arange(len(rows)), columns] = special
        return x

    return values


def _masked(sampler: Sampler, shape: Shape) -> torch.Tensor:
    """Rows with a growing prefix of -inf, from none of the row to all of it."""
    x = sampler.normal(shape)
    rows = x.view(-1, shape[-1])
    prefix = torch.linspace(0, shape[-1], len(rows)).round()
    rows[torch.arange(shape[-1]) < prefix[:, None]] = -math.inf
    return x


def _far_below_zero(sampler: Sampler, shape: Shape) -> torch.Tensor:
    """Each row lies deeper than the one before, down to the lowest finite number, and so under any finite floor."""
    lowest = torch.finfo(sampler.dtype).min
    depths = torch.logspace(3, math.log10(-lowest), math.prod(shape[:-1]), dtype=torch.float64)
    return (sampler.normal(shape) - depths.view(*shape[:-1], 1)).clamp_(min=lowest).float()


def _tile_edges(sampler: Sampler, shape: Shape) -> torch.Tensor:
    """In each row, one element outweighs the rest: the one just before a power of two, or the one at it."""
    x = sampler.normal(shape)
    rows = x.view(-1, shape[-1])
    places = torch.arange(len(rows)) % 16
    rows[torch.arange(len(rows)), ((64 << places // 2) - places % 2) % shape[-1]] = 4 + 2 * math.sqrt(shape[-1])
    return x


VALUES: dict[str, Callable[[Sampler, Shape], torch.Tensor]] = {
    "normal": Sampler.normal,
    "heavy_tailed": _heavy_tailed,
    "row_scales": _row_scales,
    "shifted": lambda sampler, shape: sampler.normal(shape) + 3,
    "negative": lambda sampler, shape: -3 - sampler.uniform(shape),
    "very_negative": lambda sampler, shape: sampler.normal(shape) - 200,
    "far_below_zero": _far_below_zero,
    "small": lambda sampler, shape: sampler.normal(shape) * 1e-3,
    "tiny": lambda sampler, shape: sampler.normal(shape) * 1e-6,
    "large": lambda sampler, shape: sampler.normal(shape) * 100,
    "huge": _huge,
    "denormal": lambda sampler, shape: sampler.normal(shape) * (torch.finfo(sampler.dtype).tiny / 8),
    "offset": lambda sampler, shape: sampler.normal(shape) + min(1000, 1 / torch.finfo(sampler.dtype).eps / 4),
    "far_from_zero": _far_from_zero,
    "constant": lambda sampler, shape: torch.full(shape, 1234.0),
    "zeros": lambda sampler, shape: torch.zeros(shape),
    "nan": _sprinkled(math.nan),
    "inf": _sprinkled(math.inf),
    "minus_inf": _sprinkled(-math.inf),
    "masked": _masked,
    "tile_edges": _tile_edges,
}

# Values on which a sum's rounding errors share a sign: terms, or their exponentials, are near equal or one dominates.
ONE_SIDED = (
    *("constant", "far_from_zero", "far_below_zero", "small", "tiny"),
    *("heavy_tailed", "row_scales", "spikes", "negative_spikes", "confident", "tile_edges"),
)

# `mixed` leaves the first tensor contiguous and strides the others, for kernels that check only one.
LAYOUTS = ("contiguous", "unaligned", "padded_rows", "strided", "transposed", "permuted", "broadcast", "mixed")

MARGIN = 64  # elements on either side of a placed tensor: a whole number of cache lines in every dtype


def place(tensor: torch.Tensor, layout: str, device: torch.device, first: bool = True) -> torch.Tensor:
    """Return a copy in `layout`, surrounded by NaN if it is a float, so that an out-of-bounds read shows."""
    if layout == "mixed":
        layout = "contiguous" if first else "strided"
    if layout == "broadcast" and first and tensor.dim() > 1:
        return place(tensor[:1], "contiguous", device).expand(tensor.shape)
    axes = list(range(tensor.dim()))  # outermost first
    if layout == "transposed":
        axes[-2:] = reversed(axes[-2:])
    if layout == "permuted":
        axes[-3:-1] = reversed(axes[-3:-1])
    strides, extent = [0] * tensor.dim(), 2 if layout == "strided" else 1
    for axis in reversed(axes):
        strides[axis] = extent
        extent *= max(tensor.shape[axis], 1) + (3 if layout == "padded_rows" and axis == axes[-1] else 0)
    filler = math.nan if tensor.is_floating_point() else 0
    storage = torch.full((extent + 2 * MARGIN,), filler, dtype=tensor.dtype, device=device)
    return storage.as_strided(tensor.shape, strides, MARGIN + (layout == "unaligned")).copy_(tensor)
