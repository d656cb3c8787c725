"""The seeded random cases of `level=full`, and the smaller shapes to which a failed case is shrunk."""

import dataclasses
import random
import re
from collections.abc import Iterator, Sequence

import torch

from kexp.errors import KexpError
from kexp.ops import images
from kexp.ops.inputs import LAYOUTS, Sampler
from kexp.ops.op import Op
from kexp.records import Case, Shape, Workload, shape_text

COUNT = 64
MAX_SIZE, MAX_ELEMENTS, MAX_FLOPS = 2**17, 2**20, 3e7  # so that a case takes tens of milliseconds
LEAST_SIZE = 4  # of a row, whose largest output sets the tolerance: among fewer, that is small by luck too often
SHRUNK = re.compile(r"(.+)_at_([1-9]\d{0,6}(?:x[1-9]\d{0,6})*)")


def random_cases(op: Op, workload: Workload, listed: Sequence[Case], seed: int) -> list[Case]:
    """Each has the values and the options of one of the op's own cases, with another shape and layout."""
    rng, cases = random.Random(f"{seed} {op.name}"), list[Case]()
    templates = [case for case in listed if not case.optional and case.values != "saved"]
    while len(cases) < COUNT:
        template = rng.choice(templates)
        rank = len(op.axes.split("x")) if op.axes else rng.choice((1, 2, 2, 2, 3, 4))
        shape = [_size(rng) for _ in range(len(template.shape) if op.axes == images.AXES else rank)]
        shape[-2:] = (
            [max(size, LEAST_SIZE) for size in shape[-2:]] if op.axes else [*shape[-2:-1], max(shape[-1], LEAST_SIZE)]
        )
        if rng.random() < 0.25 and workload.shape[-1] <= MAX_SIZE:  # for a kernel written for that width alone
            shape[-1] = workload.shape[-1]
        options = template.options | ({"keys": _size(rng)} if template.options.get("keys") else {})
        layout = rng.choice(LAYOUTS) if rng.random() < 0.4 else "contiguous"
        case = Case(f"random_{len(cases)}", tuple(shape), template.values, layout, options=options)
        cases += [case] if _is_affordable(op, workload, case) else []
    return cases


def _size(rng: random.Random) -> int:
    """Log-uniform. Half of the sizes are at a power of two or next to one, where kernels change their path."""
    power = rng.uniform(0, MAX_SIZE.bit_length() - 1)
    return max(2 ** round(power) + rng.choice((-1, 0, 0, 1)), 1) if rng.random() < 0.5 else round(2**power)


def _is_affordable(op: Op, workload: Workload, case: Case) -> bool:
    """False too for a shape that the op does not define, such as RoPE's at an odd width."""
    options = workload.op.options | case.options
    try:
        counts = op.counts(case.shape, **options)
        if counts.elements_moved > MAX_ELEMENTS or counts.flops > MAX_FLOPS:
            return False
        op.inputs(Sampler(case, torch.float32), case.shape, **options)
    except KexpError:
        return False
    return True


def smaller_shapes(op: Op, shape: Shape) -> Iterator[Shape]:
    """The boldest steps come first."""
    if not op.axes and len(shape) > 2:
        yield shape[1:]
    for axis, size in enumerate(shape):
        for smaller in dict.fromkeys((1, 2, *(size - (size >> shift) for shift in range(1, size.bit_length())))):
            if smaller < size:
                yield (*shape[:axis], smaller, *shape[axis + 1 :])


def reshaped(case: Case, shape: Shape) -> Case:
    """Its name says all that differs, so that it can be replayed."""
    name = match[1] if (match := SHRUNK.fullmatch(case.name)) else case.name
    return dataclasses.replace(case, name=f"{name}_at_{shape_text(shape)}", shape=shape)


def find_case(cases: Sequence[Case], name: str) -> Case | None:
    """One of these cases, or one that was shrunk from them."""
    by_name = {case.name: case for case in cases}
    if name in by_name or not (match := SHRUNK.fullmatch(name)) or match[1] not in by_name:
        return by_name.get(name)
    case, shape = by_name[match[1]], tuple(map(int, match[2].split("x")))
    fits = len(shape) <= len(case.shape) and all(a <= b for a, b in zip(shape[::-1], case.shape[::-1], strict=False))
    return reshaped(case, shape) if fits else None
