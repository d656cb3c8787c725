"""The case with more than 2^31 elements, where 32-bit offsets wrap.

A float64 reference of that size would not fit, so the arguments repeat a few rows, and so must the outputs.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from kexp import ops
from kexp.bench.calls import Expected, plain_outputs, run, tensors
from kexp.bench.tolerance import Answer
from kexp.devices import host
from kexp.devices.device import Device
from kexp.ops import gradients
from kexp.ops.op import Arguments
from kexp.records import Workload
from kexp.runtime.kernel import Kernel

ELEMENTS = 2**31
ROOM = 1.25  # times the memory that the kernel is expected to need


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.available_bytes()


def check(workload: Workload, kernel: Kernel, expected: Expected, device: Device) -> float | str:
    """Return the fraction of the tolerance used or, if the case is not covered, the text to list it by."""
    case, place = expected.case, device.torch_device
    arguments = ops.place_arguments((*expected.arguments, *expected.upstreams), "contiguous", place)
    taller = ops.sample_arguments(workload, dataclasses.replace(case, shape=(case.shape[0] + 1, *case.shape[1:])))
    grows = [torch.is_tensor(x) and x.shape != grown.shape for x, grown in zip(arguments, taller, strict=False)]
    grows += [True] * len(expected.upstreams)
    answers, call = expected.answers, kernel
    if case.upstream:  # a weight's gradient grows with the rows, so only those of the rows themselves are checked
        places = gradients.trained(ops.load(workload.op), expected.arguments)
        answers = [answer for at, answer in zip(places, expected.gradients, strict=True) if grows[at]]
        call = partial(_row_gradients, kernel, len(taller), places, grows)

    def repeated(count: int) -> Arguments:
        pairs = zip(arguments, grows, strict=True)
        return tuple(x.expand(count, *x.shape).flatten(0, 1) if has_rows else x for x, has_rows in pairs)

    count = math.ceil(ELEMENTS / arguments[0].numel()) + 2  # which puts whole copies beyond element 2^31
    probe = repeated(min(count, 64))  # shows what the kernel needs for its temporaries
    held = device.peak_bytes(lambda: run(call, probe)) + sum(x.nbytes for x in tensors(probe))
    if (needed := ROOM * held * count / min(count, 64)) > free_bytes(place):
        return f"{case.name} (it needs {needed / 2**30:.0f} GiB of free memory)"
    if (result := run(call, repeated(count))) is NotImplemented:
        return case.name
    return max(
        answer.check(
            rows, f"with its rows repeated {count} times, {'gradient' if case.upstream else 'output'}[{start}:]"
        )
        for output, answer in zip(plain_outputs(result, answers, place, count), answers, strict=True)
        for start, rows in sampled(output, answer, count).items()
    )


def _row_gradients(kernel: Kernel, count: int, places: Sequence[int], grows: Sequence[bool], *values: Any) -> Any:
    leaves = [values[place].requires_grad_() for place in places]
    with torch.enable_grad():
        if (result := kernel(*values[:count])) is NotImplemented:
            return result
    found = gradients.backward(ops.as_tuple(result), leaves, values[count:])
    return tuple(gradient for place, gradient in zip(places, found, strict=True) if grows[place])


def sampled(output: torch.Tensor, answer: Answer, count: int) -> dict[int, torch.Tensor]:
    """Return some copies, keyed by first row: the first, the last three, and those where a byte offset wraps."""
    rows = len(answer.eager)
    copies = {0, *(count // part + step for part in (8, 4, 2) for step in (0, 1)), *range(count - 3, count)}
    return {copy * rows: output[copy * rows : (copy + 1) * rows].cpu() for copy in sorted(copies) if copy < count}
