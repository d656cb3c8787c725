"""Temporarily perturbs a model's weights in place, so that no initial value can hide a bug.

Every arm shares these weights, so each edit is undone bit for bit. Dense matrices, which are nearly all of a model's
memory, have some signs flipped, which needs no saved copy.
"""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

FAINT = 1e-3  # a tensor that stays under this, such as a layer scale, hides its branch as well as zeros do
FLIP_EVERY = 61  # elements, which moves a matrix by a quarter of its norm; a prime, so that every column is hit
STATISTICS = re.compile("weight|bias|mean|var")  # the buffers of norms


@contextmanager
def perturbed(model: nn.Module) -> Iterator[None]:
    """Apply a fixed perturbation. Positive tensors stay positive; masks and integer tables are unchanged."""
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as undo:
        for place, (_, weight) in enumerate(_editable(model)):
            low, high = map(float, weight.aminmax())
            is_learned = isinstance(weight, nn.Parameter)
            if not math.isfinite(high - low) or (not is_learned and _is_mask(weight)):
                continue
            is_faint = max(-low, high) < FAINT
            if not _is_vector(weight) and low < 0 < high and not is_faint and weight.is_contiguous():
                flipped = weight.view(-1)[place % min(FLIP_EVERY, weight.numel()) :: FLIP_EVERY]
                undo.callback(flipped.neg_().neg_)
                continue
            _save(weight, undo)
            is_initial = (is_faint or low == high) if is_learned else low == high == 0
            fresh = _fresh(weight, generator)
            if is_initial:
                weight.copy_(fresh)
            else:
                weight.mul_(1 - torch.rand(weight.shape, generator=generator).to(weight) / 4)
                if is_learned:
                    weight.copy_(weight.where(weight != 0, fresh))
        yield


@contextmanager
def scaled(model: nn.Module, factor: float) -> Iterator[None]:
    """Scales what reaches each layer, even behind a norm: embeddings, gains, biases and running statistics."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    with ExitStack() as undo:
        for name, weight in _editable(model):
            is_learned = isinstance(weight, nn.Parameter)
            is_gain_or_offset = id(weight) in tables or _is_vector(weight) or len(weight) == 1
            if is_gain_or_offset and (is_learned or (STATISTICS.search(name) and not _is_mask(weight))):
                _save(weight, undo)
                weight.mul_(factor**2 if "var" in name and not is_learned else factor)
        yield


def _editable(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the editable float parameters and buffers, each once, with the last part of its name."""
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        is_plain = type(weight) in (torch.Tensor, nn.Parameter) and weight.layout is torch.strided
        if is_plain and weight.is_floating_point() and weight.itemsize > 1 and weight.numel():
            is_expanded = any(size > 1 and not step for size, step in zip(weight.shape, weight.stride(), strict=True))
            if not is_expanded and not weight.is_inference():
                yield name.rpartition(".")[2], weight


def _save(weight: torch.Tensor, undo: ExitStack) -> None:
    undo.callback(weight.copy_, weight.to("cpu", copy=True))


def _is_vector(weight: torch.Tensor) -> bool:
    return sum(size > 1 for size in weight.shape) <= 1


def _is_mask(buffer: torch.Tensor) -> bool:
    return buffer.equal(buffer.round()) and bool(buffer.min() < buffer.max())


def _fresh(weight: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Sample values like a trained model's: a gain of order one, or a matrix that preserves its input's scale."""
    if _is_vector(weight):
        return (0.25 + 0.75 * torch.rand(weight.shape, generator=generator)).to(weight)
    return torch.randn(weight.shape, generator=generator).div_(math.sqrt(weight[0].numel())).to(weight)
