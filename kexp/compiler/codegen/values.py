"""Tracks where each value of a flat forward lies, as a variable for torch and as an address for kernels."""

from typing import Any

import sympy

from kexp.compiler.codegen import schedule
from kexp.compiler.codegen.schedule import Address
from kexp.compiler.ir import VIEWS, Dim, Graph, Step, leaves
from kexp.compiler.layouts import Dims, Layout, as_transposed, dense_strides, is_dense, viewed
from kexp.compiler.printer import Call, Var, with_variables
from kexp.compiler.shapes import equal, plain, same_shape
from kexp.kernels.spec import RowKernel
from kexp.runtime import sequence
from kexp.runtime.guards.paths import AttrPath, path_text

THREADS = Var("threads")  # a parameter of the forward
MAX_COPIED_RANK = 4  # that of `copy_rows`


def path_name(path: AttrPath) -> str:
    if any(isinstance(key, tuple) for key in path):
        return path_text(path)
    return "_".join(map(str, ("self", *path, *([] if path else ["module"]))))


class Values:
    """Asking for a value adds the instructions that make it to the schedule."""

    def __init__(self, graph: Graph, known: dict[sympy.Symbol, Dim], keep_layouts: bool) -> None:
        self.known, self.keep_layouts = known, keep_layouts
        self.schedule, self.users = schedule.Schedule(), graph.users()
        self._variables: dict[Step, Var] = {}
        self._layouts: dict[Step, Layout] = {}
        self._gathered: dict[Step, Layout] = {}  # contiguous copies of views of kernels' results
        self._broadcast: dict[tuple[Step, Dims], Layout] = {}
        self._addressed: set[Var] = set()

    # Values as Python sees them

    def statement(self, step: Step) -> None:
        add, call, is_light = self.schedule.add, Call.of(step, self.variable), step.kind == "python"
        if step.dtype is None and step.declares:
            add(schedule.Assign(step.declares[0], call, step.may_raise, is_light))
        else:
            value = self._variables[step] = self.schedule.fresh()
            add(schedule.Assign(value, call, step.may_raise, is_light))
            if step.kind == "python" and step.dtype is not None:
                self.schedule.require("fits({}, {}, {}, {})", value, step.dtype, len(step.shape), step.detail)
            if step.declares:
                add(schedule.ReadSizes(value, step.declares, tuple(x for x in step.declares if x not in self.known)))
        if settled := [(symbol, self.known[symbol]) for symbol in step.declares if symbol in self.known]:
            self.schedule.require(" and ".join(["{} == {}"] * len(settled)), *leaves(settled))

    def variable(self, step: Step) -> Var:
        """The variable that holds the step's value, with eager's strides if they can be observed."""
        tensor, layout = self._as_made(step), self._layouts.get(step)
        is_buffer = layout is not None and layout.is_buffer and layout.base == tensor
        if step.strides is None or (layout and is_buffer and same_shape(layout.strides, step.strides)):
            return tensor
        if step.kind == "narrow":  # a part of a merged GEMM, which in eager has memory of its own
            return self.schedule.once("{}.clone(memory_format=torch.contiguous_format)", tensor)
        if is_dense(step.shape, step.strides) and (copy := self._untransposed(step)):
            return copy.base
        if not is_buffer and is_dense(step.shape, step.strides):
            return self.schedule.once("{}.contiguous()", tensor)
        return self.schedule.once("restrided({}, {})", tensor, step.strides)

    def _as_made(self, step: Step) -> Var:
        """A view is made only now, when torch turns out to need it."""
        if step.kind == "weight":
            return self.schedule.bind(path_name(step.detail), "value", step.detail)
        if step.kind == "bound":
            kind, spec = step.detail
            words = path_name(spec) if kind == "value" else spec[1] if kind == "class" else f"bound_{kind}"
            return self.schedule.bind(words, kind, spec)
        if step not in self._variables:
            layout = self._view_layout(step)
            if layout and layout.is_buffer and (step.kind != "contiguous" or is_dense(step.shape, layout.strides)):
                strides = layout.strides
                if step.strides and is_dense(step.shape, step.strides) and is_dense(step.shape, strides):
                    strides = step.strides  # those of axes of size 1 can make torch take it for channels-last
                function, args = "{}.as_strided({}, {}, {})", (layout.base, step.shape, strides, layout.offset)
            else:
                function, args = step.function, with_variables(step.args, self.variable)
            self._variables[step] = self.schedule.once(function, *args)
        return self._variables[step]

    # Values as kernels see them

    def layout(self, step: Step) -> Layout:
        if step not in self._layouts:
            if step.kind == "weight":
                base = self.schedule.bind(path_name(step.detail), "address", step.detail)
                self._layouts[step] = Layout(base, dense_strides(step.shape))
            else:
                self._layouts[step] = self._view_layout(step) or self.copied(self._as_made(step), step.shape)
        return self._layouts[step]

    def _view_layout(self, step: Step) -> Layout | None:
        if not self.keep_layouts or step.kind not in VIEWS:
            return None
        layout = viewed(step, self.layout(step.args[0]))
        return viewed(step, copy) if not layout and (copy := self._untransposed(step.args[0])) else layout

    def _untransposed(self, step: Step) -> Layout | None:
        """A contiguous copy of a kernel's result that is channels-last or transposed. torch's own is slower."""
        layout = self._layouts.get(step) or self._view_layout(step)
        if not layout or not layout.is_buffer or is_dense(step.shape, layout.strides):
            return None
        if step not in self._gathered and (sizes := as_transposed(step.shape, layout.strides)):
            assert step.dtype is not None
            self._gathered[step] = copy = Layout(self.schedule.fresh(), dense_strides(step.shape), is_buffer=True)
            self.schedule.add(schedule.Allocate(copy.base, step.shape, None, step.dtype))
            addresses = self.address(step, layout), Address(copy.base)
            self.call(self.function("run_transpose", sequence.FILE), *addresses, *sizes, step.dtype.itemsize, THREADS)
        return self._gathered.get(step)

    def copied(self, tensor: Var, shape: Dims) -> Layout:
        """It costs nothing where the tensor turns out to be contiguous."""
        base = self.schedule.once("{}.contiguous()", tensor)
        self._read_address(base)
        return Layout(base, dense_strides(shape))

    def _read_address(self, tensor: Var) -> None:
        if tensor not in self._addressed:
            self._addressed.add(tensor)
            self.schedule.add(schedule.Assign(Address(tensor), Call("{}.data_ptr()", (tensor,)), is_light=True))

    def address(self, step: Step, layout: Layout) -> Address:
        assert step.dtype is not None
        return Address(layout.base, self.size(layout.offset * step.dtype.itemsize))

    def size(self, dim: Dim) -> Any:
        """A compound size is computed once, into a variable."""
        dim = plain(dim)
        return dim if isinstance(dim, int | sympy.Symbol) else self.schedule.once("{}", dim, is_size=True)

    def dense(self, step: Step, shape: Dims | None = None) -> Address:
        """The address of the step's value as a contiguous tensor, of `shape` where it may broadcast to that."""
        if shape is not None and not same_shape((1,) * (len(shape) - len(step.shape)) + step.shape, shape):
            expanded = self.schedule.once("{}.expand({})", self.variable(step), shape)
            return self.address(step, self.copied(expanded, shape))
        layout = self.layout(step)
        if is_dense(step.shape, layout.strides):
            return self.address(step, layout)
        if copy := self._untransposed(step):
            return Address(copy.base)
        if not (layout.is_buffer and layout.strides[-1] == 1 and len(step.shape) <= MAX_COPIED_RANK):
            return self.address(step, self.copied(self.variable(step), step.shape))
        if step not in self._gathered:  # such as the first token of each sequence, which a pooler takes
            assert step.dtype is not None
            self._gathered[step] = copy = Layout(self.schedule.fresh(), dense_strides(step.shape))
            self.schedule.add(schedule.Allocate(copy.base, step.shape, None, step.dtype))
            self._copy_rows(step, self.address(step, layout), layout.strides, copy)
        return Address(self._gathered[step].base)

    def broadcast(self, step: Step, shape: Dims) -> Address:
        """Like `dense`, for a small tensor: with no torch call, but a copy even where the sizes turn out equal."""
        if same_shape((1,) * (len(shape) - len(step.shape)) + step.shape, shape) or len(step.shape) > len(shape):
            return self.dense(step, shape)
        if (step, shape) not in self._broadcast:
            assert step.dtype is not None
            address, strides = self.strided(step)
            self._broadcast[step, shape] = copy = Layout(self.schedule.fresh(), dense_strides(shape))
            self.schedule.add(schedule.Allocate(copy.base, shape, None, step.dtype))
            expanded = Step("expand", shape=shape, dtype=step.dtype)
            self._copy_rows(expanded, address, self.expanded_strides(step.shape, strides, shape), copy)
        return Address(self._broadcast[step, shape].base)

    def expanded_strides(self, own: Dims, strides: Dims, shape: Dims) -> Dims:
        """Those of a tensor of the shape `own` once it is expanded to `shape`, with a guard that it can be."""
        found: list[Any] = [0] * (len(shape) - len(own))
        for dim, stride, full in zip(own, strides, shape[len(found) :], strict=True):
            if dim != 1 and not equal(dim, full):  # only the call shows whether it broadcasts
                self.schedule.require("{} in (1, {})", dim, full)
                stride = self._symbol("({} > 1) * {}", dim, self.size(stride))
            found.append(0 if dim == 1 else stride)
        return tuple(found)

    def _symbol(self, expression: str, *args: Any) -> sympy.Symbol:
        """A size that is read at run time, and that other sizes can be computed from."""
        symbol = sympy.Symbol(self.schedule.fresh(is_size=True).name)
        self.schedule.add(schedule.Assign(symbol, Call(expression, args), is_light=True))
        return symbol

    def strided(self, step: Step) -> tuple[Address, Dims]:
        """An address and strides, the last of which is 1."""
        layout = self.layout(step)
        if layout.strides[-1] != 1:
            layout = self.copied(self.variable(step), step.shape)
        return self.address(step, layout), layout.strides

    def as_it_lies(self, step: Step) -> tuple[Address, Dims]:
        """An address and any strides, with no copy. Those of a value that torch made are read at run time."""
        base = step
        while base.kind in VIEWS and base.kind != "contiguous":
            base = base.args[0]
        if base in self._layouts and self._layouts[base].is_buffer:
            return self.address(step, layout := self.layout(step)), layout.strides
        self._read_address(tensor := self._as_made(step))
        axes = range(len(step.shape))
        return Address(tensor), tuple(self.schedule.once("{}.stride({})", tensor, axis, is_size=True) for axis in axes)

    def allocate(self, step: Step, strides: Dims | None = None) -> Address:
        assert step.dtype is not None
        tensor = self._variables[step] = self.schedule.fresh()
        self.schedule.add(schedule.Allocate(tensor, step.shape, strides, step.dtype))
        self._layouts[step] = Layout(tensor, strides or dense_strides(step.shape), is_buffer=True)
        return Address(tensor)

    def function(self, name: str, file: str) -> Var:
        return self.schedule.bind(name, "kernel", {"file": file, "function": name})

    def call(self, function: Var, *arguments: Any, may_raise: bool = False) -> None:
        args = tuple(self.size(one) if isinstance(one, sympy.Expr) else one for one in arguments)
        self.schedule.add(schedule.KernelCall(function, args, may_raise))

    def append(self, step: Step) -> None:
        (holder, key, old, new), (_, heads, _, size) = step.args, step.shape
        source = self.strided(new)
        tensor = self.schedule.fresh()
        args = (self.variable(holder), key, self.variable(old), new.shape[2])
        grown = Call(f"grown({step.detail}, {{}}, sys.getrefcount({{}}), {{}})", args)
        self.schedule.add(schedule.Assign(tensor, grown, is_light=True))
        head_stride = self._symbol("{}.stride()[1]", tensor)
        self._read_address(tensor)
        self._variables[step], self._layouts[step] = tensor, Layout(tensor, (heads * head_stride, head_stride, size, 1))
        self._copy_rows(new, *source, self._layouts[step], first=old.shape[2])

    def look_up(self, step: Step) -> None:
        """An embedding's rows. The table is read where it lies, so an edit of one row needs no `refresh`."""
        assert step.dtype is not None
        indices, table = map(self.variable, step.args)
        strides = tuple(self._symbol("{}.stride()[{}]", indices, axis) for axis in range(len(step.args[0].shape)))
        step.shape = self._as_read(step)
        missing = 3 - len(step.shape)
        strides = self.expanded_strides(step.args[0].shape, strides, step.shape[:-1])
        self._read_address(indices)
        self.call(
            self.schedule.bind("run_look_up", "kernel", {"file": sequence.FILE, "function": "look_up"}),
            *(self._symbol("{}.data_ptr()", table), *step.args[1].shape),
            *(*(self._symbol("{}.stride()[{}]", table, axis) for axis in (0, 1)), step.dtype.itemsize),
            *(Address(indices), *(1,) * missing, *step.shape[:-1], *(0,) * missing, *strides),
            *(self.allocate(step), THREADS),
            may_raise=True,
        )

    def _as_read(self, step: Step) -> Dims:
        """The shape that its one reader broadcasts it to, as a batch does its positions; or else its own."""
        match self.users[step]:
            case [Step(kind="kernel", detail=RowKernel() as spec) as user] if step.strides is None:
                roles = {role for arg, (role, _) in zip(user.args, spec.formula.operands, strict=True) if arg is step}
                fits = len(step.shape) <= len(user.shape) <= 3 and equal(step.shape[-1], user.shape[-1])
                if roles == {"element"} and fits and self.schedule.has_sizes(user.shape):
                    return user.shape
        return step.shape

    def _copy_rows(self, step: Step, source: Address, strides: Dims, target: Layout, first: Dim = 0) -> None:
        assert step.dtype is not None
        missing, itemsize = MAX_COPIED_RANK - len(step.shape), step.dtype.itemsize
        steps, target_steps = ((0,) * missing + tuple(x * itemsize for x in one) for one in (strides, target.strides))
        *counts, width = (1,) * missing + step.shape
        self.call(
            self.schedule.bind("run_copy_rows", "kernel", {"file": sequence.FILE, "function": "copy_rows"}),
            *(source, *steps[:3], Address(target.base), *target_steps[:2], first, *counts, width * itemsize, THREADS),
        )
