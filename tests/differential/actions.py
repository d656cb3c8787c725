"""Seeded inputs and changes, for steps to call. None depends on a model's results, so both twins get the same bits."""

import functools
import zlib

import torch

_roll = torch.roll  # steps may patch torch's functions


def noise(like, seed):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(like.shape, generator=generator) * 0.2).to(like.dtype)


def initialise(model):
    """Each weight's values follow from its name alone, so they stay the same while a failing program is shrunk."""
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            weight.copy_(noise(weight, zlib.crc32(name.encode())) + ("norm" in name and "bias" not in name))
    return model.eval()


def tensor(seed, shape, layout="contiguous", scale=1, dtype=torch.float32):
    def values(*sizes):
        return (torch.randn(sizes, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)

    batch, length, width = shape
    match layout:
        case "contiguous":
            return values(*shape)
        case "transposed":
            return values(length, batch, width).transpose(0, 1)
        case "channels first":
            return values(batch, width, length).transpose(1, 2)
        case "sliced":
            return values(batch + 1, length + 2, width + 3)[1:, 1:-1, 3:]
        case "stepped":
            return values(batch, length, 2 * width)[..., ::2]
        case "offset":
            return values(1 + batch * length * width)[1:].view(shape)
        case "expanded":
            return values(1, length, width).expand(shape)
    raise ValueError(layout)


def padding(shape, kind):
    """True for the tokens that count."""
    mask = torch.ones(shape, dtype=torch.bool)
    match kind:
        case "right":
            mask[::2, max(1, shape[1] // 2) :] = False
        case "left":
            mask[::2, : shape[1] // 2] = False
        case "empty row":
            mask[:1] = False
    return mask


def optimizer_step(kind, model, seed, **options):
    weights = list(model.parameters())
    for place, weight in enumerate(weights):
        weight.grad = torch.empty_like(weight).copy_(noise(weight, seed + place))
    optimizer = kind(weights, lr=0.05, **options)
    optimizer.step()
    optimizer.zero_grad()


def shifted_state(model, seed):
    state = model.state_dict()
    return {name: x + noise(x, seed) if x.is_floating_point() else x for name, x in state.items()}


def alter(value):
    """Another value of the same kind. A roll fuses with nothing, so tracing it takes no new kernel."""
    if isinstance(value, torch.Tensor):
        return _roll(value, 1, -1)
    return (alter(value[0]), *value[1:]) if isinstance(value, tuple) else value + 0.5


def altered(function, disguised=False):
    def wrapper(*args, **kwargs):
        return alter(function(*args, **kwargs))

    return functools.wraps(function)(wrapper) if disguised else wrapper
