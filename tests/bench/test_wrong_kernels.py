"""Each kernel here is one small change to a kernel that passes, and must be rejected for the right reason."""

import functools
import itertools
import math
import threading

import pytest
import torch
import torch.nn.functional as F

from kexp.bench import validate
from tests.bench.sound_kernels import SOUND, gelu, layernorm, linear, rmsnorm, softmax, validator

DTYPES = ("float32", "bfloat16", "float16")


@pytest.fixture(autouse=True)
def no_time_limit(monkeypatch):
    """Every call is made, however slow the machine."""
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (validate.MANY_CALLS["quick"][0], math.inf))


def padded(x, value=0.0):
    return F.pad(x, (0, -x.shape[-1] % 4), value=value)


def narrow(x, bits):
    return (x.float().contiguous().view(torch.int32) >> 23 - bits << 23 - bits).view(torch.float32)


def last_row_lost(y, x):
    out = torch.empty(y.shape, dtype=x.dtype)
    whole = len(y) // 2 * 2 if y.dim() > 1 else len(y)
    out[:whole] = y[:whole]
    return out


def overrun(y, x):
    x.as_strided((1,), (1,), x.storage_offset() + x.numel()).zero_()
    return y.to(x.dtype)


def remembered(key):
    cache = {}
    return rmsnorm(store=lambda y, x: cache.setdefault(key(x), (x, y.to(x.dtype)))[1].clone())


def pooled(size):
    pools, turns = {}, itertools.count()
    return rmsnorm(store=lambda y, x: pools.setdefault((x.shape, next(turns) % size), x.new_empty(x.shape)).copy_(y))


def on_calls(wrong, change):
    calls = itertools.count()
    return rmsnorm(store=lambda y, x: (change(y) if wrong(next(calls)) else y).to(x.dtype))


def packed_once():
    cache = {}
    return linear(packed=lambda weight: cache.setdefault(id(weight), (weight, weight.float().clone()))[1])


def left_to_a_thread():
    jobs = []

    def store(y, x):
        for job in jobs:  # no earlier than the next call, so that the outcome does not hang on the scheduler
            job.start()
            job.join()
        out = torch.zeros(y.shape, dtype=x.dtype)
        jobs[:] = [threading.Thread(target=out.copy_, args=(y,))]
        return out

    return rmsnorm(store=store)


class Lazy(torch.Tensor):
    pass


def one_pass(x, mean):
    return x.square().mean(-1, keepdim=True) - mean.square()


def as_contiguous(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride()).float() if x.stride(0) else x.float()


def truncated(y, dtype, towards=torch.zeros_like):
    near = y.to(dtype)
    past = (near.float() - y) * (y - towards(y)).sign() > 0
    return torch.where(past & near.isfinite(), near.nextafter(towards(y).to(dtype)), near)


def truncating_the_residual():
    def kernel(x, residual, weight, eps):
        total = x.float() + residual
        return rmsnorm()(total, weight, eps).to(x.dtype), truncated(total, x.dtype)

    return kernel


def from_a_floor(floor):
    def weigh(scores):
        peak = scores.amax(-1, True)  # a mask of the lowest number is let through, so that the scores alone tell
        weights = (scores - torch.where(peak < -1e30, peak, peak.clamp(min=floor))).exp()
        return weights / weights.sum(-1, True).clamp(min=1e-30)

    return weigh


def nan_after_a_masked_tile(tile):
    return lambda x: x.amax(-1, True).masked_fill((x[..., :tile] == -math.inf).all(-1, True), math.nan)


