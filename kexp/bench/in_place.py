"""An op that updates an argument is validated as a function that returns the updated values after its outputs."""

from typing import Any

import torch

from kexp.ops.op import Op, as_tuple
from kexp.runtime.kernel import Kernel


def as_function(op: Op, kernel: Kernel) -> Kernel:
    """Undoes the kernel's updates, so the checks for any other write, and the addresses that it sees, stay the same."""
    if not op.updates:
        return kernel

    def call(*arguments: Any) -> Any:
        updated = [arguments[op.parameters.index(name)] for name in op.updates]
        before = [x.clone() for x in updated]
        if (result := kernel(*arguments)) is NotImplemented:
            return result
        found = tuple(x.clone() if type(x) is torch.Tensor else x for x in (*as_tuple(result), *updated))
        for x, values in zip(updated, before, strict=True):
            x.data.copy_(values)
        return found

    return call


def as_update(op: Op, function: Kernel) -> Kernel:
    """The inverse, which makes a kernel of something like the op's baseline."""
    if not op.updates:
        return function

    def call(*arguments: Any) -> Any:
        found = function(*arguments)
        for name, values in zip(op.updates, found[-len(op.updates) :], strict=True):
            arguments[op.parameters.index(name)].copy_(values)
        return found[: -len(op.updates)]

    return call
