"""Correct autograd functions whose steps are keyword arguments, so that a test can change one and keep the rest."""

import dataclasses
import functools

import torch

from kexp import devices
from kexp.bench.validate import Validator
from kexp.records import DeviceSpec
from tests.bench import sound_kernels


@functools.cache
def validator(op, dtype, level="quick"):
    """Without the forward cases, each of which a gradient's case repeats."""
    workload = sound_kernels.validator(op, dtype, level).workload
    found = Validator(dataclasses.replace(workload, backward=True), devices.make(DeviceSpec()))
    found.cases = [case for case in found.cases if case.upstream]
    return found


def function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Kernel", (torch.autograd.Function,), methods).apply


def rows(x):
    return x.reshape(-1, x.shape[-1])


def keep(value, *context):
    return value


def widen(x):
    return x.float()


def over_rows(terms, dtype):
    return rows(terms).sum(0)


def rmsnorm(
    read=widen,
    total=over_rows,
    save=keep,
    restore=keep,
    mean=lambda x: x.mean(-1, True),
    store=torch.Tensor.to,
    finish=keep,
):
    def forward(ctx, x, weight, eps):
        factor = (x.float().square().mean(-1, True) + eps).rsqrt()
        ctx.save_for_backward(x, weight, save(factor, x))
        return (x * factor * weight).to(x.dtype)

    def backward(ctx, upstream):
        x, weight, factor = ctx.saved_tensors
        g, factor = read(upstream), restore(factor)
        normal = x * factor
        dx = (g * weight - normal * mean(g * weight * normal)) * factor
        return finish((store(dx, x.dtype), total(g * normal, x.dtype).to(weight.dtype), None), ctx, upstream)

    return function(forward, backward)


def layernorm(total=over_rows, centre=lambda x: x - x.mean(-1, True), order=keep):
    def forward(ctx, x, weight, bias, eps):
        centred = x - x.float().mean(-1, True)
        factor = (centred.square().mean(-1, True) + eps).rsqrt()
        ctx.save_for_backward(centred * factor, weight, factor)
        return (centred * factor * weight + bias).to(x.dtype)

    def backward(ctx, upstream):
        (normal, weight, factor), g = ctx.saved_tensors, upstream.float()
        dx = (centre(g * weight) - normal * (g * weight * normal).mean(-1, True)) * factor
        return dx, *order((total(g * normal, upstream.dtype), total(g, upstream.dtype))), None

    return function(forward, backward)


def add_rmsnorm(merge=torch.add, materialise=True):
    def forward(ctx, x, residual, weight, eps):
        ctx.set_materialize_grads(materialise)
        total = x.float() + residual
        factor = (total.square().mean(-1, True) + eps).rsqrt()
        ctx.save_for_backward(total * factor, weight, factor)
        return (total * factor * weight).to(x.dtype), total.to(x.dtype)

    def backward(ctx, upstream, through):
        (normal, weight, factor), g = ctx.saved_tensors, upstream.float()
        dx = merge((g * weight - normal * (g * weight * normal).mean(-1, True)) * factor, through)
        return dx, dx, rows(g * normal).sum(0), None

    return function(forward, backward)


def softmax(slope=lambda y, g: y * (g - (y * g).sum(-1, True)), finish=keep):
    def forward(ctx, x):
        ctx.save_for_backward(y := x.float().softmax(-1).to(x.dtype))
        return y

    return function(forward, lambda ctx, g: finish(slope(ctx.saved_tensors[0].float(), g.float()), ctx, g))


def swiglu(slope=lambda x: x.sigmoid() * (1 + x * (1 - x.sigmoid()))):
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return (gate * gate.float().sigmoid() * up).to(gate.dtype)

    def backward(ctx, upstream):
        gate, up, g = map(widen, (*ctx.saved_tensors, upstream))
        return g * up * slope(gate), g * gate * gate.sigmoid()

    return function(forward, backward)


def cross_entropy(read=widen, chances=lambda logits: logits.float().softmax(-1), hide=torch.masked_fill):
    def forward(ctx, logits, target, ignore_index):
        ctx.save_for_backward(logits, target.clamp(min=0)[..., None], (target == ignore_index)[..., None])
        return sound_kernels.cross_entropy()(logits, target, ignore_index)

    def backward(ctx, upstream):
        logits, target, ignored = ctx.saved_tensors
        slope = chances(logits).float().scatter_add(-1, target, -torch.ones(target.shape))
        return hide(slope * read(upstream)[..., None], ignored, 0), None, None

    return function(forward, backward)


def rope(sign=-1):
    def forward(ctx, x, cos, sin):
        ctx.save_for_backward(cos, sin)
        return sound_kernels.rope()(x, cos, sin)

    def backward(ctx, upstream):
        cos, sin = ctx.saved_tensors
        return sound_kernels.rope()(upstream, cos, sign * sin), None, None

    return function(forward, backward)


def linear(load=widen):
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return sound_kernels.linear()(x, weight, bias)

    def backward(ctx, upstream):
        x, weight, g = map(load, (*ctx.saved_tensors, upstream))
        return g @ weight, rows(g).T @ rows(x), rows(g).sum(0) if ctx.needs_input_grad[2] else None

    return function(forward, backward)


def attention(fold=lambda each: each.sum(2), scaled=lambda slopes, scale, dtype: slopes.to(dtype).float() * scale):
    """As FlashAttention: weights are recomputed and rounded, and the softmax's sum comes from the rounded output."""

    def forward(ctx, q, k, v, mask, is_causal, scale):
        out = sound_kernels.attention()(q, k, v, mask, is_causal, scale)
        ctx.save_for_backward(q, k, v, mask, out)
        ctx.is_causal, ctx.scale = is_causal, scale or q.shape[-1] ** -0.5
        return out

    def backward(ctx, upstream):
        q, k, v, mask, out = ctx.saved_tensors
        group, g = q.shape[1] // k.shape[1], upstream.float()
        keys, values = (each.float().repeat_interleave(group, 1) for each in (k, v))
        scores = q.float() @ keys.mT * ctx.scale
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if ctx.is_causal else mask
        if mask is not None:
            scores += torch.where(mask, 0, -torch.inf) if mask.dtype is torch.bool else mask
        weights = scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, True), 0)
        slopes = scaled(weights * (g @ values.mT - (g * out).sum(-1, True)), ctx.scale, q.dtype)
        shared = (slopes.mT @ q.float(), weights.to(q.dtype).float().mT @ g)
        return slopes @ keys, *(fold(each.unflatten(1, (-1, group))) for each in shared), None, None, None

    return function(forward, backward)


TRAINABLE = {
    each.__name__: each
    for each in (rmsnorm, layernorm, add_rmsnorm, softmax, swiglu, cross_entropy, rope, linear, attention)
}
