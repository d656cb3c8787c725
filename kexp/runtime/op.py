"""Loads an op's bundle: picks a kernel by shape, guards it, and falls back to eager. The worker times the same code."""

import inspect
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from kexp.runtime.bundle import read_manifest
from kexp.runtime.guards.describe import PLAIN_TENSORS
from kexp.runtime.kernel import Kernel, import_entry

MAX_REMEMBERED_SHAPES = 4096

Shapes = tuple[tuple[int, ...], ...]


def load(bundle: str | os.PathLike[str]) -> Kernel:
    """Load an op's bundle as a function with the op's signature.

    A call goes to the kernel of the nearest tuned shape. It goes to eager where eager was the best at that shape, and
    for any other dtype or device, under autocast, forward-mode AD or a `torch.func` transform, and when a gradient is
    needed that `backward=true` did not validate.
    """
    folder = Path(bundle).expanduser().resolve()
    manifest = read_manifest(folder, "op")
    eager = import_entry(folder, manifest["eager"])
    return with_own_weights(with_fallback(load_kernels(folder, manifest), eager), eager, manifest)


def load_kernels(folder: Path, manifest: dict[str, Any], part: str | None = None) -> Kernel:
    """The guarded kernels as one function, with no fallback. `part` names an attribute of theirs to call instead."""
    kernels = {
        tuple(map(tuple, tuned["tensor_shapes"])): _load_kernel(folder, tuned["kernel"], manifest, part)
        for tuned in manifest["shapes"]
    }
    return by_shape(kernels) if len(kernels) > 1 else next(iter(kernels.values()))


def with_own_weights(kernel: Kernel, eager: Any, manifest: dict[str, Any]) -> Kernel:
    """For a problem's bundle: fill in the weights that a call omits with the problem's own."""
    if not getattr(eager, "own_weights", None):
        return kernel
    dtype, names = getattr(torch, manifest["dtype"]), list(inspect.signature(eager).parameters)
    own = [each.to(manifest["device"], dtype if each.is_floating_point() else None) for each in eager.own_weights]
    inputs = len(names) - len(own)
    named = dict(zip(names[inputs:], own, strict=True))

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == inputs and not kwargs:
            return kernel(*args, *own)
        left_out = {name: named[name] for name in names[len(args) :] if name in named}
        return kernel(*args, **left_out | kwargs)

    return call


def _decline(*args: Any) -> Any:
    return NotImplemented


def _load_kernel(folder: Path, entry: str | None, manifest: dict[str, Any], part: str | None) -> Kernel:
    if entry is None:
        return _decline
    try:
        kernel = import_entry(folder, entry)
        kernel = getattr(kernel, part, _decline) if part else kernel
        return guard(kernel, getattr(torch, manifest["dtype"]), manifest["device"], manifest.get("frozen"))
    except Exception as error:  # no compiler on another CPU, no Triton, or whatever a user's kernel imports
        warnings.warn(f"A kernel of {folder} cannot run here, so eager takes its place: {error}", stacklevel=2)
        return _decline


def by_shape(tuned: dict[Shapes, Kernel]) -> Kernel:
    """Sends each call to the kernel that was tuned for the tensors' shapes, or for the nearest ones."""
    chosen = dict(tuned)

    def dispatch(*args: Any) -> Any:
        shapes = tuple([arg.shape for arg in args if isinstance(arg, torch.Tensor)])
        kernel = chosen.get(shapes)
        if kernel is None:
            kernel = tuned[min(tuned, key=lambda known: _distance(known, shapes))]
            if len(chosen) < MAX_REMEMBERED_SHAPES:
                chosen[shapes] = kernel
        return kernel(*args)

    return dispatch


def _distance(left: Shapes, right: Shapes) -> float:
    """Sum, over the tensors, the absolute log2 ratios of their element counts and of their last dimensions."""
    return sum(
        abs(math.log2((math.prod(ours[axes]) + 1) / (math.prod(theirs[axes]) + 1)))
        for ours, theirs in zip(left, right, strict=False)
        for axes in (slice(None), slice(-1, None))
    )


def guard(kernel: Kernel, dtype: torch.dtype, device: str, frozen: Sequence[int] | None = None) -> Kernel:
    """Wrap a kernel to return `NotImplemented` for any kind of call that validation did not cover.

    For a kernel with a backward pass, `frozen` has the places of the arguments to which it gives no gradient.
    """

    def guarded(*args: Any) -> Any:
        for arg in args:
            if isinstance(arg, torch.Tensor) and (
                type(arg) not in PLAIN_TENSORS
                or (arg.dtype is not dtype and arg.is_floating_point())
                or not getattr(arg, on_device)
                or (arg.requires_grad and torch.is_grad_enabled() and not trains(arg, args))
            ):
                return NotImplemented
        if torch.is_autocast_enabled(device) or forward_ad._current_level >= 0 or _are_functorch_transforms_active():
            return NotImplemented
        return kernel(*args)

    def trains(arg: torch.Tensor, args: Sequence[Any]) -> bool:
        return frozen is not None and not any(arg is args[place] for place in frozen)

    on_device = f"is_{device}"
    return guarded


def with_fallback(kernel: Kernel, eager: Kernel) -> Kernel:
    """Return a function with eager's signature that calls `kernel`, or eager if that returns `NotImplemented`."""
    signature = inspect.signature(eager)

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = signature.bind(*args, **kwargs).args
        try:
            result = kernel(*args)
        except RuntimeError:  # asking every tensor for its layout beforehand would slow every call
            if all(arg.layout is torch.strided and not arg.is_nested for arg in args if isinstance(arg, torch.Tensor)):
                raise
            result = NotImplemented
        return eager(*args) if result is NotImplemented else result

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call
