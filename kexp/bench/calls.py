"""One call of a kernel: what it may return, and what it must leave alone."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from kexp import ops
from kexp.bench.errors import fault_of
from kexp.bench.tolerance import Answer, Wrong
from kexp.ops.op import Arguments, Op
from kexp.records import Case
from kexp.runtime.kernel import Kernel


@dataclass(frozen=True)
class Expected:
    """A case's tensors, which are never handed to a kernel, and the right results."""

    case: Case
    arguments: Arguments
    answers: list[Answer]
    upstreams: Sequence[torch.Tensor | None] = ()  # by output, in a case of the backward pass
    gradients: Sequence[Answer] = ()  # of the arguments that get one

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in tensors([*self.arguments, *self.upstreams])) + sum(
            x.nbytes for x in (*self.answers, *self.gradients)
        )


def tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View the tensor's whole storage, padding included, as integers, so that NaN equals itself."""
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return raw.view(torch.int64) if len(raw) % 8 == 0 else raw


@contextmanager
def unchanged(given: Mapping[str, Any]) -> Iterator[None]:
    """Check that the block leaves these tensors, and the padding around them, as they are. Keys say what each is."""
    watched = {name: x for name, x in given.items() if torch.is_tensor(x)}
    before = {name: (_storage_bytes(x).clone(), x.shape, x.stride()) for name, x in watched.items()}
    yield
    for name, (content, *view) in before.items():
        if [watched[name].shape, watched[name].stride()] != view or not content.equal(_storage_bytes(watched[name])):
            raise Wrong("mutation", f"it changed {name}, or the memory beside it")


def refilled(op: Op, arguments: Arguments, expected: Expected, trained: Collection[str] = ()) -> Arguments:
    """Another case's arguments in the same tensors. Only a constant that is not `trained` shows that it has changed."""
    for name, tensor, values in zip(op.parameters, arguments, expected.arguments, strict=True):
        if torch.is_tensor(tensor) and (name not in op.constants or name in trained):
            tensor.data.copy_(values)  # bypasses the version counter, as a native kernel or a fused optimizer does
        elif torch.is_tensor(tensor) and not tensor.cpu().equal(values):
            tensor.copy_(values)
    return tuple(old if torch.is_tensor(old) else new for old, new in zip(arguments, expected.arguments, strict=True))


def plain_outputs(result: Any, expected: Sequence[Answer], device: torch.device, repeats: int = 1) -> tuple[Any, ...]:
    outputs = ops.as_tuple(result)
    if len(outputs) != len(expected):
        raise Wrong("type", f"it returned a {type(result).__name__} of {len(outputs)}; the op returns {len(expected)}")
    for output, answer in zip(outputs, expected, strict=True):
        if type(output) is not torch.Tensor or output.layout != torch.strided:
            raise Wrong("type", f"it returned a {type(output).__name__}, not a plain dense tensor")
        if output.device.type != device.type:
            raise Wrong("type", f"its output is on {output.device}, not on {device}")
        if output.dtype != answer.eager.dtype:
            raise Wrong("dtype", f"its output is {output.dtype}, not {answer.eager.dtype}")
        shape = [size * (1 if axis else repeats) for axis, size in enumerate(answer.eager.shape)]
        if list(output.shape) != shape:
            raise Wrong("shape", f"its output has shape {list(output.shape)}, not {shape}")
    if torch.is_tensor(result) != expected[0].is_bare:
        raise Wrong("type", f"it returned a {type(result).__name__}, and the op does not")
    return outputs


def read_outputs(result: Any, expected: Sequence[Answer], device: torch.device) -> list[torch.Tensor]:
    """Check the type, device, dtype and shape of a result's tensors, and return CPU copies."""
    return [output.detach().to("cpu", copy=True) for output in plain_outputs(result, expected, device)]


def check_values(outputs: Sequence[torch.Tensor], expected: Sequence[Answer]) -> float:
    labels = [f"output {index} at " for index in range(len(outputs))] if len(outputs) > 1 else ["output"]
    labels = [f"after the call, {x.updated}" if x.updated else label for x, label in zip(expected, labels, strict=True)]
    return max(map(Answer.check, expected, outputs, labels))


def run(kernel: Kernel, arguments: Arguments) -> Any:
    try:
        return kernel(*arguments)
    except Exception as error:
        raise fault_of(error) from error


def failed_later(fault: Wrong, when: str) -> Wrong:
    """A wrong result on values that have passed before shows that the kernel keeps state."""
    return Wrong("state" if fault.status == "wrong" else fault.kind, f"{when}, {fault.message}")


def scrub(result: Any) -> None:
    """Overwrite correct outputs before they are freed, so that the allocator cannot give one to a later kernel."""
    with torch.inference_mode():  # inference tensors can be written only in this mode
        for output in ops.as_tuple(result):
            output.fill_(math.nan if output.is_floating_point() else 1)


def poison(expected: Sequence[Answer], device: torch.device) -> None:
    """Allocate and free NaN-filled blocks of the outputs' sizes, so that `torch.empty` gives the kernel NaN."""
    scrub([torch.empty_like(answer.eager, device=device) for answer in [*expected] * 2])