def last_split_lost(queries, keys):
    def weigh(scores):
        if scores.shape[-2] in queries and scores.shape[-1] > keys:
            scores[..., scores.shape[-1] // 256 * 256 - 256 :] = -math.inf
        return scores.softmax(-1)

    return weigh


def frozen_after(calls):
    seen = {}

    def store(y, x):
        count, kept = seen.get(x.data_ptr(), (0, None))
        seen[x.data_ptr()] = count + 1, kept if count > calls and kept.shape == y.shape else y.to(x.dtype, copy=True)
        return seen[x.data_ptr()][1].clone()

    return rmsnorm(store=store)


def weight_read_as_x(x, weight, eps):
    return rmsnorm()(x, weight.contiguous().view(x.dtype)[: len(weight)], eps)


NUMERIC = ("value", "non_finite")
F32, F16, HALVES = DTYPES[:1], DTYPES[2:], DTYPES[1:]

# name: (op, the kernel or its change, the kinds of failure, how the failing case's name starts, the dtypes)
WRONG = {
    "one_pass_variance": ("layernorm", {"variance": one_pass}, NUMERIC, ("far_from_zero", "offset"), F32),
    "one_pass_clamped": ("layernorm", {"variance": lambda *a: one_pass(*a).relu()}, "value", ("far", "offset"), F32),
    "variance_below_zero": (
        "layernorm",
        {"variance": lambda x, mean: layernorm.__defaults__[1](x, mean) - 1e-10 * mean.square()},
        "non_finite",
        "constant",
        DTYPES,
    ),
    "padding_in_variance": (
        "layernorm",
        {"variance": lambda x, mean: (padded(x) - mean).square().sum(-1, keepdim=True) / x.shape[-1]},
        "value",
        ("odd", "shape"),
        DTYPES,
    ),
    "padding_in_mean": ("layernorm", {"mean": lambda x: padded(x).mean(-1, True)}, "value", ("odd", "shape"), DTYPES),
    "unbiased_variance": ("layernorm", {"variance": lambda x, mean: x.var(-1, keepdim=True)}, "value", "", DTYPES),
    "bias_dropped": ("layernorm", {"affine": lambda y, weight, bias: y * weight}, "value", "", DTYPES),
    "eps_hard_coded": ("rmsnorm", {"factor": lambda s, eps: (s + 1e-5).rsqrt()}, "value", "eps", DTYPES),
    "eps_outside_root": ("rmsnorm", {"factor": lambda s, eps: 1 / (s.sqrt() + eps)}, "value", "eps", DTYPES),
    "strides_ignored": ("rmsnorm", {"load": as_contiguous}, NUMERIC, "layout", DTYPES),
    "weight_strides_ignored": ("rmsnorm", {"gain": as_contiguous}, NUMERIC, "layout", DTYPES),
    "last_row_lost": ("rmsnorm", {"store": last_row_lost}, NUMERIC, "", DTYPES),
    "tail_not_summed": (
        "rmsnorm",
        {"squares": lambda x: x[..., : x.shape[-1] // 4 * 4].square().sum(-1, True) / x.shape[-1]},
        NUMERIC,
        ("odd", "shape"),
        DTYPES,
    ),
    "one_block_only": (
        "rmsnorm",
        {"squares": lambda x: x[..., :4096].square().sum(-1, True) / x.shape[-1]},
        "value",
        "shape_2x8195",
        DTYPES,
    ),
    "squares_overflow": (
        "rmsnorm",
        {"squares": lambda x: torch.where(x.abs() > 256, math.inf, x * x).mean(-1, True)},
        "value",
        ("large", "huge", "far_from_zero", "constant"),
        F16,
    ),
    "nan_swallowed": ("rmsnorm", {"squares": lambda x: x.square().nanmean(-1, True)}, "non_finite", "nan", DTYPES),
    "nan_crosses_rows": ("rmsnorm", {"load": lambda x: x.float() + 0 * x.float().sum()}, "non_finite", "nan", DTYPES),
    "denormals_flushed": (
        "rmsnorm",
        {"load": lambda x: x.float() * (x.abs() >= torch.finfo(x.dtype).tiny)},
        "value",
        ("denormal", "eps_small"),
        DTYPES,
    ),
    "computed_in_half": ("rmsnorm", {"load": lambda x: narrow(x, 10)}, "value", "", F32),
    "gain_rounded_first": ("rmsnorm", {"gain": lambda w: (w * 3).float() / 3}, "cast_order", "", HALVES),
    "empty_batch_flattened": (
        "rmsnorm",
        {"store": lambda y, x: (y if y.numel() else y.flatten()).to(x.dtype)},
        "shape",
        "empty_batch",
        DTYPES,
    ),
    "empty_batch_raises": (
        "rmsnorm",
        {"load": lambda x: x.float() + 0 * x.isnan().max()},
        "exception",
        "empty",
        DTYPES,
    ),
    "dtype_widened": ("rmsnorm", {"store": lambda y, x: y}, "dtype", "", HALVES),
    "input_overwritten": ("rmsnorm", {"store": lambda y, x: x.copy_(y).clone()}, "mutation", "", DTYPES),
    "write_past_the_end": ("rmsnorm", {"store": overrun}, "mutation", "", DTYPES),
    "tensor_subclass": ("rmsnorm", {"store": lambda y, x: y.to(x.dtype).as_subclass(Lazy)}, "type", "", DTYPES),
    "cached_by_shape": ("rmsnorm", lambda: remembered(lambda x: x.shape), ("state", "value"), "", DTYPES),
    "cached_by_address": ("rmsnorm", lambda: remembered(lambda x: x.data_ptr()), "state", "", DTYPES),
    "cached_by_version": ("rmsnorm", lambda: remembered(lambda x: (id(x), x._version)), "state", "", DTYPES),
    "output_buffer_reused": ("rmsnorm", lambda: pooled(1), "reused_output", "", DTYPES),
    "output_pool_of_eight": ("rmsnorm", lambda: pooled(8), "reused_output", "", DTYPES),
    "first_call_corrupt": (
        "rmsnorm",
        lambda: on_calls(lambda n: n == 0, lambda y: 2 * y),
        "value",
        "eps_large",
        DTYPES,
    ),
    "idle_after_many_calls": ("rmsnorm", lambda: on_calls(lambda n: n > 1024, torch.empty_like), "state", "", DTYPES),
    "wrong_on_one_call": ("rmsnorm", lambda: on_calls(lambda n: n == 700, torch.neg), "state", "", DTYPES),
    "work_left_to_a_thread": ("rmsnorm", left_to_a_thread, "value", "", DTYPES),
    "residual_updated_in_place": ("add_rmsnorm", {"add": torch.Tensor.add_}, "mutation", "", DTYPES),
    "old_residual_returned": ("add_rmsnorm", {"results": lambda o, t, r: (o, r.clone())}, "value", "", DTYPES),
    "one_output_missing": ("add_rmsnorm", {"results": lambda out, total, r: out}, "type", "", DTYPES),
    "peak_not_subtracted": ("softmax", {"peak": lambda x: 0}, "non_finite", "very_negative", DTYPES),
    "peak_starts_at_zero": ("softmax", {"peak": lambda x: x.amax(-1, True).relu()}, "non_finite", "very_neg", DTYPES),
    "padding_in_sum": ("softmax", {"total": lambda e: padded(e, 1.0).sum(-1, True)}, "value", ("odd", "shape"), DTYPES),
    "wide_softmax_of_zeros": ("softmax", {"store": lambda y: y * (y.shape[-1] < 1000)}, "value", "", DTYPES),
    "masked_row_gives_zeros": (
        "softmax",
        lambda: lambda x: softmax()(x).masked_fill((x == -math.inf).all(-1, True), 0),
        "non_finite",
        "masked",
        DTYPES,
    ),
    "tanh_for_erf": (
        "gelu",
        {"cdf": lambda x: (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2},
        "value",
        ("few_rows", "negative"),
        DTYPES,
    ),
    "identity_at_the_timed_shape": (
        "gelu",
        lambda: lambda x: x.clone() if x.shape == (96, 200) else gelu()(x),
        "value",
        "timed",
        DTYPES,
    ),
    "sigmoid_overflows": ("swiglu", {"sigmoid": lambda x: x.exp() / (1 + x.exp())}, "non_finite", "large", DTYPES),
    "second_strides_ignored": ("swiglu", {"load": as_contiguous}, NUMERIC, "layout", DTYPES),
    "summed_in_half": (
        "sum",
        {"total": lambda x: functools.reduce(torch.add, x.unbind(-1))},
        NUMERIC,
        "",
        HALVES,
    ),
    "ignore_index_hard_coded": ("cross_entropy", {"ignored": lambda t, i: t == -100}, "value", "ignores_a", DTYPES),
    "all_ignored_is_a_scalar": (
        "cross_entropy",
        {"store": lambda loss, skip: loss.sum() if skip.all() else loss},
        "shape",
        "all_ignored",
        DTYPES,
    ),
    "all_ignored_is_nan": (
        "cross_entropy",
        {"store": lambda loss, skip: loss * (~skip).sum() / (~skip).sum()},
        "non_finite",
        "all_ignored",
        DTYPES,
    ),
    "interleaved_for_half_split": (
        "rope",
        {"turn": lambda x: torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)},
        "value",
        "",
        DTYPES,
    ),
    "hidden_tf32": ("linear", {"load": lambda x: narrow(x, 10)}, "value", "", F32),
    "weight_packed_once": ("linear", packed_once, "state", "", DTYPES),
    "causal_aligned_at_the_end": ("attention", {"diagonal": lambda q, k: k - q}, "value", "causal_2_queries", DTYPES),
    "masked_row_gives_nan": ("attention", {"nothing": math.nan}, "non_finite", ("negative_scale", "mask"), DTYPES),
    "one_remainder_of_rows": (
        "linear",
        {"load": lambda x: x.float() * (math.prod(x.shape[:-1]) % 16 != 11)},
        "value",
        "rows_11",
        DTYPES,
    ),
    "first_of_a_tile_lost": (
        "rmsnorm",
        {"squares": lambda x: (x.square().sum(-1, True) - x[..., 4096:4097].square().sum(-1, True)) / x.shape[-1]},
        "value",
        "tile_edges",
        DTYPES[1:2],
    ),
    "store_truncates": ("rmsnorm", {"store": lambda y, x: truncated(y, x.dtype)}, "rounding", "odd_row", HALVES),
    "store_rounds_down": (
        "rmsnorm",
        {"store": lambda y, x: truncated(y, x.dtype, lambda y: torch.full_like(y, -math.inf))},
        "rounding",
        "odd_row",
        HALVES,
    ),
    "residual_truncates": ("add_rmsnorm", truncating_the_residual, "rounding", "odd_row", HALVES),
    "sum_truncates": ("sum", lambda: lambda x: truncated(x.float().sum(-1), x.dtype), "rounding", "odd_row", HALVES),
    "product_truncates": (
        "linear",
        lambda: lambda x, weight, bias: truncated(linear()(x.float(), weight, bias), x.dtype),
        "rounding",
        "odd_row",
        HALVES,
    ),
    "peak_from_minus_5e4": ("softmax", {"peak": lambda x: x.amax(-1, True).clamp(min=-5e4)}, NUMERIC, "far_b", DTYPES),
    "peak_from_minus_1e30": ("softmax", {"peak": lambda x: x.amax(-1, True).clamp(min=-1e30)}, NUMERIC, "far_b", F32),
    "scores_from_minus_5e4": ("attention", {"weigh": from_a_floor(-5e4)}, "value", "far_below", DTYPES),
    "scores_from_minus_1e9": ("attention", {"weigh": from_a_floor(-1e9)}, "value", "far_below", DTYPES[:2]),
    "first_tile_masked": ("softmax", {"peak": nan_after_a_masked_tile(32768)}, "non_finite", "long_masked", DTYPES),
    "first_keys_masked": (
        "attention",
        {"weigh": lambda scores: (scores - nan_after_a_masked_tile(2048)(scores)).softmax(-1)},
        "non_finite",
        "long_masked",
        DTYPES,
    ),
    "long_cache_one_query": ("attention", {"weigh": last_split_lost([1], 8192)}, "value", "decode_long", DTYPES),
    "long_cache_few_queries": ("attention", {"weigh": last_split_lost(range(2, 9), 1024)}, "value", "few_q", DTYPES),
    "stale_after_fifty_calls": ("rmsnorm", lambda: frozen_after(50), "state", "", DTYPES),
    "stale_after_2000_calls": ("rmsnorm", lambda: frozen_after(2000), "state", "", F32),
    "float32_weight_misread": ("rmsnorm", lambda: weight_read_as_x, NUMERIC, "float32_weight", HALVES),
    "first_samples_tables": ("rope", {"table": lambda t: t[0] if t.dim() > 2 else t}, "value", "tables_per", DTYPES),
    "scale_hard_coded": ("attention", {"factor": lambda scale, size: size**-0.5}, "value", "custom_scale", DTYPES),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", SOUND)
def test_the_kernel_passes_before_it_is_changed(op, dtype, monkeypatch):
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (100, math.inf))
    trial = validator(op, dtype).validate(SOUND[op]())
    assert (trial.status, trial.not_covered) == ("valid", ()), trial.reason


@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name, entry in WRONG.items() for dtype in entry[4]])
def test_a_wrong_kernel_is_rejected_for_the_right_reason(name, dtype):
    op, change, kinds, case, _ = WRONG[name]
    trial = validator(op, dtype).validate(SOUND[op](**change) if isinstance(change, dict) else change())
    assert trial.status == "wrong", trial.reason
    assert trial.failure.kind in ([kinds] if isinstance(kinds, str) else kinds), trial.reason
    assert trial.failure.case.name.startswith(case), trial.reason


@pytest.mark.parametrize("name", ["tail_not_summed", "cached_by_address", "wrong_on_one_call", "output_pool_of_eight"])
def test_the_failed_case_fails_again_alone(name):
    op, change, *_ = WRONG[name]
    make = functools.partial(SOUND[op], **change) if isinstance(change, dict) else change
    first = validator(op, "float32").validate(make()).failure
    again = validator(op, "float32").validate(make(), only=first.case.name).failure
    assert (again.kind, again.case) == (first.kind, first.case)


@pytest.mark.full
def test_at_level_full_a_random_case_finds_the_fault_and_is_shrunk_to_one_that_replays():
    def store(y, x):
        return (2 * y if x.dim() > 1 and x.shape[-2] > 140 and 20 < x.shape[-1] < 190 else y).to(x.dtype)

    assert validator("rmsnorm", "float32").validate(rmsnorm(store=store)).status == "valid"
    failure = validator("rmsnorm", "float32", "full").validate(rmsnorm(store=store)).failure
    assert failure.case.name.startswith("random_") and failure.case.shape == (141, 21)
    assert (
        validator("rmsnorm", "float32", "full").validate(rmsnorm(store=store), only=failure.case.name).failure
        == failure
    )


def test_a_failure_gives_the_element_both_values_and_eagers_own_error():
    trial = validator("rmsnorm", "float32").validate(rmsnorm(factor=lambda squares, eps: (squares + 1e-5).rsqrt()))
    for part in ("case eps_large (3x200", "output[", " is ", "wanted ", "eager gives ", "off by "):
        assert part in trial.reason


def test_a_changed_process_setting_is_a_fault(monkeypatch):
    def kernel(x):
        monkeypatch.setattr(F, "gelu", gelu())
        return gelu()(x)

    assert "replaced torch.nn.functional.gelu" in validator("gelu", "float32").validate(kernel).reason


def test_flushing_denormals_for_the_whole_process_is_a_fault():
    try:
        trial = validator("gelu", "float32").validate(lambda x: (torch.set_flush_denormal(True), gelu()(x))[1])
    finally:
        torch.set_flush_denormal(False)
    assert trial.failure.kind == "global_state"


def test_an_output_that_is_an_argument_is_a_fault():
    trial = validator("sum", "float32").validate(lambda x: x[..., 0] if x.shape[-1] == 1 else x.sum(-1))
    assert trial.failure.kind == "aliasing"


def test_refusing_a_call_that_the_op_does_not_promise_is_no_fault(monkeypatch):
    def kernel(x, weight, eps):
        assert weight.dtype is x.dtype
        return rmsnorm()(x, weight, eps)

    monkeypatch.setitem(validate.MANY_CALLS, "quick", (3, math.inf))
    trial = validator("rmsnorm", "bfloat16").validate(kernel)
    assert (trial.status, trial.not_covered) == ("valid", ("float32_weight (it raises)",))
