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
        undone = {x.untyped_storage().data_ptr() for x in updated}
        found = tuple(x.clone() if _is_in(x, undone) else x for x in (*as_tuple(result), *updated))
        for x, values in zip(updated, before, strict=True):
            x.data.copy_(values)
        return found

    return call


def _is_in(output: Any, storages: set[int]) -> bool:
    """Any other output is not copied, or the checks for reused and shared memory would see only the copy."""
    is_plain = type(output) is torch.Tensor and output.layout is torch.strided
    return is_plain and output.untyped_storage().data_ptr() in storages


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
