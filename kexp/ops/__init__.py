"""One file per op, each with an `OP` record. This module finds them and makes their arguments."""

import dataclasses
import inspect
import zlib
from importlib import import_module
from typing import Any

import torch

from kexp.errors import KexpError
from kexp.ops import gradients
from kexp.ops.cases import remainder_cases, slow_cases
from kexp.ops.inputs import Sampler, place
from kexp.ops.op import Arguments, Counts, Op
from kexp.ops.op import as_tuple as as_tuple
from kexp.ops.random_cases import random_cases
from kexp.ops.saved import read_arguments
from kexp.records import Candidate, Case, OpSpec, Workload

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
REMAINDERS = {"quick": 16, "full": 64}  # the rows of the tallest tile whose every remainder is tried


def load(spec: OpSpec) -> Op:
    if spec.problem:
        return _definition(spec).op
    if spec.name == "fused" and "kernel" in spec.options:
        name = "conv_transpose" if "output_padding" in spec.options else "conv"
        return import_module("kexp.kernels.fused_conv").define(spec.options["formula"], name)
    if spec.name == "fused" and "affine" in spec.options:
        return import_module("kexp.kernels.fused_norm").define(spec.options["formula"], spec.options["channels_last"])
    if spec.name == "fused":
        fused = spec.options["formula"], spec.options["gemm"], spec.options.get("precision", "exact")
        return import_module("kexp.kernels.fused").define(*fused)
    try:
        return import_module(f"kexp.ops.{spec.name}").OP
    except (ModuleNotFoundError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("kexp."):
            raise  # a library that the op needs
        raise KexpError(f"There is no op named {spec.name!r}; `--help` lists them.") from None


def op_of(workload: Workload, case: Case) -> Op:
    """The op that defines a case. A problem at other sizes is another model."""
    return _definition(workload.op).resized(case.sizes).op if case.sizes else load(workload.op)


def _definition(spec: OpSpec) -> Any:
    return import_module("kexp.user.problem").define(spec.problem)


def reference_source(spec: OpSpec) -> Candidate:
    """The file that defines the op's float64 reference, for the record."""
    if spec.problem:
        return spec.problem
    if text := load(spec).source:
        return Candidate("reference", "reference", {"reference.py": text}, f"reference.py:{spec.name}")
    text = inspect.getsource(import_module(f"kexp.ops.{spec.name}"))
    return Candidate("reference", "reference", {"reference.py": text}, "reference.py:OP")


def counts(workload: Workload) -> Counts:
    op = load(workload.op)
    forward = op.counts(workload.shape, **workload.op.options)
    return gradients.with_backward(op, forward) if workload.backward else forward


def timed_case(workload: Workload, seed: int = 0) -> Case:
    if workload.op.inputs:
        return Case("saved_inputs", workload.shape, "saved", seed=seed)
    return Case("timed", workload.shape, seed=seed)


def takes_any_shape(workload: Workload) -> bool:
    return workload.op.name not in ("file", "fused")


def all_cases(workload: Workload, seed: int = 0) -> list[Case]:
    """Every case of the op. Each has a seed of its own that follows from its name, so it can be replayed alone."""
    listed = load(workload.op).cases(workload.shape) + ([timed_case(workload)] if workload.op.inputs else [])
    listed = [case for case in listed if not (case.float32 and workload.dtype == "float32")]
    listed += [case for name in workload.varying for case in _definition(workload.op).resized_cases(name)]
    again = [case for case in listed if case.values != "saved"]
    if takes_any_shape(workload):
        listed += remainder_cases(load(workload.op), workload.shape, REMAINDERS[workload.level])
    if workload.level == "full":
        listed += [dataclasses.replace(case, name=f"{case.name}_seed{count}") for count in (2, 3) for case in again]
        if takes_any_shape(workload):
            op = load(workload.op)
            listed += random_cases(op, workload, again, seed) + slow_cases(op, workload.shape)
    listed += _gradient_cases(workload, listed) if workload.backward else []
    return [dataclasses.replace(case, seed=zlib.crc32(f"{seed} {case.name}".encode())) for case in listed]


def _gradient_cases(workload: Workload, forward: list[Case]) -> list[Case]:
    op, timed = load(workload.op), timed_case(workload)
    arguments = sample_arguments(workload, timed)
    with torch.no_grad():
        outputs = as_tuple(op.baseline(*arguments))
    names = [op.parameters[place] for place in gradients.trained(op, arguments)]
    tall = [] if workload.op.problem else [gradients.tall_case(op, workload.shape)]
    return gradients.gradient_cases(op, forward, timed, names, len(outputs)) + tall


def sample_arguments(workload: Workload, case: Case) -> Arguments:
    """The case's arguments, contiguous and on the CPU."""
    op, dtype = op_of(workload, case), DTYPES[workload.dtype]
    if case.values == "saved":
        return read_arguments(workload.op, op, dtype)
    options = workload.op.options | case.options
    arguments = op.inputs(Sampler(case, dtype), case.shape, **options)
    if not case.float32:
        return arguments
    wide = op.inputs(Sampler(case, torch.float32), case.shape, **options)
    return tuple((wide if name in case.float32 else arguments)[place] for place, name in enumerate(op.parameters))


def place_arguments(arguments: Arguments, layout: str, device: torch.device) -> Arguments:
    """Private copies on the device."""
    return tuple(
        place(argument, layout, device, first=index == 0) if isinstance(argument, torch.Tensor) else argument
        for index, argument in enumerate(arguments)
    )
