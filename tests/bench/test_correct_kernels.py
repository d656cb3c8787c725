"""Correct kernels, each with another algorithm or order of summation. The validator must accuse none of them."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kexp import devices, ops
from kexp.bench import mutants, oversize, validate
from kexp.bench.tolerance import Wrong, answers
from kexp.bench.validate import Validator
from kexp.records import Case, DeviceSpec, OpSpec, Workload
from kexp.workflows.config.defaults import CONF, read_option

BUILT_IN = sorted(path.stem for path in (CONF / "op").glob("*.yaml") if path.stem not in ("file", "fused"))


@functools.cache
def validator(op, dtype):
    options = {key: value for key, value in read_option("op", op).items() if key not in ("name", "shape")}
    shapes = {None: (256, 520), "MxNxK": (64, 48, 160), "BxHxSxD": (1, 2, 40, 32)}
    shapes |= {"NxCx...": (2, 32, 5, 6), "BxMxNxK": (2, 9, 16, 24)}
    shape = shapes[ops.load(OpSpec(op)).axes]
    return Validator(Workload(OpSpec(op, options), shape, dtype), devices.make(DeviceSpec()))


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    """These kernels keep no state, and some are slow."""
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (3, 1.0))


def in_order(x):
    """One float32 accumulator, as in a plain C loop. torch's own cumsum would use float64."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.cumsum(x.numpy(), -1, dtype=np.float32)[..., -1:].copy())


def in_lanes(x, lanes=16):
    return in_order(in_order(F.pad(x, (0, -x.shape[-1] % lanes)).unflatten(-1, (-1, lanes)).mT)[..., 0])


def in_a_tree(x):
    while x.shape[-1] > 1:
        x = F.pad(x, (0, x.shape[-1] % 2))
        x = x[..., ::2] + x[..., 1::2]
    return x


ORDERS = {
    "in_order": in_order,
    "backwards": lambda x: in_order(x.flip(-1)),
    "in_lanes": in_lanes,
    "in_a_tree": in_a_tree,
    "in_float64": lambda x: x.double().sum(-1, keepdim=True).float(),
}


def layernorm(total, x, weight, bias, eps):
    centred = x.float() - total(x.float()) / x.shape[-1]
    return (centred / (total(centred * centred) / x.shape[-1] + eps).sqrt() * weight + bias).to(x.dtype)


def rmsnorm(total, x, weight, eps):
    return (x.float() * (total(x.float().square()) / x.shape[-1] + eps).rsqrt() * weight).to(x.dtype)


def softmax(total, x):
    weights = (x.float() - x.amax(-1, keepdim=True)).exp()
    return (weights * total(weights).reciprocal()).to(x.dtype)


def row_sum(total, x):
    return total(x.float())[..., 0].to(x.dtype, copy=True)


def welford(x, weight, bias, eps):
    count, mean, squares = 0, 0.0, 0.0
    for block in x.float().split(64, -1):
        own, size = block.mean(-1, keepdim=True), block.shape[-1]
        step, count = own - mean, count + size
        squares = squares + (block - own).square().sum(-1, keepdim=True) + step * (step * (size * (1 - size / count)))
        mean = mean + step * (size / count)
    return ((x.float() - mean) * (squares / count + eps).rsqrt() * weight + bias).to(x.dtype)


def scale_and_shift(x, weight, bias, eps):
    mean = x.float().mean(-1, keepdim=True)
    factor = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    return ((x.float() * factor - mean * factor) * weight + bias).to(x.dtype)


def cast_before_the_weight(x, weight, eps):
    return weight * (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def sum_kept_wide(x, residual, weight, eps):
    total = x.float() + residual
    return rmsnorm(in_lanes, total, weight, eps).to(x.dtype), total.to(x.dtype)


def online_softmax(x):
    peak, total = torch.full((*x.shape[:-1], 1), torch.finfo(torch.float32).min), 0.0
    for block in x.float().split(128, -1):
        earlier, peak = peak, torch.maximum(peak, block.amax(-1, keepdim=True))
        total = total * (earlier - peak).exp() + (block - peak).exp().sum(-1, keepdim=True)
    return ((x.float() - peak).exp() / total).to(x.dtype)


def softmax_by_exp2(x):
    weights = ((x.float() - x.amax(-1, keepdim=True)) * math.log2(math.e)).exp2()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


def gelu_by_polynomial(x):
    """Abramowitz and Stegun, 7.1.26."""
    z = x.float().abs() * 0.5**0.5
    t = 1 / (1 + 0.3275911 * z)
    series = functools.reduce(
        lambda total, term: (total + term) * t, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592), 0
    )
    tail = series * (-z * z).exp() / 2
    return (x.float() * torch.where(x < 0, tail, 1 - tail)).to(x.dtype)


def gelu_by_sigmoid(x):
    return (x.float() * torch.sigmoid(2 * 0.7978845608028654 * (x.float() + 0.044715 * x.float() ** 3))).to(x.dtype)


def by_logsumexp(logits, target, ignore_index):
    picked = logits.float().gather(-1, target.clamp(min=0)[..., None])[..., 0]
    peak = logits.float().amax(-1)
    loss = peak + in_order((logits - peak[..., None]).exp())[..., 0].log() - picked
    return loss.masked_fill(target == ignore_index, 0).to(logits.dtype)


