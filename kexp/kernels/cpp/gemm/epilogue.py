"""Renders a row program without reductions as a C++ epilogue, which a GEMM applies to each output vector."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kexp.kernels.cpp.rows.passes import C_TYPES, Block
from kexp.kernels.rowir import Untraceable, trace
from kexp.kernels.rowir.leading import is_elementwise
from kexp.kernels.rowir.nodes import Operand

READS = {
    "element": "load({}_data + row * width + column, count)",
    "column": "load({}_data + column, count)",
    "row": "broadcast({}_data + row)",
    "scalar": "broadcast({}_data)",
}
# Names already used in a layer's Python function.
TAKEN = re.compile(r"x|weight|bias|[mnk]|[nk]_stride|leading|depth|panels")


@dataclass(frozen=True)
class Field:
    """One of an epilogue's run-time arguments."""

    type: str
    name: str
    value: str  # a Python expression


@dataclass(frozen=True)
class Epilogue:
    parameters: tuple[str, ...] = ()  # those after the GEMM's output
    declines: tuple[str, ...] = ()  # Python conditions on the parameters and on the GEMM's output `shape`
    tensors: tuple[str, ...] = ()
    streamed: tuple[str, ...] = ()  # the fields that are as large as the GEMM's output
    fields: tuple[Field, ...] = ()
    statements: tuple[str, ...] = ()
    result: str = "product"
    dtype: str | None = None  # of the result, if it differs from the GEMM's


PLAIN = Epilogue()


def trace_epilogue(function: Callable[..., Any], arguments: Sequence[Any]) -> Epilogue:
    """`function(product, *operands)`, given example arguments. Raises `Untraceable` unless it is elementwise."""
    clashes = any(map(TAKEN.fullmatch, inspect.signature(function).parameters))
    plan = trace((lambda *unnamed: function(*unnamed)) if clashes else function, arguments)
    if not is_elementwise(plan):
        raise Untraceable("it is not one elementwise function of the product")
    [stage], product = plan.stages, plan.inputs[0]
    program, [output] = stage.program, stage.program.outputs
    read = {
        operand: tensor
        for operand, tensor in zip(program.operands, stage.tensors, strict=False)
        if tensor != product.name
    }

    def load(operand: Operand) -> str:
        return READS[operand.kind].format(operand.name) if operand in read else "product"

    block = Block(program, load, index="__builtin_convertvector(lane_index() + int32_t(column), vec)")
    [result] = block.compute([output.node])
    return Epilogue(
        parameters=plan.parameters[1:],
        declines=(
            *(condition for condition in plan.declines if condition not in ("not shape", "not shape[-1]")),
            *(f"{x.name}.dtype is not torch.{x.dtype} or {x.name}.shape != {x.shape}" for x in plan.inputs[1:]),
        ),
        tensors=tuple(dict.fromkeys(read.values())),
        streamed=tuple(f"{operand.name}_data" for operand in read if operand.kind == "element"),
        fields=(
            *(
                Field(f"const {C_TYPES[x.dtype]}*", f"{x.name}_data", f"{tensor}.data_ptr()")
                for x, tensor in read.items()
            ),
            *(
                Field("float", f"{name}_value", value)
                for name, value in zip(program.numbers, stage.numbers, strict=True)
            ),
        ),
        statements=tuple(block.lines),
        result=result,
        dtype=None if output.dtype == product.dtype else output.dtype,
    )
