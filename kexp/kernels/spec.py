"""What a kernel computes, whichever back end builds it. Specs are frozen and hashable, and are the keys of kernels.

A model is lowered to `Gemm`, `Conv`, `Attention`, `Rope`, `RowKernel` and the specs of `layer_specs`. Each gives the
`workload` that validates and searches it, and `spec_of` that workload is the same spec again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from kexp import ops
from kexp.kernels import layer_specs
from kexp.kernels.conv_spec import Conv
from kexp.kernels.family import Unfit
from kexp.kernels.formula import Formula, epilogue_plan, row_plan
from kexp.kernels.rowir import NotARowProgram, trace
from kexp.kernels.rowir.leading import split, trace_epilogue
from kexp.kernels.rowir.nodes import Plan
from kexp.records import OpSpec, Shape, Workload


@dataclass(frozen=True)
class Layer:
    """Becomes the function `name(x, weight, bias, *operands)`, which is `epilogue(x @ weight.T + bias, *operands)`.

    It handles any M, N and K that its epilogue does, and `bias` may be None.
    """

    name: str
    epilogue: Plan | None = None
    transposed: bool = False  # the weight is given as KxN
    constant: bool = True  # the weight may be packed once; otherwise it is read anew on each call


@dataclass(frozen=True)
class GemmChain:
    """An op that is made of GEMMs. `entry` is source that defines `kernel` from the layers and from `rest`."""

    dtype: str
    title: str
    layers: tuple[Layer, ...]
    entry: str = "kernel = linear"
    rest: "tuple[RowOp, Shape] | None" = None  # in Triton, a row kernel that follows, and its largest input's shape
    precision: str = "exact"  # of the products; in int8 a layer takes `smoothing` after `bias`


@dataclass(frozen=True)
class Gemm:
    """`epilogue(x @ weight.T + bias, *operands)`, with a constant NxK weight."""

    dtype: str
    n: int
    k: int
    has_bias: bool
    epilogue: Formula | None = None
    precision: str = "exact"  # or bfloat16 or int8: what x and the weight are rounded to

    @property
    def label(self) -> str:
        fused = f", then {'+'.join(self.epilogue.names)}" if self.epilogue else ""
        name = "linear" if self.precision == "exact" else f"{self.precision} linear"
        return f"{name} {self.k} to {self.n}{'' if self.has_bias else ', no bias'}{fused}"

    @property
    def chain(self) -> GemmChain:
        title, formula = f"{self._op_name}: {ops.load(OpSpec(self._op_name)).formula}", self.epilogue
        layer = Layer("linear", epilogue_plan(formula) if formula else None)
        title += f", then\n{formula.text}" if formula else ""
        return GemmChain(self.dtype, title, (layer,), precision=self.precision)

    @property
    def _op_name(self) -> str:
        return "linear" if self.precision == "exact" else f"linear_{self.precision}"

    def workload(self, rows: int) -> Workload:
        options: dict[str, Any] = {"has_bias": self.has_bias}
        if self.epilogue:
            options |= {"formula": self.epilogue.to_json(), "gemm": True}
            options |= {} if self.precision == "exact" else {"precision": self.precision}
        return Workload(
            OpSpec("fused" if self.epilogue else self._op_name, options), (rows, self.n, self.k), self.dtype
        )


@dataclass(frozen=True)
class Attention:
    dtype: str
    heads: int
    size: int  # of a head
    group: int  # query heads for each KV head
    mask: str | None  # causal, boolean or additive
    cached: bool  # the keys have a length of their own

    @property
    def label(self) -> str:
        how = "causal " if self.mask == "causal" else "masked " if self.mask else ""
        return f"{how}attention, {self.heads} heads of {self.size}{', keys of another length' if self.cached else ''}"

    def workload(self, rows: int) -> Workload:
        kind = {"boolean": "padding", "additive": "additive"}.get(self.mask or "")
        options = {"is_causal": self.mask == "causal", "scale": None, "mask_kind": kind}
        op = OpSpec("attention", options | {"keys": 2 * rows if self.cached else None, "group": self.group})
        return Workload(op, (1, self.heads, rows, self.size), self.dtype)


@dataclass(frozen=True)
class Rope:
    dtype: str
    heads: int
    size: int
    interleaved: bool = False

    @property
    def label(self) -> str:
        return f"rope, {self.heads} heads of {self.size}"

    @property
    def title(self) -> str:
        return _title(self.workload(1))

    def workload(self, rows: int) -> Workload:
        op = OpSpec("rope_interleaved" if self.interleaved else "rope")
        return Workload(op, (1, self.heads, rows, self.size), self.dtype)


@dataclass(frozen=True)
class RowKernel:
    """A model's fused elementwise steps and reductions. Its operands may have several dtypes."""

    formula: Formula

    @property
    def dtype(self) -> str:
        """The narrowest, which sets the tolerance."""
        halves = [dtype for _, dtype in self.formula.operands if dtype in ops.DTYPES and dtype != "float32"]
        return halves[0] if halves else "float32"

    @property
    def label(self) -> str:
        return self.formula.label

    @property
    def name(self) -> str:
        return self.label.split()[0][:40]

    @property
    def title(self) -> str:
        return f"\n{self.formula.text}"

    @property
    def plan(self) -> Plan:
        plan = row_plan(self.formula)
        assert plan is not None
        return plan

    def workload(self, rows: int) -> Workload:
        op = OpSpec("fused", {"has_bias": False, "formula": self.formula.to_json(), "gemm": False})
        return Workload(op, (-(-rows // (self.formula.channels or 1)), *self.formula.row_shape), self.dtype)


@dataclass(frozen=True)
class RowOp:
    """An op or a problem that is a row program."""

    dtype: str
    width: int
    name: str
    options: tuple[tuple[str, Any], ...]
    title: str
    plan: Plan = field(compare=False)

    @property
    def label(self) -> str:
        return "".join([f"{self.name} {self.width}", *(f", eps {eps:g}" for key, eps in self.options if key == "eps")])


@dataclass(frozen=True)
class TorchOp:
    """Any op, for the back ends that leave its arithmetic to PyTorch."""

    workload: Workload


LoweredSpec = Gemm | Conv | Attention | Rope | RowKernel | layer_specs.LayerSpec
KernelSpec = LoweredSpec | RowOp  # what a model's kernel can have been built for
Spec = KernelSpec | GemmChain | TorchOp


def spec_of(workload: Workload) -> tuple[Spec, Shape]:
    """The spec, and the shape to tune it for. Raises `Unfit`.

    That is MxNxK for GEMMs, BxHxSxD and the number of keys for attention, and otherwise the largest input's shape.
    """
    if templated := TEMPLATED.get(workload.op.name):
        keys = [workload.op.options["keys"] or workload.shape[2]] if workload.op.name == "attention" else []
        return templated(workload), (*workload.shape, *keys)
    op, arguments = ops.load(workload.op), ops.sample_arguments(workload, ops.timed_case(workload))
    if op.updates:
        raise Unfit(f"{op.name} updates {op.updates[0]} in place, which no generated kernel does")
    try:
        return _row_op(workload, op.name, op.formula, op.baseline, arguments)
    except NotARowProgram as first:
        try:
            return _linear_then_rows(workload, arguments)
        except NotARowProgram as second:
            message = f"{op.name} is not a row program: {first}. Nor is it a linear layer followed by one: {second}."
            raise Unfit(message) from None


def _title(workload: Workload) -> str:
    op = ops.load(workload.op)
    return f"{op.name}: {op.formula}"


def _row_op(workload: Workload, name: str, title: str, function: Any, arguments: Any) -> tuple[RowOp, Shape]:
    plan, options = trace(function, arguments), tuple(sorted(workload.op.options.items()))
    lead = tuple(arguments[plan.parameters.index(plan.lead)].shape)
    return RowOp(workload.dtype, math.prod(lead[-1:]), name, options, title, plan), lead


def _linear_then_rows(workload: Workload, arguments: tuple[Any, ...]) -> tuple[GemmChain, Shape]:
    """What follows the GEMM becomes its epilogue if it is elementwise, and otherwise a row kernel."""
    op = ops.load(workload.op)
    cut = split(op.baseline, arguments)
    examples = [cut.product, *(arguments[place] for place in cut.others)]
    operands = f"arg{cut.x}, arg{cut.weight}, {None if cut.bias is None else f'arg{cut.bias}'}"
    others = "".join(f", arg{place}" for place in cut.others)
    try:
        epilogue, rest, call = trace_epilogue(cut.rest, examples), None, f"linear({operands}{others})"
    except NotARowProgram:
        rest = _row_op(workload, "rest", "what follows the GEMM", cut.rest, examples)
        epilogue, call = None, f"rest(linear({operands}){others})"
    layer = Layer("linear", epilogue, cut.transposed, op.parameters[cut.weight] in op.constants)
    entry = f"def kernel({', '.join(f'arg{place}' for place in range(len(arguments)))}):\n    return {call}"
    shape = (math.prod(cut.product.shape[:-1]), cut.product.shape[-1], cut.depth)
    return GemmChain(workload.dtype, _title(workload), (layer,), entry, rest), shape


def _gemm(workload: Workload, epilogue: Formula | None = None, precision: str = "exact") -> Gemm:
    *_, n, k = workload.shape
    return Gemm(workload.dtype, n, k, workload.op.options["has_bias"], epilogue, precision)


def _fused(workload: Workload) -> LoweredSpec:
    if "affine" in workload.op.options:
        return layer_specs.SPECS["group_norm"](workload)
    if "kernel" in workload.op.options:
        return Conv.of(workload)
    formula = Formula.from_json(workload.op.options["formula"])
    if not workload.op.options["gemm"]:
        return RowKernel(formula)
    return _gemm(workload, formula, workload.op.options.get("precision", "exact"))


def _matmul(workload: Workload) -> GemmChain:
    layer, entry = Layer("linear", transposed=True, constant=False), "def kernel(a, b):\n    return linear(a, b, None)"
    return GemmChain(workload.dtype, _title(workload), (layer,), entry)


def _gated_mlp(workload: Workload) -> GemmChain:
    example = torch.empty(2, 3, dtype=ops.DTYPES[workload.dtype])
    gated = trace_epilogue(lambda up, gate: F.silu(gate) * up, [example, example])
    entry = (
        "def kernel(x, w_gate, w_up, w_down):\n"
        "    # A layer that is handed NotImplemented passes it on.\n"
        "    return linear(gated(x, w_up, None, linear(x, w_gate, None)), w_down, None)"
    )
    return GemmChain(workload.dtype, _title(workload), (Layer("linear"), Layer("gated", gated)), entry)


def _attention(workload: Workload) -> Attention:
    (_, heads, _, size), options = workload.shape, workload.op.options
    masked = options["mask_kind"] and ("boolean" if options["mask_kind"] in ("padding", "boolean") else "additive")
    mask = "causal" if options["is_causal"] else masked
    return Attention(workload.dtype, heads, size, options["group"], mask, options["keys"] is not None)


def _rope(workload: Workload) -> Rope:
    return Rope(workload.dtype, workload.shape[1], workload.shape[3], workload.op.name == "rope_interleaved")


# The ops that have templates of their own. Every other op is traced into a row program.
TEMPLATED: dict[str, Callable[[Workload], Spec]] = {
    "linear": _gemm,
    "linear_bfloat16": partial(_gemm, precision="bfloat16"),
    "linear_int8": partial(_gemm, precision="int8"),
    "conv": Conv.of,
    "conv_transpose": Conv.of,
    "fused": _fused,
    "matmul": _matmul,
    "gated_mlp": _gated_mlp,
    "attention": _attention,
    "rope": _rope,
    "rope_interleaved": _rope,
    **layer_specs.SPECS,
}
