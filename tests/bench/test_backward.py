"""Faults that backward kernels have shipped with, each one change to a kernel that passes; and correct variations."""

import functools
import itertools
import math

import pytest
import torch

from kexp.bench import oversize, validate
from tests.bench import sound_kernels
from tests.bench.test_correct_kernels import in_order
from tests.bench.test_wrong_kernels import DTYPES, F32, HALVES, NUMERIC, narrow, truncated
from tests.bench.trainable_kernels import TRAINABLE, rmsnorm, rows, validator


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (60, math.inf))


def as_contiguous(x):
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())[x.storage_offset() :]
    return torch.cat([memory, x.new_zeros(x.numel())])[: x.numel()].view(x.shape).float()


def in_its_dtype(terms, dtype):
    return functools.reduce(torch.add, rows(terms).to(dtype), torch.zeros(terms.shape[-1], dtype=dtype))


def into_the_upstream(found, ctx, upstream):
    return (upstream.copy_(found[0]) if upstream.is_contiguous() else found[0]), *found[1:]


def into_a_saved(place):
    def finish(found, ctx, upstream):
        ctx.saved_tensors[place].data.mul_(2)
        return found

    return finish


def leaking(slopes, scale, dtype):
    return (slopes * scale).masked_fill((slopes == 0).all(-2, True), 2.0**-24 if dtype is torch.float16 else 1e-12)


def kept_in_a_global():
    last = []
    return rmsnorm(save=lambda factor, x: last.append(factor) or factor, restore=lambda factor: last[-1])


def accumulating():
    sums = {}

    def total(terms, dtype):
        return sums.setdefault(terms.shape, torch.zeros(terms.shape[-1])).add_(rows(terms).sum(0)).clone()

    return rmsnorm(total=total)


def one_buffer():
    buffers = {}
    return rmsnorm(finish=lambda found, *_: (buffers.setdefault(found[0].shape, found[0]).copy_(found[0]), *found[1:]))


def remembering_the_weight():
    """Keyed by the version, as is right for inference."""
    known = {}

    def load(x):
        is_weight = x.shape == (48, 80)
        return known.setdefault((id(x), x._version), (x, x.float().clone()))[1] if is_weight else x.float()

    return TRAINABLE["linear"](load=load)


def racing():
    """Loses one thread's update, now and then, and only where there are rows enough for threads."""
    calls = itertools.count()

    def total(terms, dtype):
        is_lost = terms.shape == (96, 200) and next(calls) == 8
        return rows(terms)[48 * is_lost :].sum(0)

    return rmsnorm(total=total)


def only_if_all_train(found, ctx, upstream):
    return found if ctx.needs_input_grad[1] else (found[0], ctx.saved_tensors[1].grad.data, None)


def by_a_ratio(logits):
    chances = logits.float().softmax(-1)
    return chances * (1 + 0 * logits.float())


X, WEIGHT = "the gradient of x", "the gradient of weight"

