"""Renders a row program without reductions as a C++ epilogue, which a GEMM applies to each output vector."""

from dataclasses import dataclass

from kexp.kernels.cpp.rows.passes import C_TYPES, Statements, c_type
from kexp.kernels.rowir.leading import epilogue_declines
from kexp.kernels.rowir.nodes import Operand, Plan, Program
from kexp.kernels.rowir.rendering import epilogue_operands

INDEX = "column_index(column)"
READS = {
    "element": "load({}_data + row * width + column, count)",
    "column": "load({}_data + column, count)",
    "row": "broadcast({}_data + row)",
    "scalar": "broadcast({}_data)",
}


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
    column_statements: tuple[str, ...] = ()  # they compute what all rows share
    columns: tuple[tuple[str, str], ...] = ()  # the C++ type and name of each such value, which `own` has as a member


def render_epilogue(plan: Plan | None, hoists_columns: bool = False) -> Epilogue:
    if plan is None:
        return Epilogue()
    [stage], product = plan.stages, plan.inputs[0]
    program, [output] = stage.program, stage.program.outputs
    read = epilogue_operands(plan)

    def load(operand: Operand) -> str:
        return READS[operand.kind].format(operand.name) if operand in read else "product"

    by_column, shared = Statements(program, load, INDEX), _shared_by_rows(program) if hoists_columns else []
    names = by_column.compute(shared)
    block = Statements(program, load, INDEX, {place: f"own.{name}" for place, name in zip(shared, names, strict=True)})
    last = program.nodes[output.node]
    is_rounded_by_store = (last.op, last.value) == ("cast", output.dtype)
    [result] = block.compute(last.args if is_rounded_by_store else [output.node])
    pointers = [Field(f"const {C_TYPES[x.dtype]}*", f"{x.name}_data", f"{name}.data_ptr()") for x, name in read.items()]
    numbers = [Field("float", f"{name}_value", text) for name, text in zip(program.numbers, stage.numbers, strict=True)]
    return Epilogue(
        parameters=plan.parameters[1:],
        declines=tuple(epilogue_declines(plan)),
        tensors=tuple(dict.fromkeys(read.values())),
        streamed=tuple(f"{operand.name}_data" for operand in read if operand.kind == "element"),
        fields=(*pointers, *numbers),
        statements=tuple(block.lines),
        result=result,
        dtype=None if output.dtype == product.dtype else output.dtype,
        column_statements=tuple(by_column.lines),
        columns=tuple((c_type(program.nodes[place]), name) for place, name in zip(shared, names, strict=True)),
    )


def _shared_by_rows(program: Program) -> list[int]:
    """The values that vary at most by column, and that a value for each element uses."""
    shared = {place for place, node in enumerate(program.nodes) if node.kind in ("column", "scalar")}
    used = {arg for place, node in enumerate(program.nodes) if place not in shared for arg in node.args}
    return sorted(place for place in shared & used if program.nodes[place].op != "constant")
