"""From a problem's file to its stored form, and from that to a `Problem` in any process."""

import ast
import contextlib
import dataclasses
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kexp.devices import host
from kexp.errors import KexpError, TooLarge
from kexp.files import write_whole
from kexp.records import Candidate
from kexp.runtime import native
from kexp.runtime.imports import located
from kexp.runtime.kernel import import_entry
from kexp.runtime.modes import all_keywords
from kexp.runtime.problem import Problem
from kexp.user import files

NEEDED = ("Model", "get_inputs", "get_init_inputs")
FACTORIES = ("rand", "randn", "randint", "empty", "zeros", "ones", "full")
PRODUCTS = ("matmul", "mm", "bmm", "__matmul__", "linear")  # whose result can dwarf their arguments
BROADCASTS = ("add", "sub", "mul", "div")
BYTES_PER_ELEMENT = 40  # to validate: private copies, eager's output, and the float64 reference with its temporaries
SMALLER = "Make it smaller by overriding its sizes, as in '+op.sizes={batch_size:16}'."

# The eager baseline and each solution's entry are appended to this file.
LOADER = """from pathlib import Path

import torch

from kexp.runtime.imports import import_local
from kexp.runtime.problem import Solution, load_problem

_problem = load_problem(Path(__file__).parent / "problem", {file!r}, {sizes!r})
"""


def problem_source(path: Path, sizes: Mapping[str, Any]) -> Candidate:
    """The file, what it imports or names, and the sizes that override its own."""
    path = path.expanduser().absolute()
    sources, file = files.collect(path)
    assigned = assigned_names(path)
    for name, value in sizes.items():
        if name not in assigned:
            listed = ", ".join(dict.fromkeys(assigned)) or "none"
            raise KexpError(f"{path} sets no {name!r} at its top level. The sizes that it sets are: {listed}.")
        numbers = value if isinstance(value, list) else [value]
        if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
            raise KexpError(f"The size {name} is {value!r}; give a number, or a list of numbers.")
    stored = {f"problem/{name}": text for name, text in sources.items()}
    return resized_source(Candidate("reference", path.name, stored, "kernel.py:_problem"), file, sizes)


def assigned_names(path: Path) -> list[str]:
    """The names that a file sets at its top level, which `sizes` may override."""
    assignments = [node for node in files.parse(path).body if isinstance(node, ast.Assign | ast.AnnAssign)]
    names = [node for assignment in assignments for node in ast.walk(assignment) if isinstance(node, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def resized_source(source: Candidate, file: str, sizes: Mapping[str, Any]) -> Candidate:
    sizes = source.params | dict(sizes)
    loader = LOADER.format(file=file, sizes=dict(sorted(sizes.items())))
    return dataclasses.replace(source, sources=source.sources | {"kernel.py": loader}, params=sizes)


def stored_entry(source: Candidate) -> Any:
    """Import a stored problem from the user's cache, where it is written on first use."""
    folder = native.cache_folder() / "problems" / source.sha256
    for name, text in source.sources.items():
        if not (folder / name).exists():
            write_whole(folder / name, text)
    return import_entry(folder, source.entry)


def open_problem(source: Candidate) -> Problem:
    with blamed_on(source.name):
        try:
            problem = stored_entry(source)
            problem.module.get_inputs  # noqa: B018
        except AttributeError as error:
            if error.name not in NEEDED:
                raise
            raise KexpError(f"{source.name} has no {error.name}; a problem defines {', '.join(NEEDED)}.") from None
    return problem


@contextlib.contextmanager
def blamed_on(file: str) -> Iterator[None]:
    """Run a problem's code with stdout hidden and a memory limit, and report its errors as the user's."""
    try:
        with contextlib.redirect_stdout(io.StringIO()), _MemoryGuard(file):
            yield
    except KexpError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise TooLarge(f"{file} ran out of memory: {located(error).splitlines()[0]} {SMALLER}") from None
        raise KexpError(f"{file} raised {located(error).splitlines()[0]}") from None


def _result_elements(name: str, args: Any, kwargs: Mapping[str, Any]) -> int:
    """Estimate the result's size for ops whose result can be far larger than their two inputs."""
    x, other = args[:2]
    if name in PRODUCTS:
        return x.numel() * math.prod(other.shape[-2:]) // x.shape[-1] ** 2
    if re.fullmatch(r"conv(_transpose)?\dd", name):
        stride = int(np.prod(np.broadcast_to(args[3] if len(args) > 3 else kwargs.get("stride", 1), other.dim() - 2)))
        places = x.numel() // x.shape[1 - other.dim()]
        return places * other.shape[1] * stride if "transpose" in name else places * other.shape[0] // stride
    return math.prod(np.broadcast_shapes(x.shape, other.shape)) if name in BROADCASTS else 0


class _MemoryGuard(TorchFunctionMode):
    """Sums the requested allocations, and raises before one that would make validation run out of memory."""

    def __init__(self, file: str) -> None:
        super().__init__()
        self.file, self.elements, self.free_bytes = file, 0, host.available_bytes()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = all_keywords(func, kwargs)
        if any(func is getattr(torch, name) for name in FACTORIES):
            size = kwargs.get("size") or next((arg for arg in args if isinstance(arg, tuple | list)), args)
            self.elements += math.prod(size) if all(isinstance(part, int) for part in size) else 0
            self._admit(self.elements)
        elif len(args) > 1 and all(torch.is_tensor(arg) and arg.dim() for arg in args[:2]):
            with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):  # torch will report bad shapes better
                self._admit(_result_elements(getattr(func, "__name__", ""), args, kwargs))
        return func(*args, **kwargs)

    def _admit(self, elements: int) -> None:
        if (needed := elements * BYTES_PER_ELEMENT) > self.free_bytes:
            raise TooLarge(
                f"{self.file} needs at least {needed / 2**30:,.1f} GiB of memory to be validated, and "
                f"{self.free_bytes / 2**30:.1f} GiB is free. {SMALLER}"
            )
