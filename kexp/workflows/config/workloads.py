"""From the configuration to the op, its shapes and its dtype."""

import dataclasses
import math
import re
import typing
from pathlib import Path
from typing import Any

import torch

from kexp import ops
from kexp.bench.validate import MANY_CALLS
from kexp.devices import host
from kexp.errors import KexpError, TooLarge, check_choice
from kexp.kernels.formula import Formula
from kexp.kernels.spec import RowKernel
from kexp.ops import conv_transpose, gradients, group_norm, images, saved
from kexp.ops.op import Op
from kexp.records import OpSpec, Shape, Workload, shape_text
from kexp.user.problem import define
from kexp.user.problem.reading import BYTES_PER_ELEMENT, SMALLER, problem_source
from kexp.workflows.config.conversion import checked
from kexp.workflows.config.defaults import read_option
from kexp.workflows.config.devices import device_spec
from kexp.workflows.config.schema import WorkloadConfig

MAX_SHAPES = 64
MAX_AXES = 8
FUSED_OPTIONS = ("formula", "gemm", *conv_transpose.OP.options, "affine")
# An op's own shape suits a CPU, and a GPU would finish it sooner than Python can launch the next call. So its batch is
# doubled until an H100 would take at least 30 us, for its memory traffic or for its arithmetic.
GPU_BYTES, GPU_FLOPS, GPU_TENSOR_CORE_FLOPS = 90e6, 1.8e9, 24e9


def check_settings(config: WorkloadConfig) -> None:
    check_choice("dtype", config.dtype, ops.DTYPES)
    check_choice("level", config.level, MANY_CALLS)


def workloads(config: WorkloadConfig) -> list[Workload]:
    check_settings(config)
    from_a_file = {"file": _problem_workload, "fused": _fused_workload}.get(str(config.op.get("name")))
    found = [from_a_file(config)] if from_a_file else _built_in_workloads(config)
    for workload in found:
        _check(workload, ops.load(workload.op))
    if config.backward:
        _check_differentiable(found[0], ops.load(found[0].op))
    return [dataclasses.replace(workload, level=config.level, backward=config.backward) for workload in found]


def _check_differentiable(workload: Workload, op: Op) -> None:
    if workload.op.name == "fused":
        raise KexpError("A model's kernels are for inference, so op=fused does not take backward=true.")
    if op.is_for_inference:
        raise KexpError(f"{op.name} rounds its arguments for inference, so it does not take backward=true.")
    if op.updates:
        raise KexpError(f"The problem updates {op.updates[0]} in place, and backward=true covers no such op.")
    case = ops.timed_case(workload)
    arguments = ops.sample_arguments(workload, case)
    leaves = [arguments[place].requires_grad_() for place in gradients.trained(op, arguments)]
    try:
        with torch.enable_grad():
            outputs = ops.as_tuple(op.baseline(*arguments))
        found = gradients.backward(outputs, leaves, gradients.sample_upstreams(case, outputs))
    except RuntimeError as error:
        raise KexpError(f"PyTorch cannot differentiate {op.name}: {str(error).splitlines()[0]}") from None
    if all(gradient is None for gradient in found):
        raise KexpError(f"No output of {op.name} has a gradient, so backward=true has nothing to check.")


def problem_keys(config: WorkloadConfig) -> dict[str, Any]:
    """The `path` of `op=file`, its `budget`, its `sizes` as a dict, and the names in `varying`."""
    keys = checked(
        {"name": str, "path": str | None, "sizes": Any, "varying": Any, "budget": int, "inputs": str | None},
        config.op,
        "op.",
    )
    keys = read_option("op", "file") | keys  # a user's own option may give only the path
    sizes = keys["sizes"] or {}
    if not keys["path"]:
        raise KexpError("op=file needs the problem's file, as in op.path=problem.py.")
    if config.shape is not None or keys.get("inputs") or not isinstance(sizes, dict):
        raise KexpError("A problem draws its own inputs. To resize them, give its sizes: '+op.sizes={batch_size:16}'.")
    varying = keys["varying"] or []
    names = tuple(dict.fromkeys(map(str, varying if isinstance(varying, list) else [varying])))
    if keys["budget"] < 1:
        raise KexpError(f"op.budget is {keys['budget']}; give 1 or more.")
    return keys | {"sizes": sizes, "varying": names}


