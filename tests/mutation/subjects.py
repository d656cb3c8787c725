"""Correct kernels in the style of a GPU's, with tiles, bounds and constants for the mutator to change.

Each is named after its op. An autograd function is validated with its backward pass.
"""

import math

import torch


def store(wide, dtype):
    return wide.to(dtype)


def layernorm(x, weight, bias, eps):
    width, total, squares = x.shape[-1], 0.0, 0.0
    for start in range(0, width, 4096):
        total = total + x[..., start : min(start + 4096, width)].float().sum(-1, keepdim=True)
    centred = x - total / width
    for start in range(0, width, 4096):
        squares = squares + (centred[..., start : start + 4096] ** 2).sum(-1, keepdim=True)
    return store(centred * (1.0 / (squares / width + eps).sqrt()) * weight + bias, x.dtype)


def add_rmsnorm(x, residual, weight, eps):
    total = x.float() + residual
    factor = ((total * total).sum(-1, keepdim=True) / x.shape[-1] + eps) ** -0.5
    return store(total * factor * weight, x.dtype), store(total, x.dtype)


def softmax(x):
    peak, total = torch.full((*x.shape[:-1], 1), -math.inf), 0.0
    for start in range(0, x.shape[-1], 2048):
        tile = x[..., start : start + 2048].float()
        earlier, peak = peak, torch.maximum(peak, tile.amax(-1, keepdim=True))
        shift = torch.where(peak > -math.inf, peak, 0.0)
        total = total * (earlier - shift).exp() + ((tile - shift) * 1.4426950408889634).exp2().sum(-1, keepdim=True)
    return store((x - peak).exp() / total, x.dtype)


def gelu_tanh(x):
    wide = x.float()
    inner = 0.7978845608028654 * (wide + 0.044715 * wide * wide * wide)
    return store(0.5 * wide * (1.0 + inner.clamp(-10.0, 10.0).tanh()), x.dtype)


def rope(x, cos, sin):
    half, wide = x.shape[-1] // 2, x.float()
    low = wide[..., 0:half] * cos[..., 0:half] - wide[..., half:] * sin[..., 0:half]
    high = wide[..., half:] * cos[..., half:] + wide[..., 0:half] * sin[..., half:]
    return store(torch.cat((low, high), -1), x.dtype)


def linear(x, weight, bias):
    total = 0.0 if bias is None else bias.float()
    for start in range(0, x.shape[-1], 512):
        total = total + x[..., start : start + 512].float() @ weight[:, start : start + 512].float().T
    return store(total, x.dtype)


def attention(q, k, v, mask, is_causal, scale):
    k, v = (each.float().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.arange(k.shape[-2]) <= torch.arange(q.shape[-2])[:, None]
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask)
    peak = scores.amax(-1, keepdim=True)
    weights, out = (scores - torch.where(peak > -math.inf, peak, 0.0)).exp(), 0.0
    for start in range(0, k.shape[-2], 1024):
        out = out + weights[..., start : start + 1024] @ v[..., start : start + 1024, :]
    total = weights.sum(-1, keepdim=True)
    return store(out / torch.where(total == 0.0, 1.0, total), q.dtype)


class rmsnorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        factor = 1.0 / (x.float().square().sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
        ctx.save_for_backward(x, weight, factor)
        return store(x * factor * weight, x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        x, weight, factor = ctx.saved_tensors
        normal, scaled = x * factor, upstream.float() * weight
        slope = (scaled - normal * (scaled * normal).sum(-1, keepdim=True) / x.shape[-1]) * factor
        terms, total = (upstream * normal).reshape(-1, x.shape[-1]), torch.zeros(x.shape[-1])
        for start in range(0, len(terms), 1024):
            total = total + terms[start : start + 1024].sum(0)
        return store(slope, x.dtype), store(total, weight.dtype), None


class cross_entropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, ignore_index):
        shifted = logits - logits.amax(-1, keepdim=True).float()
        logs = shifted - shifted.exp().sum(-1, keepdim=True).log()
        is_target = torch.arange(logits.shape[-1]) == target[..., None]
        ctx.save_for_backward(logs, is_target, target == ignore_index)
        return store(torch.where(target == ignore_index, 0.0, -torch.where(is_target, logs, 0.0).sum(-1)), logits.dtype)

    @staticmethod
    def backward(ctx, upstream):
        logs, is_target, ignored = ctx.saved_tensors
        slope = (logs.exp() - torch.where(is_target, 1.0, 0.0)) * upstream[..., None]
        return store(torch.where(ignored[..., None], 0.0, slope), upstream.dtype), None, None


SUBJECTS = (layernorm, add_rmsnorm, softmax, gelu_tanh, rope, linear, attention, rmsnorm, cross_entropy)
