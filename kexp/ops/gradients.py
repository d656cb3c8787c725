"""What `backward=true` adds to an op: which arguments get gradients, the upstream gradients, and their cases."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from kexp.ops.cases import batch_case
from kexp.ops.inputs import Sampler, place
from kexp.ops.op import Arguments, Counts, Op, as_tuple
from kexp.records import Case, Shape

UPSTREAM_LAYOUTS = ("strided", "transposed", "padded_rows", "broadcast")
# `expanded` is one value with strides of 0, as from `out.sum()`; `row_expanded` has one for each row.
UPSTREAM_VALUES = ("uneven", "ones", "expanded", "row_expanded")
ONE_SIDED_UPSTREAMS = ("ones", "expanded", "row_expanded", "broadcast", "shifted")
SEQUENCE = "repeated"  # the upstream of the cases that interleave and repeat their backward passes
MAX_SUBSET_NAMES = 4  # up to so many arguments, every subset is frozen in turn
TALL_ROWS = 4099  # a half-precision sum of so many like terms has long stopped growing


def trained(op: Op, arguments: Arguments, frozen: Collection[str] = ()) -> list[int]:
    """The places of the arguments that get a gradient."""
    return [
        place
        for place, (name, x) in enumerate(zip(op.parameters, arguments, strict=True))
        if torch.is_tensor(x) and x.is_floating_point() and name not in (*op.frozen, *frozen)
    ]


def frozen_places(op: Op) -> list[int]:
    return [op.parameters.index(name) for name in op.frozen]


def gradient_cases(op: Op, forward: Sequence[Case], timed: Case, names: Sequence[str], outputs: int) -> list[Case]:
    """Each forward case again, and the ways of calling backward, both at a small shape and at the timed one.

    `names` are those of the arguments that get a gradient.
    """
    plain = [case for case in forward if case.values == "normal" and case.layout == "contiguous" and not case.optional]
    small = next((case for case in plain if case.shape != timed.shape and min(case.shape) > 1), None)
    sizes = range(1, len(names)) if len(names) <= MAX_SUBSET_NAMES else (1, len(names) - 1)
    subsets = [subset for size in sizes for subset in itertools.combinations(names, size)]
    ways: dict[str, dict[str, Any]] = {
        **{f"upstream_{kind}": {"upstream": kind} for kind in (*UPSTREAM_VALUES, *UPSTREAM_LAYOUTS)},
        **{f"only_output{place}": {"upstream": f"output{place}"} for place in range(outputs) if outputs > 1},
        **{f"frozen_{'_'.join(subset)}": {"upstream": "normal", "frozen": subset} for subset in subsets},
        SEQUENCE: {"upstream": SEQUENCE},
    }
    return [
        *(dataclasses.replace(small, name=f"gradient_{name}", **way) for name, way in ways.items() if small),
        *(dataclasses.replace(case, name=f"gradient_{case.name}", upstream="normal") for case in forward),
        *(dataclasses.replace(timed, name=f"gradient_{name}_timed", **way) for name, way in ways.items()),
        dataclasses.replace(timed, name="gradient_upstream_shifted_timed", upstream="shifted"),
    ]


def tall_case(op: Op, shape: Shape) -> Case:
    """For a built-in op: many rows of like terms, which a weight's gradient sums."""
    width = shape[-1] if shape[-1] <= 1024 and not op.axes else 38
    return dataclasses.replace(batch_case(op, shape, "gradient_tall", TALL_ROWS, width, "shifted"), upstream="shifted")


def sample_upstreams(case: Case, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    """One for each output, contiguous and on the CPU. None for an output that gets none."""
    sampler = Sampler(dataclasses.replace(case, seed=case.seed + 1), torch.float32)

    def values(shape: Shape) -> torch.Tensor:
        rows = (*shape[:-1], 1) if len(shape) > 1 else shape
        match case.upstream:
            case "uneven":  # as a weighted, masked loss gives
                return sampler.normal(shape) * 10 ** (3 * sampler.uniform(rows) - 2) * (sampler.uniform(rows) < 0.8)
            case "ones" | "expanded":
                return torch.full(shape, 1.0 if case.upstream == "ones" else -0.75)
            case "row_expanded":
                return sampler.normal(rows).expand(shape)
            case "shifted":
                return 1 + sampler.normal(shape) / 4
        return sampler.normal(shape)

    def gets_one(index: int, output: torch.Tensor) -> bool:
        return output.is_floating_point() and (case.upstream == f"output{index}" or "output" not in case.upstream)

    return [
        values(tuple(output.shape)).to(output.dtype).contiguous() if gets_one(index, output) else None
        for index, output in enumerate(outputs)
    ]


def place_upstream(upstream: torch.Tensor | None, kind: str, device: torch.device) -> torch.Tensor | None:
    if upstream is None:
        return None
    if kind == "expanded" or (kind == "row_expanded" and upstream.dim() > 1):
        first = upstream[..., :1] if kind == "row_expanded" else upstream.flatten()[0]
        return place(first, "contiguous", device).expand(upstream.shape)
    return place(upstream, kind if kind in UPSTREAM_LAYOUTS else "contiguous", device)


def backward(
    outputs: Sequence[Any], leaves: Sequence[torch.Tensor], upstreams: Sequence[Any], retain: bool = False
) -> Sequence[torch.Tensor | None]:
    """The gradient of each leaf, or None for one that no output with an upstream gradient depends on."""
    pairs = [(out, up) for out, up in zip(outputs, upstreams, strict=True) if up is not None and out.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    roots, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(roots, leaves, seeds, retain_graph=retain, allow_unused=True)


def training_step(kernel: Callable[..., Any], count: int, places: Sequence[int]) -> Callable[..., Arguments]:
    """A function of `count` arguments and then the upstream gradients, which gives the outputs and then the gradients.

    It marks the tensors at `places` as requiring a gradient, and they stay so, as a model's weights do.
    """

    def step(*values: Any) -> Arguments:
        leaves = [values[place].requires_grad_() for place in places]
        with torch.enable_grad():
            outputs = as_tuple(kernel(*values[:count]))
        gradients = zip(backward(outputs, leaves, values[count:]), leaves, strict=True)
        return *[x.detach() for x in outputs], *[
            torch.zeros_like(x) if found is None else found for found, x in gradients
        ]

    return step


def with_backward(op: Op, forward: Counts) -> Counts:
    """Backward reads the upstream gradients and writes one for each input. Unless the op is linear, it reads those."""
    inputs = forward.elements_moved - forward.elements_written
    moved = 2 * forward.elements_moved + (0 if op.is_linear else inputs)
    eager = forward.eager_elements_moved and forward.eager_elements_moved * moved // forward.elements_moved
    return Counts(forward.flops * (2 if op.is_linear else 3), moved, forward.elements_written + inputs, eager)
