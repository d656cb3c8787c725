"""The keywords of a call, for a `TorchFunctionMode`. torch leaves out a few, which changes the result."""

import inspect
import traceback
from typing import Any

import torch
import torch.nn.functional as F

DROPPED = {F.l1_loss: "weight", torch.chain_matmul: "out"}  # as of torch 2.13


def all_keywords(function: Any, given: dict[str, Any] | None) -> dict[str, Any]:
    """A dropped keyword is read from the function's own frame, which is waiting for the mode."""
    keywords = dict(given or {})
    if name := DROPPED.get(function):
        stack = traceback.walk_stack(inspect.currentframe())
        frames = (frame for frame, _ in stack if frame.f_code is function.__code__)
        if (frame := next(frames, None)) and (value := frame.f_locals.get(name)) is not None:
            keywords[name] = value
    return keywords