# name: (op, the kernel or its change, the kinds of failure, how the case's name goes on, what it says, the dtypes)
WRONG = {
    "no_backward": ("rmsnorm", lambda: torch.no_grad()(sound_kernels.rmsnorm()), "no_gradient", "", "grad_fn", DTYPES),
    "weight_missing": ("rmsnorm", {"finish": lambda g, *_: (g[0], None, None)}, "no_gradient", "", "weight", DTYPES),
    "strided_upstream": (
        "rmsnorm",
        {"read": lambda g: as_contiguous(g) if 0 not in g.stride() else g.float()},
        NUMERIC,
        "upstream_strided",
        X,
        DTYPES,
    ),
    "stride_0_upstream": (
        "rmsnorm",
        {"read": lambda g: as_contiguous(g) if 0 in g.stride() else g.float()},
        NUMERIC,
        "upstream_expanded",
        X,
        DTYPES,
    ),
    "row_stride_ignored": (
        "rmsnorm",
        {"read": lambda g: as_contiguous(g) if g.stride(-1) == 1 else g.float()},
        NUMERIC,
        "upstream_padded",
        X,
        DTYPES,
    ),
    "any_stride_0_is_a_scalar": (
        "rmsnorm",
        {"read": lambda g: g.float() if g.stride(-1) else g.flatten()[0].float()},
        "value",
        "upstream_row_expanded",
        X,
        DTYPES,
    ),
    "upstream_as_a_scalar": ("cross_entropy", {"read": lambda g: g.flatten()[:1].float()}, "value", "", "", DTYPES),
    "upstream_taken_for_one": ("cross_entropy", {"read": lambda g: torch.ones(g.shape)}, "value", "", "", DTYPES),
    "weight_summed_in_half": ("rmsnorm", {"total": in_its_dtype}, "value", "tall", WEIGHT, HALVES),
    "norm_summed_in_half": ("layernorm", {"total": in_its_dtype}, "value", ("tall", "shape_67"), "gradient of", HALVES),
    "last_rows_not_summed": (
        "rmsnorm",
        {"total": lambda t, _: rows(t)[:128].sum(0)},
        "value",
        "odd_row",
        WEIGHT,
        DTYPES,
    ),
    "rounded_before_p_minus_1": (
        "cross_entropy",
        {"chances": lambda logits: logits.float().softmax(-1).to(logits.dtype)},
        "value",
        "confident",
        "logits",
        HALVES,
    ),
    "upstream_overwritten": ("rmsnorm", {"finish": into_the_upstream}, "mutation", "", "upstream gradient", DTYPES),
    "saved_input_overwritten": ("rmsnorm", {"finish": into_a_saved(0)}, "mutation", "", "argument x", DTYPES),
    "saved_factor_overwritten": ("rmsnorm", {"finish": into_a_saved(2)}, "state", "repeated", "second back", DTYPES),
    "saved_output_overwritten": (
        "softmax",
        {"finish": into_a_saved(0)},
        "mutation",
        "",
        "own output",
        DTYPES,
    ),
    "saved_in_a_global": ("rmsnorm", kept_in_a_global, "state", "repeated", X, DTYPES),
    "sums_never_cleared": ("rmsnorm", accumulating, "value", "upstream_ones", WEIGHT, DTYPES),
    "gradient_buffer_reused": ("rmsnorm", one_buffer, "reused_output", "repeated", "later backward", DTYPES),
    "a_rare_race": ("rmsnorm", racing, "state", "repeated_timed", WEIGHT, DTYPES),
    "second_output_dropped": ("add_rmsnorm", {"merge": lambda dx, through: dx}, "value", "", X, DTYPES),
    "unused_output_crashes": ("add_rmsnorm", {"materialise": False}, "exception", "only_output", "backward", DTYPES),
    "frozen_weight_crashes": ("rmsnorm", {"finish": only_if_all_train}, "exception", "frozen_weight", "back", DTYPES),
    "nan_from_masked_logits": ("cross_entropy", {"chances": by_a_ratio}, "non_finite", "minus_inf", "", DTYPES),
    "nan_from_zero_weights": (
        "softmax",
        {"slope": lambda y, g: y * (g * y / y - (y * g).sum(-1, True))},
        "non_finite",
        ("large", "huge"),
        X,
        DTYPES,
    ),
    "ignored_rows_train": ("cross_entropy", {"hide": lambda slope, *_: slope}, "value", "", "logits", DTYPES),
    "mean_term_dropped": ("layernorm", {"centre": lambda x: x}, "value", "", X, DTYPES),
    "weight_and_bias_swapped": ("layernorm", {"order": reversed}, "value", "", WEIGHT, DTYPES),
    "mean_over_a_padded_block": (
        "rmsnorm",
        {"mean": lambda x: x.sum(-1, True) / (x.shape[-1] + -x.shape[-1] % 8)},
        "value",
        "far_from_zero_4",
        X,
        DTYPES,
    ),
    "sigmoid_slope_for_silu": ("swiglu", {"slope": torch.sigmoid}, "value", "", "gate", DTYPES),
    "slope_overflows": (
        "swiglu",
        {"slope": lambda x: x.sigmoid() + x * (-x).exp() * x.sigmoid() ** 2},
        "non_finite",
        "very_negative",
        "gate",
        DTYPES,
    ),
    "turned_the_same_way": ("rope", {"sign": 1}, "value", "", X, DTYPES),
    "one_head_of_each_group": ("attention", {"fold": lambda x: x[:, :, 0]}, "value", "grouped", "of k", DTYPES),
    "hidden_keys_get_a_gradient": ("attention", {"scaled": leaking}, "value", "", "of k", DTYPES),
    "weight_remembered": ("linear", remembering_the_weight, "state", "repeated", "updated in place", DTYPES),
    "hidden_tf32": ("linear", {"load": lambda x: narrow(x, 10)}, "value", "", X, F32),
    "gradient_truncated": ("rmsnorm", {"store": truncated}, "rounding", "odd_row_scales", X, HALVES),
}


