"""Mutation tests of the validator: kernels that are known to be wrong must fail, whatever the op."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from kexp import ops
from kexp.bench.in_place import as_update
from kexp.bench.validate import Validator
from kexp.runtime.kernel import Kernel

# The mantissa bits of the next type down: TF32 under float32, and 8-bit floats under the 16-bit types.
FEWER_BITS = {torch.float32: 10, torch.float16: 3, torch.bfloat16: 3}


def _each_output(change: Callable[[torch.Tensor], torch.Tensor], result: Any) -> Any:
    return change(result) if isinstance(result, torch.Tensor) else tuple(map(change, result))


def _coarse(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype not in FEWER_BITS:
        return value
    dropped = 23 - FEWER_BITS[value.dtype]
    bits = value.float().contiguous().view(torch.int32)
    rounded = ((bits + (1 << dropped - 1)) >> dropped << dropped).view(torch.float32).to(value.dtype)
    return torch.where(rounded.isfinite() & value.isfinite(), rounded, value)


def mutants(eager: Kernel) -> dict[str, Kernel]:
    """Each has the right shapes and dtypes, so that only its values can give it away."""
    cache: dict[str, Any] = {}

    def identity(*arguments: Any) -> Any:
        def first(output: torch.Tensor) -> torch.Tensor:
            fits = torch.is_tensor(arguments[0]) and arguments[0].shape == output.shape
            return arguments[0].to(output.dtype, copy=True) if fits else torch.zeros_like(output)

        return _each_output(first, eager(*arguments))

    def cached(*arguments: Any) -> Any:
        key = repr([value.shape if torch.is_tensor(value) else value for value in arguments])
        return _each_output(torch.clone, cache.setdefault(key, _each_output(torch.clone, eager(*arguments))))

    def coarse(*arguments: Any) -> Any:
        return _each_output(_coarse, eager(*map(_coarse, arguments)))

    return {
        "returns zeros": lambda *arguments: _each_output(torch.zeros_like, eager(*arguments)),
        "returns its input": identity,
        "computes in a lower precision": coarse,
        "returns an earlier call's output": cached,
    }


def blind_spots(validator: Validator) -> Iterator[str]:
    for fault, kernel in mutants(ops.load(validator.workload.op).baseline).items():
        trial = validator.validate(as_update(validator.op, kernel))
        if trial.status == "valid" or (trial.failure and trial.failure.case and trial.failure.case.upstream):
            yield f"The validator is blind here: a kernel that {fault} passes every case, so check for that yourself."
