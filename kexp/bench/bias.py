"""Finds errors under one ulp that do not average out, in a half-precision kernel: a wrong cast order or rounding mode.

Rounding a factor such as `1 + weight` before use costs under one ulp, which no per-element bound can tell from a
correct kernel that rounds twice. But that error is the same in every row, whereas rounding the data averages out.
"""

import math

import torch

from kexp.bench.tolerance import Answer, Wrong

MIN_ROWS, MAX_ROWS, MAX_COLUMNS = 64, 256, 512
# All in ulp, relative to the value.
ROUNDED_ONCE = 0.6  # if eager's error is larger, it rounds its intermediates, and a kernel may too
ONE_ROUNDING = 0.2  # the standard deviation of one rounding
LEAST_BIAS = 0.3  # rounding a factor gives up to 0.5; rounding data first gives up to 0.22, by a factor just under 1
STANDARD_ERRORS = 6
LEAST_COLUMNS = 3
# In units of the spacing at each value.
LEAST_DRIFT = 0.35  # a directed rounding gives 0.5
LEAST_VALUES = 32  # distinct ones; equal values all round the same way
LEAST_ELEMENTS = 128  # where the rows are few
CLEAR = 0.02  # nearer than this to a tie or to an exact value, the last bits of float32 decide the rounding
WELL_CONDITIONED = 64  # the most tolerance at which an element's own rounding still shows


def check_unbiased(got: torch.Tensor, answer: Answer) -> None:
    if got.dtype not in (torch.bfloat16, torch.float16) or got.dim() < 2 or math.prod(got.shape[:-1]) < MIN_ROWS:
        return
    tensors = (got, answer.eager, answer.reference)
    ours, eager, wanted = (x.reshape(-1, x.shape[-1])[:MAX_ROWS, :MAX_COLUMNS].double() for x in tensors)
    info, peak = torch.finfo(got.dtype), wanted.abs().amax(-1, keepdim=True)
    if not (peak.min() > info.tiny / info.eps and ((eager - wanted).abs() <= ROUNDED_ONCE * info.eps * peak).all()):
        return
    bias, uncertainty = _column_bias(ours / peak, wanted / peak, info.eps)
    # Values that hardly vary, or are small enough to lose precision, round the same way in any kernel.
    varied = (wanted.std(0) > 2 * wanted.mean(0).abs()) & (wanted.std(0) > info.tiny / info.eps)
    # A column far below its row's maximum can hide that eager rounds its intermediates.
    varied &= (eager - wanted).norm(dim=0) <= ROUNDED_ONCE * info.eps * wanted.norm(dim=0)
    biased = varied & (bias.abs() > LEAST_BIAS * info.eps) & (bias.abs() > STANDARD_ERRORS * uncertainty)
    if biased.sum() >= LEAST_COLUMNS:
        column = int(torch.where(biased, bias.abs(), 0).argmax())
        row = int((wanted[:, column] / peak[:, 0]).abs().argmax())
        raise Wrong(
            "cast_order",
            f"column {column} is off by {float(bias[column]):+.3%} row after row, as when a factor is rounded to "
            f"{got.dtype} before it is used: output[{row}, {column}] is {float(ours[row, column]):.6g}, wanted "
            f"{float(wanted[row, column]):.6g}; eager gives {float(eager[row, column]):.6g} "
            f"({int(biased.sum())} of {len(biased)} columns are off)",
        )


def check_rounding(got: torch.Tensor, answer: Answer, label: str = "its output") -> None:
    """For rows of unequal scale, over which a rounded per-row factor averages out, and a truncating store does not."""
    if got.dtype not in (torch.bfloat16, torch.float16) or not got.numel():
        return
    tensors = (got, answer.eager, answer.reference, answer.allowed.expand(got.shape))
    width = got.shape[-1] if got.dim() > 1 else 1
    ours, eager, wanted, allowed = (x.reshape(-1, width)[:MAX_ROWS, :MAX_COLUMNS].double() for x in tensors)
    info, nearest = torch.finfo(got.dtype), wanted.to(got.dtype).double()
    spacing = wanted.abs().log2().floor().exp2() * info.eps
    offset = (wanted - nearest).abs() / spacing
    clear = (offset > CLEAR) & (offset < 0.5 - CLEAR) & (wanted.abs() > info.tiny) & ours.isfinite()
    clear &= allowed < WELL_CONDITIONED * spacing
    if len(nearest[clear].unique()) < LEAST_VALUES:
        return
    rows = clear.any(-1)
    for sign, ways in ((wanted.sign(), ("toward zero", "away from zero")), (1, ("down", "up"))):
        steps = (((x - nearest) * sign / spacing).clamp(-2, 2).where(clear, math.nan) for x in (ours, eager))
        drifts, eagers = (step[rows].nanmean(-1) for step in steps)
        drift = float(drifts.mean())
        if len(drifts) >= MIN_ROWS / 2:
            is_sure = abs(drift) > STANDARD_ERRORS * float(drifts.std()) / math.sqrt(len(drifts))
        else:  # a row's rounded factor also shifts it, but never puts every element on the next number to one side
            errors = ((ours - wanted) * sign / spacing)[clear] * math.copysign(1, drift)
            is_sure = len(errors) >= LEAST_ELEMENTS and bool(((errors > 0) & (errors < 1)).all())
        if is_sure and min(abs(drift), abs(drift - float(eagers.mean()))) > LEAST_DRIFT:
            raise Wrong(
                "rounding",
                f"it rounds {ways[drift > 0]}, not to nearest: over {int(clear.sum())} elements {label} is off by "
                f"{drift:+.2f} ulp on average, and eager's by {float(eagers.mean()):+.2f}",
            )


def _column_bias(got: torch.Tensor, wanted: torch.Tensor, ulp: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each column's least-squares relative error, minus the median over columns, and its standard error."""
    error, weight = got - wanted, wanted.square().sum(0)
    slope = ((error * wanted).sum(0) / weight).nan_to_num()
    # A column that a few rows dominate fits them exactly, so its error is taken to be one rounding at least.
    spread = torch.maximum(
        ((error - slope * wanted) * wanted).norm(dim=0), ONE_ROUNDING * ulp * wanted.square().norm(dim=0)
    )
    return slope - slope.median(), spread / weight