def _problem_workload(config: WorkloadConfig) -> Workload:
    """The file gives the shape, and the dtype too if it draws its inputs in half precision."""
    keys = problem_keys(config)
    if (path := Path(keys["path"]).expanduser()).is_dir():
        raise KexpError(f"{path} is a folder, and only `optimize` runs a suite. Name one problem's file.")
    source = problem_source(path, keys["sizes"])
    definition = define(source)
    workload = Workload(OpSpec("file", problem=source), definition.shape, _dtype(config, definition.own_dtype))
    _check(workload, ops.load(workload.op))
    definition.check_meaningful(ops.DTYPES[workload.dtype])
    for name in keys["varying"]:
        definition.resized_cases(name)  # raises now what a worker would raise later
    return dataclasses.replace(workload, varying=keys["varying"])


def _fused_workload(config: WorkloadConfig) -> Workload:
    """The file gives the formula, and with it the dtype."""
    inputs = checked({"name": str, "inputs": str | None}, config.op, "op.").get("inputs")
    if not inputs:
        raise KexpError("op=fused needs one of the files that `extract` saves, as in op.inputs=targets/1-linear.pt.")
    path = Path(inputs).expanduser().absolute()
    options: dict[str, Any] = {"has_bias": False} | saved.read_options(path, FUSED_OPTIONS)
    if "affine" in options:
        options = saved.read_options(path, ("formula", *group_norm.OP.options))
    try:
        op = ops.load(OpSpec("fused", options))
    except Exception as error:  # torch raises many kinds for a call that makes no sense
        raise KexpError(
            f"{path} holds no fused kernel's formula ({error}). Give the op that `extract` names."
        ) from None
    workload = _saved_workload(config, OpSpec("fused", options, str(path)), op)
    formula = Formula.from_json(options["formula"])
    dtype = formula.operands[0][1] if options.get("gemm", True) else RowKernel(formula).dtype
    if "dtype" in config.given and config.dtype != dtype:
        raise KexpError(f"{path} is a kernel in {dtype}. For {config.dtype}, extract the model in that dtype.")
    return dataclasses.replace(workload, dtype=dtype)


def _dtype(config: WorkloadConfig, own: torch.dtype) -> str:
    """A file's own dtype stands unless the configuration asks for another."""
    name = str(own).removeprefix("torch.")
    return name if name in ops.DTYPES and config.dtype == "float32" and "dtype" not in config.given else config.dtype


def _built_in_workloads(config: WorkloadConfig) -> list[Workload]:
    op = ops.load(OpSpec(str(config.op.get("name"))))
    hints = typing.get_type_hints(op.inputs)
    types = {"name": str, "shape": Any, "inputs": str | None} | {option: hints[option] for option in op.options}
    options = checked(types, config.op, "op.")
    if missing := [option for option in op.options if option not in options]:
        raise KexpError(f"The key op.{missing[0]} is missing from the configuration.")
    name, default_shape, inputs = options.pop("name"), options.pop("shape", None), options.pop("inputs", None)
    if inputs:
        path = Path(inputs).expanduser().absolute()
        stored = saved.read_options(path, [each for each in op.options if f"op.{each}" not in config.given])
        return [_saved_workload(config, OpSpec(name, options | checked(hints, stored, f"{path}: "), str(path)), op)]
    shapes = parse_shapes(default_shape if config.shape is None else config.shape)
    chosen = config.shape is not None or "op.shape" in config.given or default_shape != read_option("op", name)["shape"]
    found = [Workload(OpSpec(name, options), shape, config.dtype) for shape in shapes]
    is_for_a_gpu = not chosen and device_spec(config).kind == "cuda"
    return [sized_for_a_gpu(workload, config.tf32) for workload in found] if is_for_a_gpu else found


