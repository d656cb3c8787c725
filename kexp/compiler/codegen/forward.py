"""Writes a rewritten graph as a flat forward: torch calls on tensors, and kernel calls on addresses."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import sympy

from kexp.compiler.codegen.kernels import Kernels
from kexp.compiler.codegen.listing import MISS, Line, Listing
from kexp.compiler.ir import VIEWS, Dim, Graph, Step
from kexp.compiler.layouts import Dims, Layout, dense_strides, is_dense, viewed
from kexp.compiler.passes.formulas import epilogue, row_plan
from kexp.compiler.printer import call_text, dim_text, value_text
from kexp.compiler.shapes import equal, plain, same_shape
from kexp.runtime.guards.paths import AttrPath, path_text


@dataclass(frozen=True)
class Forward:
    text: str
    bound: list[Any]
    kernel_calls: dict[str, int]  # by label


def write_forward(
    graph: Graph, known: dict[sympy.Symbol, Dim], kernels: Kernels, keep_layouts: bool, reuse_buffers: bool
) -> Forward:
    """Without `keep_layouts`, torch makes every view, and a kernel gets a contiguous copy of it."""
    writer = _Writer(graph, known, kernels, keep_layouts)
    for step in graph.steps:
        if step.kind in ("product", "rows", "attend", "rotate"):
            getattr(writer, step.kind)(step)
        elif step.kind == "replica" or step.kind not in (*VIEWS, "weight", "bound", "output", "write"):
            writer.statement(step)
    writes = [call_text(step, writer.name) for step in graph.steps if step.kind == "write"]
    for text in (*writes, f"return {value_text(graph.result, writer.name)}"):
        writer.listing.add(text)
    return Forward(*writer.listing.finish(reuse_buffers), dict(writer.calls))


def _path_name(path: AttrPath) -> str:
    if any(isinstance(key, tuple) for key in path):
        return path_text(path)
    return "_".join(map(str, ("self", *path, *([] if path else ["module"]))))


class _Writer:
    def __init__(self, graph: Graph, known: dict[sympy.Symbol, Dim], kernels: Kernels, keep_layouts: bool) -> None:
        self.graph, self.known, self.kernels, self.keep_layouts = graph, known, kernels, keep_layouts
        self.listing, self.users = Listing(), graph.users()
        self.calls = Counter[str]()
        self._names: dict[Step, str] = {}
        self._layouts: dict[Step, Layout] = {}
        self._addressed: set[str] = set()

    # Values as Python sees them

    def statement(self, step: Step) -> None:
        listing = self.listing
        if step.kind == "check":
            return listing.require(call_text(step, self.name))
        if step.kind == "promoted":
            self.calls[step.detail] += 1
        expression = call_text(step, self.name)
        symbols = [symbol.name for symbol in step.declares]
        if step.dtype is None and symbols:
            listing.lines.append(Line(f"{symbols[0]} = {expression}", (*symbols,), may_raise=step.may_raise))
        else:
            name = self._names[step] = listing.let(expression, may_raise=step.may_raise)
            if step.kind == "python" and step.dtype is not None:
                listing.add(f"if not fits{self._text((step, step.dtype, len(step.shape), step.detail))}: {MISS}")
            if symbols:
                free = " and ".join(symbol.name for symbol in step.declares if symbol not in self.known)
                nonzero = f"\nif not ({free}): {MISS}" if free else ""
                listing.add(f"{', '.join(symbols)}{',' * (len(symbols) == 1)} = {name}.shape{nonzero}", *symbols)
        if settled := [
            f"{symbol} == {dim_text(self.known[symbol])}" for symbol in step.declares if symbol in self.known
        ]:
            listing.require(" and ".join(settled))
        return None

    def name(self, step: Step) -> str:
        """The variable that holds the step's value, with eager's strides if they can be observed."""
        tensor, layout = self._as_made(step), self._layouts.get(step)
        is_buffer = layout is not None and layout.is_buffer and layout.base == tensor
        if step.strides is None or (layout and is_buffer and same_shape(layout.strides, step.strides)):
            return tensor
        if step.kind == "narrow":  # a part of a merged product, which in eager has memory of its own
            return self.listing.once(f"{tensor}.clone(memory_format=torch.contiguous_format)")
        if not is_buffer and is_dense(step.shape, step.strides):
            return self.listing.once(f"{tensor}.contiguous()")
        return self.listing.once(f"restrided({tensor}, {self._text(step.strides)})")

    def _as_made(self, step: Step) -> str:
        """A view is made only now, when torch turns out to need it."""
        if step.kind == "weight":
            return self.listing.bind(_path_name(step.detail), "value", step.detail)
        if step.kind == "bound":
            kind, spec = step.detail
            words = _path_name(spec) if kind == "value" else spec[1] if kind == "class" else f"bound_{kind}"
            return self.listing.bind(words, kind, spec)
        if step not in self._names:
            layout = self._view_layout(step)
            if layout and layout.is_buffer and (step.kind != "contiguous" or is_dense(step.shape, layout.strides)):
                arguments = self._text((step.shape, layout.strides, layout.offset))
                self._names[step] = self.listing.once(f"{layout.base}.as_strided{arguments}")
            else:
                self._names[step] = self.listing.once(call_text(step, self.name))
        return self._names[step]

    def _text(self, value: Any) -> str:
        return value_text(value, self.name)

    # Values as kernels see them

    def layout(self, step: Step) -> Layout:
        if step not in self._layouts:
            if step.kind == "weight":
                base = self.listing.bind(_path_name(step.detail), "address", step.detail, "_at").removesuffix("_at")
                self._layouts[step] = Layout(base, dense_strides(step.shape))
            else:
                self._layouts[step] = self._view_layout(step) or self._copied(self._as_made(step), step.shape)
        return self._layouts[step]

    def _view_layout(self, step: Step) -> Layout | None:
        return viewed(step, self.layout(step.args[0])) if self.keep_layouts and step.kind in VIEWS else None

    def _copied(self, tensor: str, shape: Dims) -> Layout:
        """It costs nothing where the tensor turns out to be contiguous."""
        base = self.listing.once(f"{tensor}.contiguous()")
        if base not in self._addressed:
            self._addressed.add(base)
            self.listing.add(f"{base}_at = {base}.data_ptr()", f"{base}_at")
        return Layout(base, dense_strides(shape))

    def _address(self, step: Step, layout: Layout) -> str:
        assert step.dtype is not None
        return f"{layout.base}_at" + (f" + {self._size(layout.offset * step.dtype.itemsize)}" if layout.offset else "")

    def _size(self, dim: Dim) -> str:
        dim = plain(dim)
        return str(dim) if isinstance(dim, int | sympy.Symbol) else self.listing.once(dim_text(dim), "n")

    def _dense(self, step: Step, shape: Dims | None = None) -> str:
        """The address of the step's value as a contiguous tensor, of `shape` where it may broadcast to that."""
        if shape is not None and not same_shape((1,) * (len(shape) - len(step.shape)) + step.shape, shape):
            spread = self.listing.once(f"{self.name(step)}.expand({self._text(shape)})")
            return self._address(step, self._copied(spread, shape))
        layout = self.layout(step)
        if not is_dense(step.shape, layout.strides):
            layout = self._copied(self.name(step), step.shape)
        return self._address(step, layout)

    def _strided(self, step: Step) -> tuple[str, Dims]:
        """An address and strides, the last of which is 1."""
        layout = self.layout(step)
        if layout.strides[-1] != 1:
            layout = self._copied(self.name(step), step.shape)
        return self._address(step, layout), layout.strides

    def _allocate(self, step: Step, strides: Dims | None = None) -> str:
        assert step.dtype is not None
        name, shape = self.listing.fresh(), self._text(step.shape)
        made = f"empty({shape}" if strides is None else f"empty_strided({shape}, {self._text(strides)}"
        text = f"{name} = torch.{made}, dtype={step.dtype})\n{name}_at = fresh_address({name})"
        self.listing.add(text, name, f"{name}_at", nbytes=dim_text(math.prod(step.shape) * step.dtype.itemsize))
        self._names[step] = name
        self._layouts[step] = Layout(name, strides or dense_strides(step.shape), is_buffer=True)
        return f"{name}_at"

    def _operands(self, steps: tuple[Step, ...], roles: Any, space: Dims, first: int = 0) -> dict[str, str]:
        """Addresses, by the names of a formula's parameters."""
        return {
            f"{kind}{place}": self._dense(step, space if kind == "element" else None)
            for place, (step, (kind, _)) in enumerate(zip(steps, roles[first:], strict=True), first)
        }

    def _call(self, labels: tuple[str, ...], function: str, *arguments: Any) -> None:
        texts = [
            one if isinstance(one, str) else repr(one) if isinstance(one, float) else self._size(one)
            for one in arguments
        ]
        self.calls.update(labels)
        self.listing.add(f"{function}({', '.join(texts)})")

    # Kernel calls. Each line of arguments follows the kernel's C++ signature.

    def product(self, step: Step) -> None:
        product, x = step.detail, step.args[0]
        assert x.dtype is not None
        spec, fields = self.kernels.product(product, x.dtype, step.shape[-1]), []
        if product.formula and (folded := epilogue(product.formula)):
            operands = self._operands(step.args[1:], product.formula.operands, step.shape, first=1)
            fields = [operands[field.value.removesuffix(".data_ptr()")] for field in folded.fields]
        owners = [path[:-1] or path for path in product.weights]
        words = "_".join([_path_name(owners[0]), *(str(path[-1]) for path in owners[1:3])])
        arguments = (self._dense(x), math.prod(x.shape[:-1]), "threads", self._allocate(step), *fields)
        self._call(product.labels, self.listing.bind(words, "product", spec), *arguments)

    def rows(self, step: Step) -> None:
        formula, plan = step.detail, row_plan(step.detail)
        assert plan is not None
        spec, addresses = self.kernels.rows(formula, plan), self._operands(step.args, formula.operands, step.shape)
        addresses |= {plan.results[output.args[1]]: self._allocate(output) for output in self.users[step]}
        self._call(
            (formula.label,),
            self.listing.bind(f"run_{spec['function'].removesuffix('_rows')}", "kernel", spec),
            *(addresses[tensor] for tensor in plan.stages[0].tensors),
            *(math.prod(step.shape[:-1]), step.shape[-1], "threads", 0, False),
        )

    def attend(self, step: Step) -> None:
        (q, k, v, mask), (batch, heads, queries, size) = step.args, step.shape
        spec, key_block = self.kernels.attention(step.detail, q.dtype)
        tensors = [part for address, strides in map(self._strided, (q, k, v)) for part in (address, *strides[:3])]
        masking = self._mask(mask, (batch, heads, queries, k.shape[2])) if mask else (0, False, 0, 0, 0)
        strides = (queries * heads * size, size, heads * size, 1)  # token by token, as the next product reads it
        if step.strides and step.strides[-1] == 1:
            strides = step.strides
        scale = q.shape[3] ** -0.5 if step.kwargs["scale"] is None else float(step.kwargs["scale"])
        self._call(
            (step.detail,),
            self.listing.bind("run_attention", "kernel", spec),
            *(*tensors, self._allocate(step, strides), *strides[:3], *masking),
            *(batch, heads, heads // k.shape[1], queries, k.shape[2], q.shape[3], size),
            *(bool(step.kwargs["is_causal"]), scale, key_block, "threads"),
        )

    def _mask(self, mask: Step, scores: Dims) -> tuple[Any, ...]:
        if not equal(mask.shape[-1], scores[-1]):
            self.listing.require(f"{dim_text(mask.shape[-1])} == {dim_text(scores[-1])}")
        (address, strides), missing = self._strided(mask), 4 - len(mask.shape)
        steps = [
            0
            if dim == 1
            else stride
            if equal(dim, full)
            else self.listing.once(f"({dim} > 1) * {self._size(stride)}", "n")
            for dim, stride, full in zip(
                (1,) * missing + mask.shape, (0,) * missing + strides, scores[:3], strict=False
            )
        ]
        return address, not (mask.dtype and mask.dtype.is_floating_point), *steps

    def rotate(self, step: Step) -> None:
        """All the batch's tokens go to the kernel as one sequence, so that each may have a position of its own."""
        (x, cos, sin), (batch, heads, length, size) = step.args, step.shape
        address, (batch_stride, head_stride, token_stride, _) = self._strided(x)
        token_stride = batch_stride if length == 1 else token_stride
        if batch != 1 and not equal(batch_stride, length * token_stride):
            address = self._address(x, self._copied(self.listing.once(f"{self.name(x)}.transpose(1, 2)"), x.shape))
            head_stride, token_stride = size, heads * size
        tables = [self._dense(table, (batch, 1, length, size)) for table in (cos, sin)]
        self._call(
            (step.detail,),
            self.listing.bind("run_rope", "kernel", self.kernels.rope(step.detail, x.dtype)),
            *(address, *tables, self._allocate(step, (length * size, batch * length * size, size, 1))),
            *(1, heads, batch * length, size, 0, head_stride, token_stride, "threads", False),
        )
