"""Correct kernels whose steps are keyword arguments, so that a test can change one and keep the rest."""

import functools
import math

import torch

from kexp import devices
from kexp.bench.validate import Validator
from kexp.records import DeviceSpec, OpSpec, Workload

ATTENTION = {"is_causal": False, "scale": None, "mask_kind": None, "keys": None, "group": 1}
OPS = {
    "layernorm": ((96, 200), {"eps": 1e-5}),
    "rmsnorm": ((96, 200), {"eps": 1e-5}),
    "add_rmsnorm": ((96, 200), {"eps": 1e-5}),
    "softmax": ((24, 2000), {}),
    "gelu": ((96, 200), {}),
    "swiglu": ((96, 200), {}),
    "sum": ((96, 200), {}),
    "cross_entropy": ((96, 200), {"ignore_index": -100, "ignored_share": 0.1}),
    "rope": ((1, 2, 16, 32), {}),
    "linear": ((64, 48, 80), {"has_bias": True}),
    "attention": ((1, 2, 32, 16), ATTENTION),
}


@functools.cache
def validator(op, dtype, level="quick"):
    shape, options = OPS[op]
    return Validator(Workload(OpSpec(op, options), shape, dtype, level), devices.make(DeviceSpec()))


def layernorm(
    mean=lambda x: x.mean(-1, keepdim=True),
    variance=lambda x, mean: (x - mean).square().mean(-1, keepdim=True),
    affine=lambda y, weight, bias: y * weight + bias,
):
    def kernel(x, weight, bias, eps):
        wide = x.float()
        centre = mean(wide)
        return affine((wide - centre) * (variance(wide, centre) + eps).rsqrt(), weight, bias).to(x.dtype)

    return kernel


def rmsnorm(
    load=lambda x: x.float(),
    squares=lambda x: x.square().mean(-1, keepdim=True),
    factor=lambda squares, eps: (squares + eps).rsqrt(),
    gain=lambda weight: weight.float(),
    store=lambda y, x: y.to(x.dtype),
):
    def kernel(x, weight, eps):
        wide = load(x)
        return store(wide * factor(squares(wide), eps) * gain(weight), x)

    return kernel


def add_rmsnorm(add=torch.add, results=lambda out, total, residual: (out, total)):
    def kernel(x, residual, weight, eps):
        total = add(residual, x)
        return results(rmsnorm()(total, weight, eps), total, residual)

    return kernel


def softmax(peak=lambda x: x.amax(-1, keepdim=True), total=lambda e: e.sum(-1, keepdim=True), store=lambda y: y):
    def kernel(x):
        weights = (x.float() - peak(x.float())).exp()
        return store(weights / total(weights)).to(x.dtype)

    return kernel


def gelu(cdf=lambda x: (1 + torch.erf(x * 0.5**0.5)) / 2):
    return lambda x: (x.float() * cdf(x.float())).to(x.dtype)


def swiglu(sigmoid=torch.sigmoid, load=lambda up: up):
    return lambda gate, up: (gate.float() * sigmoid(gate.float()) * load(up)).to(gate.dtype)


def row_sum(total=lambda x: x.float().sum(-1)):
    return lambda x: total(x).to(x.dtype)


def cross_entropy(ignored=lambda target, index: target == index, store=lambda loss, ignored: loss):
    def kernel(logits, target, ignore_index):
        skip = ignored(target, ignore_index)
        picked = logits.float().log_softmax(-1).gather(-1, target.clamp(min=0)[..., None])[..., 0]
        return store((-picked).masked_fill(skip, 0), skip).to(logits.dtype)

    return kernel


def rope(turn=lambda x: torch.cat((-x.chunk(2, -1)[1], x.chunk(2, -1)[0]), -1), table=lambda table: table):
    return lambda x, cos, sin: (x.float() * table(cos) + turn(x.float()) * table(sin)).to(x.dtype)


def linear(load=lambda x: x.float(), packed=lambda weight: weight.float()):
    return lambda x, weight, bias: (load(x) @ packed(weight).T + (0 if bias is None else bias)).to(x.dtype)


def attention(
    diagonal=lambda queries, keys: 0,
    nothing=0.0,
    factor=lambda scale, size: scale or size**-0.5,
    weigh=lambda scores: scores.softmax(-1),
):
    def kernel(q, k, v, mask, is_causal, scale):
        k, v = (each.float().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        scores = q.float() @ k.mT * factor(scale, q.shape[-1])
        if is_causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal(*scores.shape[-2:]))
        if mask is not None:
            scores += torch.where(mask, 0, -math.inf) if mask.dtype is torch.bool else mask
        return (weigh(scores).masked_fill((scores == -math.inf).all(-1, keepdim=True), nothing) @ v).to(q.dtype)

    return kernel


SOUND = {
    "layernorm": layernorm,
    "rmsnorm": rmsnorm,
    "add_rmsnorm": add_rmsnorm,
    "softmax": softmax,
    "gelu": gelu,
    "swiglu": swiglu,
    "sum": row_sum,
    "cross_entropy": cross_entropy,
    "rope": rope,
    "linear": linear,
    "attention": attention,
}