def sized_for_a_gpu(workload: Workload, tf32: bool) -> Workload:
    enough_flops = GPU_FLOPS if workload.dtype == "float32" and not tf32 else GPU_TENSOR_CORE_FLOPS
    counts, (batch, *rest) = ops.counts(workload), workload.shape
    if counts.elements_moved * ops.DTYPES[workload.dtype].itemsize >= GPU_BYTES or counts.flops >= enough_flops:
        return workload
    return sized_for_a_gpu(dataclasses.replace(workload, shape=(2 * batch, *rest)), tf32)


def parse_shapes(value: Any) -> list[Shape]:
    """One shape or a list of them. A list of plain numbers, such as [2048,768], is one shape."""
    is_one = not isinstance(value, list) or (value and all(type(part) is int for part in value))
    listed = [value] if is_one else value
    texts = [shape_text(tuple(each)) if isinstance(each, list) else str(each) for each in listed]
    if not 1 <= len(texts) <= MAX_SHAPES:
        raise KexpError(f"shape lists {len(texts)} shapes; give 1 to {MAX_SHAPES}.")
    return list(dict.fromkeys(map(_parse_shape, texts)))


def _parse_shape(text: str) -> Shape:
    parts = re.split(r"\s*[xX\u00d7]\s*", text.strip())
    if len(parts) > MAX_AXES or not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", part) for part in parts):
        raise KexpError(f"shape {text!r} is not 1 to {MAX_AXES} sizes above 0 joined by x, such as 2048x768.")
    return tuple(map(int, parts))


def _saved_workload(config: WorkloadConfig, spec: OpSpec, op: Op) -> Workload:
    """The file gives the shape, and the dtype too unless the user set it."""
    path, arguments = Path(str(spec.inputs)), saved.read_arguments(spec, op)
    first = arguments[0]
    if spec.name != "fused" and not (first.is_floating_point() and first.numel() and first.dim()):
        raise KexpError(
            f"{path}: {op.parameters[0]} must hold floating-point rows, not {first.dtype} {list(first.shape)}."
        )
    dtype = _dtype(config, first.dtype)
    try:
        with torch.no_grad():
            op.baseline(*saved.read_arguments(spec, op, ops.DTYPES[dtype]))
    except (RuntimeError, IndexError, ValueError) as error:
        raise KexpError(f"The tensors in {path} do not fit {op.name}: {str(error).splitlines()[0]}") from None
    shape = op.shape_of(*arguments)
    if config.shape is not None and parse_shapes(config.shape) != [shape]:
        raise KexpError(f"{path} has shape {shape_text(shape)}; leave out `shape`, which asks for another.")
    stored = {} if "cache" in config.given else saved.read_options(path, ["model_bytes"])
    narrow_bytes = saved.narrow_bytes(op, arguments) if dtype == "float32" else 0
    return Workload(spec, shape, dtype, **checked({"model_bytes": int}, stored, f"{path}: "), narrow_bytes=narrow_bytes)


def _check(workload: Workload, op: Op) -> None:
    text = shape_text(workload.shape)
    if op.axes and op.axes != images.AXES and len(workload.shape) != len(op.axes.split("x")):
        raise KexpError(f"The shape of {op.name} is {op.axes}, and {text} has {len(workload.shape)} sizes.")
    eps = workload.op.options.get("eps", 0)
    if not 0 <= eps < math.inf:
        raise KexpError(f"op.eps is {eps}; give a finite number of 0 or more.")
    counts, free = ops.counts(workload), host.available_bytes()
    needed = counts.elements_moved * BYTES_PER_ELEMENT + counts.reference_elements * torch.float64.itemsize
    if needed > free:
        raise TooLarge(
            f"Validating {op.name} at {text} needs about {needed / 2**30:,.1f} GiB of memory, and {free / 2**30:.1f} "
            f"GiB is free. {SMALLER if workload.op.problem else 'Choose a smaller shape.'}"
        )
