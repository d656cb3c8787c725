import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from kexp.errors import KexpError
from kexp.ops.cases import timed_cases
from kexp.ops.inputs import LAYOUTS, Sampler
from kexp.ops.op import Arguments, Counts, Op, row_peak
from kexp.records import Case, Shape, shape_text

MASK_KINDS = ("padding", "boolean", "additive", "lowest")
LOWEST_SCORE = -1.3e9  # under -1e9, the usual floor; further down, a fused `score * a - peak * a` overflows exp
ODD_SHAPES = (
    (1, 1, 1, 8),
    (2, 3, 5, 7),
    (1, 2, 16, 32),
    (1, 2, 17, 33),
    (1, 1, 67, 80),
    (1, 1, 263, 24),
    (1, 1, 9, 257),
)


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, is_causal: bool, scale: float | None
) -> torch.Tensor:
    grouped = q.shape[-3] != k.shape[-3]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped)


def _for_each_head(shared: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.repeat(shared, q.shape[-3] // shared.shape[-3], axis=-3)


def _weights(q: np.ndarray, k: np.ndarray, mask: np.ndarray | None, is_causal: bool, scale: float | None) -> np.ndarray:
    scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ _for_each_head(k, q).swapaxes(-1, -2)
    if mask is not None:
        scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    if is_causal:
        scores += np.where(np.tri(q.shape[-2], k.shape[-2], dtype=np.bool_), 0, -np.inf)
    peak = scores.max(-1, keepdims=True)
    sees_nothing = peak == -np.inf
    scores -= np.where(sees_nothing, 0, peak)
    weights = np.exp(scores, out=scores)
    weights /= np.where(sees_nothing, 1, weights.sum(-1, keepdims=True))
    return weights


def reference(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray | None, is_causal: bool, scale: float | None
) -> np.ndarray:
    return _weights(q, k, mask, is_causal, scale) @ _for_each_head(v, q)


def gradient_terms(dtype: torch.dtype, *values: Any) -> dict[str, np.ndarray]:
    """FlashAttention subtracts sum(upstream * out) from each score's gradient, and takes `out` as it was rounded.

    It rounds the weights and that gradient too, the latter before or after it is scaled.
    """
    q, k, v, mask, is_causal, scale, upstream = values
    weights, factor = _weights(q, k, mask, is_causal, scale), abs(scale or q.shape[-1] ** -0.5)
    terms = upstream * (weights @ _for_each_head(v, q))
    subtracted = np.linalg.norm(terms, axis=-1, keepdims=True) * factor
    slopes = weights * np.abs(upstream @ _for_each_head(v, q).swapaxes(-1, -2) - terms.sum(-1, keepdims=True)) * factor
    info = torch.finfo(dtype)

    def underflow(rounded: np.ndarray, normal: float) -> np.ndarray:
        """Under the smallest normal number a rounding error stops shrinking, until it is the whole value."""
        return np.minimum(rounded / info.eps, normal)

    def by_key(by_score: np.ndarray, multiplied: np.ndarray) -> np.ndarray:
        squares = np.square(by_score).swapaxes(-1, -2) @ np.square(row_peak(multiplied))
        return np.sqrt(squares.reshape(*k.shape[:-2], q.shape[-3] // k.shape[-3], k.shape[-2], 1).sum(-3))

    return {
        "q": subtracted * row_peak(weights @ _for_each_head(k, q)),
        "k": by_key(weights * subtracted + underflow(slopes, info.tiny * max(factor, 1)), q),
        "v": by_key(underflow(weights, info.tiny), upstream),
    }


def error_scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """Values cancel in their average, and a score's absolute error becomes its weight's relative error.

    However wrong the weights are, an average stays among its values, which bounds the second term.
    """
    q, k, v, _, _, scale = arguments
    key_length = _for_each_head(row_peak(np.linalg.norm(k, axis=-1))[..., None], q)
    score = np.linalg.norm(q, axis=-1, keepdims=True) * key_length * abs(scale or q.shape[-1] ** -0.5)
    value = _for_each_head(row_peak(np.abs(v).mean(-2, keepdims=True)), q)
    spread = _for_each_head(np.nan_to_num(np.ptp(v, -2, keepdims=True), nan=np.inf).max(-1, keepdims=True), q)
    peak = row_peak(outputs[0])
    size = np.maximum(peak, value)
    return [peak + precision * (size + np.minimum(size * row_peak(score), spread / np.finfo(np.float32).eps))]


def _mask(sampler: Sampler, kind: str, batch: int, heads: int, queries: int, keys: int) -> torch.Tensor:
    """Each kind broadcasts along other axes. All but `padding` hide every key from the last of several queries."""
    if kind not in MASK_KINDS:
        raise KexpError(f"op.mask_kind is {kind!r}; use null or one of {', '.join(MASK_KINDS)}.")
    if kind == "padding":
        return torch.arange(keys) <= keys * (0.5 + sampler.uniform((batch, 1, 1, 1)) / 2)
    leading = {"boolean": (), "additive": (1, heads), "lowest": (batch, 1)}[kind]
    hidden = sampler.uniform((*leading, queries, keys)) < 0.3
    hidden[..., -1, :] = True
    hidden[..., 0, :] = torch.arange(keys) < keys - 1  # an online softmax meets blocks of nothing before this one key
    if kind == "boolean":
        return ~hidden
    # Hugging Face hides keys with the lowest finite number. Scores vanish beside it only if it is of float32's size.
    finite = kind == "lowest" and sampler.dtype is not torch.float16
    return sampler.weight(hidden.shape).masked_fill_(hidden, torch.finfo(sampler.dtype).min if finite else -math.inf)


def _opposed(sampler: Sampler, shape: Shape, shared: Shape) -> tuple[torch.Tensor, ...]:
    """Queries that point away from every key, each further than the last, and values far from 0."""
    deepest = min(-LOWEST_SCORE / math.sqrt(shape[-1]), torch.finfo(sampler.dtype).max / 2)
    depths = torch.logspace(1, math.log10(deepest), math.prod(shape[:-1])).view(*shape[:-1], 1)
    q, k, v = (
        centre * (1 + 0.003 * sampler.normal(size)) for centre, size in ((-depths, shape), (1, shared), (3, shared))
    )
    return q.to(sampler.dtype), k.to(sampler.dtype), v.to(sampler.dtype)


def inputs(
    sampler: Sampler,
    shape: Shape,
    is_causal: bool,
    scale: float | None,
    mask_kind: str | None,
    keys: int | None,
    group: int,
) -> Arguments:
    batch, heads, queries, size = shape
    if group < 1 or (keys is not None and keys < 1):
        raise KexpError("op.group and op.keys must be at least 1.")
    if is_causal and mask_kind:
        raise KexpError("PyTorch defines no attention with both op.is_causal and op.mask_kind; set one of them.")
    shared = (batch, heads // math.gcd(heads, group), keys or queries, size)
    mask = _mask(sampler, mask_kind, batch, heads, queries, shared[2]) if mask_kind else None
    if sampler.values == "far_below_zero":
        return *_opposed(sampler, shape, shared), mask, is_causal, scale
    return sampler.data(shape), sampler.weight(shared), sampler.data(shared), mask, is_causal, scale


def cases(shape: Shape) -> list[Case]:
    size = shape[-1]

    def case(name: str, shape: Shape, values: str = "normal", layout: str = "contiguous", **options: Any) -> Case:
        plain = {"is_causal": False, "scale": None, "mask_kind": None, "keys": None, "group": 1}
        return Case(name, shape, values, layout, options=plain | options)

    small = (2, 2, 19, size)
    return [
        case("plain", small),
        case("custom_scale", small, scale=0.3),
        case("negative_scale", small, scale=-0.2, mask_kind="boolean"),
        case("causal", (1, 2, 150, size), is_causal=True),
        case("causal_2_queries_5_keys", (1, 2, 2, size), is_causal=True, keys=5),
        case("causal_more_queries", (1, 2, 37, size), is_causal=True, keys=5),
        case("grouped", (2, 6, 19, size), is_causal=True, group=3),
        case("decode", (2, 3, 1, size), keys=301),
        case("decode_causal", (1, 2, 1, size), is_causal=True, keys=9),
        case("decode_grouped", (2, 6, 1, size), keys=70, group=3, mask_kind="padding"),
        case("few_queries", (1, 4, 3, size), keys=270, group=2, mask_kind="additive"),
        case("many_keys", (1, 1, 17, 16), "shifted", keys=4099),
        case("decode_long", (1, 2, 1, size), keys=8209, group=2),
        case("few_queries_long", (1, 2, 4, size), keys=4099, group=2),
        case("more_queries_long", (2, 1, 13, size), keys=1031, mask_kind="padding"),
        case("long_masked", (1, 1, 19, size), keys=4099, mask_kind="boolean"),
        case("decode_long_masked", (1, 1, 1, size), keys=4099, mask_kind="additive"),
        *(case(f"mask_{kind}", (2, 2, 21, size), keys=270, mask_kind=kind) for kind in MASK_KINDS),
        *(case(f"shape_{shape_text(odd)}", odd, "shifted") for odd in ODD_SHAPES),
        *(
            case(values, small, values)
            for values in ("small", "large", "very_negative", "far_below_zero", "zeros", "nan")
        ),
        case("odd_row_scales", (1, 2, 67, size), "row_scales"),
        *(case(f"decode_{values}", (1, 3, 1, size), values, keys=19) for values in ("large", "far_below_zero", "nan")),
        *(case(f"layout_{layout}", small, layout=layout, mask_kind="additive") for layout in LAYOUTS[1:]),
        case("empty_batch", (0, 2, 5, size)),
        dataclasses.replace(case("float32_mask", small, mask_kind="additive"), float32=("mask",), optional=True),
        *timed_cases(shape),
    ]


def counts(shape: Shape, is_causal: bool, keys: int | None, group: int, **_: Any) -> Counts:
    batch, heads, queries, size = shape
    if heads % max(group, 1):
        raise KexpError(f"op.group={group} does not divide the {heads} heads of {shape_text(shape)}.")
    keys = keys or queries
    diagonal = min(queries, keys)
    pairs = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys if is_causal else queries * keys
    moved = 2 * batch * (heads * queries + heads // max(group, 1) * keys) * size
    return Counts(4 * batch * heads * pairs * size, moved, math.prod(shape), None, batch * heads * queries * keys)


OP = Op(
    formula="softmax(q @ k.T * scale + mask) @ v",
    baseline=attention,
    reference=reference,
    inputs=inputs,
    cases=cases,
    counts=counts,
    scale=error_scale,
    summed=lambda shape: 1,  # the scale already grows with the length of the sums
    axes="BxHxSxD",
    frozen=("mask",),
    gradient_terms=gradient_terms,
)
