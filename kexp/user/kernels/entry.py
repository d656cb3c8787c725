"""Generates the wrapper around a user's kernel, which declines any call that the kernel does not support."""

from collections.abc import Mapping
from typing import Any

import torch

from kexp import ops
from kexp.records import Workload
from kexp.user.kernels.declarations import LIMITS, Declared
from kexp.user.problem import define

HEADER = """from pathlib import Path

from kexp.runtime.imports import import_local
"""

# For a kernel that returns an updated argument's new values. Any other kind of result is left for the validator.
WRITE_BACK = """

def _written_back(result, *updates):
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    for place, name, argument in updates:
        new = outputs[place] if place < len(outputs) else None
        fits = type(new) is torch.Tensor and (new.shape, new.dtype) == (argument.shape, argument.dtype)
        if fits and new is not argument:
            outputs[place] = argument.copy_(new)
            kernel.written_back = name if new.data_ptr() != argument.data_ptr() else None
    return tuple(outputs) if isinstance(result, tuple | list) else outputs[0]
"""


class Signature:
    """How a workload's op is called."""

    def __init__(self, workload: Workload) -> None:
        op, problem = ops.load(workload.op), workload.op.problem
        timed = zip(op.parameters, ops.sample_arguments(workload, ops.timed_case(workload)), strict=True)
        self.workload, self.names = workload, op.parameters
        self.shapes = {name: tuple(x.shape) for name, x in timed if torch.is_tensor(x)}
        resized = [case for case in ops.all_cases(workload) if case.sizes] if workload.varying else []
        # A problem's other sizes, by the shapes of the tensors there.
        self.resized = {
            tuple(tuple(x.shape) for x in ops.sample_arguments(workload, case) if torch.is_tensor(x)): case.sizes
            for case in resized
        }
        self.optional = [name for name, hint in op.baseline.__annotations__.items() if hint == torch.Tensor | None]
        self.tensors = [name for name in self.names if name in self.shapes or name in self.optional]
        self.weights = op.constants if problem else ()  # those of a problem's model
        self.inputs = [name for name in self.names if name not in self.weights]
        self.in_place = define(problem).in_place if problem else []  # those that its model changes incidentally
        self.updates = op.updates
        outputs = define(problem).outputs if problem and op.updates else ()
        # The updated arguments that its model also returns, by their places among its outputs.
        self.returned = {
            place: name
            for name, updated in zip(op.updates, outputs[-len(op.updates) :], strict=True)
            for place, output in enumerate(outputs[: -len(op.updates)])
            if output is updated
        }


def entry_source(
    signature: Signature, file: str, name: str, is_class: bool, declared: Declared, point: Mapping[str, Any]
) -> str:
    problem = signature.workload.op.problem
    sizes = f", {problem.params!r}" if problem and problem.params else ""
    setup = f'_theirs = getattr(import_local(Path(__file__).parent / "source", {file!r}{sizes}), {name!r})'
    keywords = [f"{key}={value!r}" for key, value in point.items()]
    if is_class and problem:
        header = problem.sources["kernel.py"]
        if signature.resized:
            header += "\nfrom kexp.runtime.problem import Resized\n"
            setup += f"\n_theirs = Resized({', '.join(['_problem', '_theirs', repr(signature.resized), *keywords])})"
        else:
            setup += f"\n_theirs = Solution({', '.join(['_problem', '_theirs', *keywords])})"
        call = f"_theirs.run([{', '.join(signature.inputs)}], [{', '.join(signature.weights)}])"
    elif is_class:
        header, call = HEADER, f"_theirs({', '.join(signature.names)})"
        setup += f"({', '.join(keywords)}).eval()"
    else:
        header, call = HEADER, f"_theirs({', '.join([*signature.names, *keywords])})"

    body = [line for test in _declines(signature, declared) for line in (f"if {test}:", "    return NotImplemented")]
    # Callers are promised that all other arguments stay as they are, so the copy is part of the kernel and its time.
    body += [
        f"{each} = {each}.clone()"
        for each in dict.fromkeys([*declared.in_place, *signature.in_place])
        if each not in signature.updates
    ]
    result = f"({', '.join(declared.in_place)}) if _result is None else _result" if declared.in_place else "_result"
    undeclared = {place: name for place, name in signature.returned.items() if name not in declared.in_place}
    if undeclared:
        setup = f"import torch\n\n{setup}\n{WRITE_BACK.rstrip()}"
        updates = ", ".join(f"({place}, {name!r}, {name})" for place, name in undeclared.items())
        result = f"_result if _result is {next(iter(undeclared.values()))} else _written_back({result}, {updates})"
    body += [f"return {call}"] if result == "_result" else [f"_result = {call}", f"return {result}"]
    lines = "".join(f"    {line}\n" for line in body)
    return f"{header}\n{setup}\n\n\ndef kernel({', '.join(signature.names)}):\n{lines}"


def _declines(signature: Signature, declared: Declared) -> list[str]:
    if signature.workload.dtype not in declared.dtypes:
        return [f"{signature.workload.dtype!r} not in {declared.dtypes!r}"]
    tests = [test.replace("{limit}", str(limit)) for key, test in LIMITS.items() if (limit := getattr(declared, key))]
    if declared.contiguous:
        tests.append("not {each}.is_contiguous()")
    tensors = [name for name in signature.tensors if name in signature.inputs]
    if (declared.same_dtype or "float32" not in declared.dtypes) and signature.workload.dtype != "float32":
        tests.append("str({each}.dtype) == 'torch.float32'")
    lines = []
    if declared.fixed_shape and signature.resized:
        shapes = "".join(f"{name}.shape, " for name in signature.shapes)
        lines.append(f"({shapes}) not in {(tuple(signature.shapes.values()), *signature.resized)}")
    for name in tensors if declared.fixed_shape and not signature.resized else []:
        shape = signature.shapes.get(name)
        lines.append(f"{name} is not None" if shape is None else _if_given(signature, name, f"{name}.shape != {shape}"))
    for test in tests:
        each = (_if_given(signature, name, test.format(lead=name, each=name)) for name in tensors)
        lines.append(" or ".join(each) if "{each}" in test else next(each))
    return lines


def _if_given(signature: Signature, name: str, test: str) -> str:
    return f"({name} is not None and {test})" if name in signature.optional else test
