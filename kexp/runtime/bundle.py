"""A bundle: a folder of promoted kernels, with a manifest that maps shapes to kernels."""

import hashlib
import inspect
import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from kexp.runtime.kernel import Kernel, guard, import_entry, with_fallback

FORMAT = 2
MANIFEST = "manifest.json"
MAX_REMEMBERED_SHAPES = 4096

Shapes = tuple[tuple[int, ...], ...]


class BundleError(Exception):
    """The bundle is missing, damaged or of the wrong kind, or cannot be applied to this model."""


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    """Return the manifest, after checking the hash of every file that it lists."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        if manifest["format"] > FORMAT:
            raise BundleError(f"{folder} has bundle format {manifest['format']}; upgrade kexp, which reads {FORMAT}.")
        if manifest["kind"] != kind:
            raise BundleError(f"{folder} is a bundle of kind {manifest['kind']!r}, not {kind!r}.")
        for name, sha256 in manifest["files"].items():
            if file_hash(folder / name) != sha256:
                raise BundleError(f"{folder} is damaged: {name} has changed since it was validated.")
    except OSError as error:
        raise BundleError(f"{folder} is not a whole bundle: {error.filename}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BundleError(f"{folder} is damaged: {MANIFEST} cannot be read ({error!r}).") from None
    return manifest


def load(bundle: str | os.PathLike[str]) -> Kernel:
    """Load an op's bundle as a function with the op's signature.

    A call goes to the kernel of the nearest tuned shape. It goes to eager where eager was the best at that shape, and
    for any other dtype or device, under autocast, and when a gradient is needed.
    """
    folder = Path(bundle).expanduser().resolve()
    manifest = read_manifest(folder, "op")
    eager = import_entry(folder, manifest["eager"])
    kernels = {
        tuple(map(tuple, tuned["tensor_shapes"])): _load_kernel(folder, tuned["kernel"], manifest)
        for tuned in manifest["shapes"]
    }
    kernel = with_fallback(by_shape(kernels) if len(kernels) > 1 else next(iter(kernels.values())), eager)
    return _with_own_weights(kernel, eager, manifest) if getattr(eager, "own_weights", None) else kernel


def _with_own_weights(kernel: Kernel, eager: Any, manifest: dict[str, Any]) -> Kernel:
    """For a problem's bundle: fill in the weights that a call omits with the problem's own."""
    dtype, names = getattr(torch, manifest["dtype"]), list(inspect.signature(eager).parameters)
    own = [each.to(manifest["device"], dtype if each.is_floating_point() else None) for each in eager.own_weights]
    inputs = len(names) - len(own)

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == inputs and not kwargs:
            return kernel(*args, *own)
        left_out = {
            name: each for name, each in zip(names[inputs:], own, strict=True) if name not in names[: len(args)]
        }
        return kernel(*args, **left_out | kwargs)

    return call


def _decline(*args: Any) -> Any:
    return NotImplemented


def _load_kernel(folder: Path, entry: str | None, manifest: dict[str, Any]) -> Kernel:
    if entry is None:
        return _decline
    try:
        return guard(import_entry(folder, entry), getattr(torch, manifest["dtype"]), manifest["device"])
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
