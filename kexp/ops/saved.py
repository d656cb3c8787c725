"""Reads an op's arguments from tensors that the user saved from a real model."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from kexp.errors import KexpError
from kexp.ops import images
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Op
from kexp.records import Case, OpSpec

MAX_FILE_BYTES = 16 << 30


def read_tensors(path: Path) -> dict[str, Any]:
    """The named values of a safetensors, `.npz` or `.pt` file, with names in lower case. No code in it is run."""
    if not path.is_file():
        raise KexpError(f"{path} is not a file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise KexpError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB; save one call's tensors only.")
    suffix = path.suffix.lower()
    if suffix not in (".safetensors", ".npz", ".pt", ".pth"):
        raise KexpError(f"{path} is not a .safetensors, .npz or .pt file.")
    try:
        if suffix == ".safetensors":
            values = safetensors.torch.load_file(path)
        elif suffix == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                values = {name: _from_numpy(array) for name, array in arrays.items()}
        else:
            values = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each reader raises several kinds of its own
        cause = "it holds more than tensors and numbers, or is damaged" if ".pt" in suffix else str(error)
        raise KexpError(f"{path} cannot be read as {suffix}: {cause}.") from error
    if not isinstance(values, dict):
        raise KexpError(f"{path} holds a {type(values).__name__}; save a dict of named tensors, such as {{'x': x}}.")
    named = {str(name).strip().lower(): value for name, value in values.items()}
    if len(named) < len(values):
        raise KexpError(f"{path} has names that differ only in case or spacing; keep one of each.")
    return named


def _from_numpy(array: np.ndarray) -> Any:
    if array.dtype.kind in "SU":  # text, such as a note or an option's name
        return array.astype(str).tolist()
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def read_options(path: Path, names: Collection[str]) -> dict[str, Any]:
    """Those of these scalars that the file holds, such as the model's eps."""
    return {name: _scalar(value) for name, value in read_tensors(path).items() if name in names}


def fits_16_bits(weight: torch.Tensor) -> bool:
    """Whether it is a float32 matrix from a 16-bit checkpoint, which a GEMM on a CPU packs in half its bytes."""
    is_matrix = weight.dtype is torch.float32 and weight.dim() == 2
    return is_matrix and any(weight.to(half).float().equal(weight) for half in (torch.bfloat16, torch.float16))


def narrow_bytes(op: Op, arguments: Arguments) -> int:
    """For `Workload.narrow_bytes`. An op that rounds its weight has the shorter type in its counts already."""
    constants = (x for name, x in zip(op.parameters, arguments, strict=True) if name in op.constants)
    return 0 if op.is_for_inference else sum(x.nbytes for x in constants if torch.is_tensor(x) and fits_16_bits(x))


def read_arguments(spec: OpSpec, op: Op, dtype: torch.dtype | None = None) -> Arguments:
    """The file's tensors in the order of the op's signature, with the spec's options for the scalars.

    They are cast to `dtype`, except for a fused op, whose formula fixes their dtypes.
    """
    assert spec.inputs is not None
    values = read_tensors(Path(spec.inputs))
    small = (2,) * len((op.axes or "RxC").split("x"))
    if op.axes == images.AXES and torch.is_tensor(x := values.get("x")) and x.dim() > 2:
        small = (1, *images.shape_of(x, spec.options.get("channels_last", False))[1:])  # to fit the options
    example = op.inputs(Sampler(Case("example", small), torch.float32), small, **spec.options)
    arguments = []
    for name, usual in zip(op.parameters, example, strict=True):
        value = values.get(name)
        if isinstance(value, torch.Tensor) and (usual is None or isinstance(usual, torch.Tensor)):
            if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_complex():
                raise KexpError(f"{spec.inputs}: {name} must be a dense tensor of real numbers, with its values.")
            value = value.detach().contiguous()
            arguments.append(value.to(dtype) if dtype and value.is_floating_point() and not op.source else value)
        elif isinstance(usual, torch.Tensor):
            raise KexpError(
                f"{spec.inputs} has no tensor named {name!r}. It holds {', '.join(list(values)[:8]) or 'nothing'}, "
                f"and {op.name} takes ({', '.join(op.parameters)})."
            )
        else:
            arguments.append(usual)
    return tuple(arguments)