def split_k(x, weight, bias):
    parts = (a @ b.T for a, b in zip(x.float().split(32, -1), weight.float().split(32, -1), strict=True))
    return sum(parts, 0 if bias is None else bias.float()).to(x.dtype)


def dot_products_in_order(a, b):
    return in_order(a.float()[..., None, :] * b.float().T)[..., 0].to(a.dtype)


CORRECT = {
    f"{op}_{order}": (op, functools.partial(kernel, total))
    for op, kernel in {"layernorm": layernorm, "rmsnorm": rmsnorm, "softmax": softmax, "sum": row_sum}.items()
    for order, total in ORDERS.items()
} | {
    "welford": ("layernorm", welford),
    "scale_and_shift": ("layernorm", scale_and_shift),
    "cast_before_the_weight": ("rmsnorm", cast_before_the_weight),
    "under_inference_mode": ("rmsnorm", torch.inference_mode()(functools.partial(rmsnorm, in_a_tree))),
    "sum_kept_wide": ("add_rmsnorm", sum_kept_wide),
    "online_softmax": ("softmax", online_softmax),
    "softmax_by_exp2": ("softmax", softmax_by_exp2),
    "gelu_by_erfc": ("gelu", lambda x: (x.float() / 2 * torch.erfc(x.float() * -(0.5**0.5))).to(x.dtype)),
    "gelu_by_polynomial": ("gelu", gelu_by_polynomial),
    "gelu_by_sigmoid": ("gelu_tanh", gelu_by_sigmoid),
    "swiglu_rounded_once": ("swiglu", lambda gate, up: (F.silu(gate.float()) * up).to(gate.dtype)),
    "by_logsumexp": ("cross_entropy", by_logsumexp),
    "split_k": ("linear", split_k),
    "bias_added_after_rounding": ("linear", lambda x, weight, bias: x @ weight.T + (0 if bias is None else bias)),
    "dot_products_in_order": ("matmul", dot_products_in_order),
}


@pytest.mark.parametrize("dtype", ops.DTYPES)
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_kernel_is_accepted(name, dtype):
    op, kernel = CORRECT[name]
    trial = validator(op, dtype).validate(kernel)
    assert (trial.status, trial.not_covered) == ("valid", ()), trial.reason


def in_each_dtype(op):
    """Of the ops on images and batches of matrices, the quick tests take float32 alone."""
    is_slow = ops.load(OpSpec(op)).axes in ("NxCx...", "BxMxNxK")
    return [pytest.param(op, x, marks=[pytest.mark.full] if is_slow and x != "float32" else []) for x in ops.DTYPES]


@pytest.mark.parametrize(("op", "dtype"), [each for op in BUILT_IN for each in in_each_dtype(op)])
def test_eager_passes_and_every_stand_in_fails(op, dtype):
    checker = validator(op, dtype)
    trial = checker.validate(checker.op.baseline)
    assert trial.status == "valid", trial.reason
    assert list(mutants.blind_spots(checker)) == []


@pytest.mark.full
@pytest.mark.parametrize(("op", "dtype"), [("layernorm", "float32"), ("softmax", "bfloat16"), ("gelu", "float16")])
def test_torch_compile_passes(op, dtype):
    checker, rows = validator(op, dtype), [(7, 520), (256, 520)]
    torch.compiler.reset()
    compiled = torch.compile(checker.op.baseline, fullgraph=True, dynamic=False)

    def kernel(x, *rest):
        usual = x.shape in rows and all(each.is_contiguous() for each in (x, *rest) if torch.is_tensor(each))
        return compiled(x, *rest) if usual else NotImplemented

    trial = checker.validate(kernel)
    assert trial.status == "valid", trial.reason


@pytest.mark.parametrize("op", BUILT_IN)
def test_every_op_can_be_repeated_past_the_limit_of_offsets(op, monkeypatch):
    monkeypatch.setattr(oversize, "ELEMENTS", 2**16)
    monkeypatch.setitem(validate.MANY_CALLS, "full", (3, 1.0))
    quick = validator(op, "float32")
    full = Validator(dataclasses.replace(quick.workload, level="full"), quick.device)
    trial = full.validate(full.op.baseline, only="over_2_31_elements")
    assert trial.status == "valid", trial.reason


def test_eagers_failure_in_one_row_excuses_no_other():
    op, x = ops.load(OpSpec("gelu")), torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
    in_one_row = torch.tensor([[1.1], [1], [1], [1]])
    failing = ops.Op(**vars(op) | {"baseline": lambda x: F.gelu(x) * in_one_row})
    (answer,) = answers(failing, Case("any", x.shape), (x,), torch.float32)
    assert answer.check(F.gelu(x) * in_one_row) <= 1
    with pytest.raises(Wrong, match=r"output\[1, "):
        answer.check(F.gelu(x) * in_one_row.roll(1))


def test_either_side_of_the_dtypes_limit_passes_within_the_budget():
    x = torch.tensor([[32752.0, 32752.0], [16384.0, 16384.0]], dtype=torch.float16)
    (answer,) = answers(ops.load(OpSpec("sum")), Case("any", x.shape), (x,), torch.float16)
    assert answer.check(torch.tensor([math.inf, 32768], dtype=torch.float16)) <= 1
    with pytest.raises(Wrong):
        answer.check(torch.tensor([65504, math.inf], dtype=torch.float16))