def blocks_rounded(terms, dtype):
    return sum((block.sum(0).to(dtype).float() for block in rows(terms).split(32)), torch.zeros(terms.shape[-1]))


def as_llama(x, weight, eps):
    return weight * (x.float() * (x.float().square().mean(-1, True) + eps).rsqrt()).to(x.dtype)


def registered():
    """A custom op, which saves only its arguments."""

    @torch.library.custom_op("kexp_tests::rmsnorm", mutates_args=())
    def op(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return sound_kernels.rmsnorm()(x, weight, eps)

    def setup(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.eps = inputs[2]

    def backward(ctx, upstream):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in ctx.saved_tensors]
            return *torch.autograd.grad(rmsnorm()(*leaves, ctx.eps), leaves, upstream), None

    op.register_autograd(backward, setup_context=setup)
    return op


def only_what_is_needed(found, ctx, upstream):
    return tuple(each if needed else None for each, needed in zip(found, ctx.needs_input_grad, strict=True))


CORRECT = {op: (op, {}) for op in TRAINABLE} | {
    "rows_summed_in_order": (
        "layernorm",
        {"total": lambda t, _: in_order(rows(t).T)[:, 0] if t.numel() else rows(t).sum(0)},
    ),
    "blocks_rounded": ("rmsnorm", {"total": blocks_rounded}),
    "only_what_is_needed": ("rmsnorm", {"finish": only_what_is_needed}),
    "by_autograd_as_llama": ("rmsnorm", lambda: as_llama),
    "a_registered_op": ("rmsnorm", registered),
    "softmax_multiplied_out": ("softmax", {"slope": lambda y, g: y * g - y * in_order(y * g)}),
    "slope_from_the_silu": ("swiglu", {"slope": lambda x: x * x.sigmoid() * (1 - x.sigmoid()) + x.sigmoid()}),
    "chances_by_log_softmax": ("cross_entropy", {"chances": lambda logits: logits.float().log_softmax(-1).exp()}),
    "scaled_before_rounding": (
        "attention",
        {"scaled": lambda slopes, scale, dtype: (slopes * scale).to(dtype).float()},
    ),
    "gelu_by_autograd": ("gelu", sound_kernels.gelu),
}
QUICK = ("rmsnorm", "weight_missing", "strided_upstream", "upstream_overwritten", "saved_in_a_global")


def cases(table, dtypes):
    return [
        pytest.param(name, dtype, marks=[] if name in QUICK and dtype == "float32" else pytest.mark.full)
        for name, entry in table.items()
        for dtype in dtypes(entry)
    ]


def made(op, change):
    return TRAINABLE[op](**change) if isinstance(change, dict) else change()


@pytest.mark.parametrize(("name", "dtype"), cases(CORRECT, lambda entry: DTYPES))
def test_a_correct_backward_kernel_is_accepted(name, dtype):
    trial = validator(CORRECT[name][0], dtype).validate(made(*CORRECT[name]))
    assert (trial.status, trial.not_covered) == ("valid", ()), trial.reason


@pytest.mark.parametrize(("name", "dtype"), cases(WRONG, lambda entry: entry[-1]))
def test_a_wrong_backward_kernel_is_rejected_for_the_right_reason(name, dtype):
    op, change, kinds, case, text, _ = WRONG[name]
    trial = validator(op, dtype).validate(made(op, change))
    assert trial.status == "wrong", trial.reason
    assert trial.failure.kind in ([kinds] if isinstance(kinds, str) else kinds), trial.reason
    assert trial.failure.case.upstream and trial.failure.case.name.removeprefix("gradient_").startswith(case), (
        trial.reason
    )
    assert text in trial.failure.message


@pytest.mark.full
def test_offsets_that_wrap_in_backward_are_found(monkeypatch):
    monkeypatch.setattr(oversize, "ELEMENTS", limit := 2**16)

    def wrapped(g):
        return g.flatten()[torch.arange(g.numel()) % limit].view(g.shape).float()

    check = functools.partial(validator("rmsnorm", "float32", "full").validate, only="gradient_over_2_31_elements")
    assert check(rmsnorm()).status == "valid"
    assert "with its rows repeated" in check(rmsnorm(read=wrapped)).failure.message


def test_a_kernel_that_declines_to_train_is_not_covered():
    trial = validator("rmsnorm", "float32").validate(
        lambda x, *rest: NotImplemented if x.requires_grad else as_llama(x, *rest)
    )
    assert (trial.status, trial.reason) == ("not_covered", "it declines the timed shape, 96x200, with gradients on")
