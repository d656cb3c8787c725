"""Turns a lowered graph into a flat forward: torch calls on tensors, and kernel calls on addresses."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import sympy

from kexp.compiler.codegen import memory, python, schedule, sequences
from kexp.compiler.codegen.schedule import Address
from kexp.compiler.ir import VIEWS, Dim, Graph, Step, leaves
from kexp.compiler.kernels import Kernels
from kexp.compiler.layouts import Dims, Layout, as_transposed, channels_last_strides, dense_strides, is_dense, viewed
from kexp.compiler.printer import Call, Var, with_variables
from kexp.compiler.shapes import equal, plain, same_shape
from kexp.kernels.conv_spec import Conv
from kexp.kernels.cpp.conv import SUMS
from kexp.kernels.cpp.rows.render import stage_names
from kexp.kernels.formula import Formula, epilogue_plan
from kexp.kernels.layer_specs import Bmm, Cumsum, GroupNorm, Pool, Reduce
from kexp.kernels.spec import Attention, Gemm, Rope, RowKernel
from kexp.runtime import sequence
from kexp.runtime.guards.paths import AttrPath, path_text

THREADS = Var("threads")  # a parameter of the forward
MAX_COPIED_RANK = 4  # that of `copy_rows`

Params = dict[str, Any]  # of a kernel: its config, which its own launcher passes too


@dataclass(frozen=True)
class Forward:
    text: str
    bound: list[Any]

    @property
    def kernel_files(self) -> set[str]:
        """What the runtime loads for it: C++ files, and the entries of other kernels."""
        bound = sequence.flattened(self.bound)
        native = {spec["file"] for kind, spec in bound if kind in ("kernel", "product", "conv", "sequence")}
        native |= {spec["sums"] for kind, spec in bound if kind == "conv"}
        return native | {spec for kind, spec in bound if kind == "entry"}


def write_forward(graph: Graph, known: dict[sympy.Symbol, Dim], kernels: Kernels, rewrites: Collection[str]) -> Forward:
    """Without `keep_layouts`, torch makes every view, and a kernel gets a contiguous copy of it."""
    scheduler = _Scheduler(graph, known, kernels, "keep_layouts" in rewrites)
    instructions, slots = memory.plan_memory(memory.without_dead(scheduler.run()), "reuse_buffers" in rewrites)
    if "call_from_c" in rewrites and "reuse_buffers" in rewrites:  # or all of a sequence's values would be live at once
        instructions = sequences.gather(instructions)
    bound, texts = _bound_in(instructions, scheduler.schedule), []
    for one in (one for one in instructions if isinstance(one, schedule.KernelSequence)):
        own, name = _bound_in(one.calls, scheduler.schedule), f"calls_of_{one.function.name}"
        bound[one.function.name] = "sequence", {"file": sequence.FILE, "function": name, "bound": list(own.values())}
        texts.append(python.sequence_text(name, one, list(own), slots))
    text = python.forward_text(instructions, list(bound), scheduler.schedule.bound, slots)
    return Forward("\n\n".join([text, *texts]), list(bound.values()))


def _bound_in(instructions: Sequence[schedule.Instruction], whole: schedule.Schedule) -> dict[str, tuple[str, Any]]:
    needed = {operand.name for instruction in instructions for operand in schedule.used(instruction)}
    return {name: binding for name, binding in whole.bound.items() if name in needed}


def _path_name(path: AttrPath) -> str:
    if any(isinstance(key, tuple) for key in path):
        return path_text(path)
    return "_".join(map(str, ("self", *path, *([] if path else ["module"]))))


class _Scheduler:
    def __init__(self, graph: Graph, known: dict[sympy.Symbol, Dim], kernels: Kernels, keep_layouts: bool) -> None:
        self.graph, self.known, self.kernels, self.keep_layouts = graph, known, kernels, keep_layouts
        self.schedule, self.users = schedule.Schedule(), graph.users()
        self._variables: dict[Step, Var] = {}
        self._layouts: dict[Step, Layout] = {}
        self._gathered: dict[Step, Layout] = {}  # contiguous copies of views of kernels' results
        self._addressed: set[Var] = set()

    def run(self) -> list[schedule.Instruction]:
        kernel_calls = {Gemm: self.gemm, RowKernel: self.rows, Attention: self.attend, Rope: self.rotate}
        kernel_calls |= {Conv: self.convolve, Pool: self.pool, GroupNorm: self.normalise, Bmm: self.multiply}
        kernel_calls |= {Reduce: self.along_axis, Cumsum: self.along_axis}
        for step in self.graph.steps:
            if step.kind == "kernel":
                kernel, folder = self.kernels.use(step.detail)
                kernel_calls[type(step.detail)](step, f"{folder}/{kernel.native_sources[0]}", kernel.params)
            elif step.kind == "append":
                self.append(step)
            elif step.kind == "check":
                self.schedule.require(step.function, *with_variables(step.args, self.variable))
            elif step.kind == "replica" or step.kind not in (*VIEWS, "weight", "bound", "output", "write"):
                self.statement(step)
        # Naming a value may add an instruction that can raise, so all are named before the first write.
        writes = [schedule.Write(Call.of(step, self.variable)) for step in self.graph.steps if step.kind == "write"]
        result = with_variables(self.graph.result, self.variable)
        return [*self.schedule.instructions, *writes, schedule.Return(result)]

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
            return self.schedule.bind(_path_name(step.detail), "value", step.detail)
        if step.kind == "bound":
            kind, spec = step.detail
            words = _path_name(spec) if kind == "value" else spec[1] if kind == "class" else f"bound_{kind}"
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
                base = self.schedule.bind(_path_name(step.detail), "address", step.detail)
                self._layouts[step] = Layout(base, dense_strides(step.shape))
            else:
                self._layouts[step] = self._view_layout(step) or self._copied(self._as_made(step), step.shape)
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
            addresses = self._address(step, layout), Address(copy.base)
            self._call(self._function("run_transpose", sequence.FILE), *addresses, *sizes, step.dtype.itemsize, THREADS)
        return self._gathered.get(step)

    def _copied(self, tensor: Var, shape: Dims) -> Layout:
        """It costs nothing where the tensor turns out to be contiguous."""
        base = self.schedule.once("{}.contiguous()", tensor)
        self._read_address(base)
        return Layout(base, dense_strides(shape))

    def _read_address(self, tensor: Var) -> None:
        if tensor not in self._addressed:
            self._addressed.add(tensor)
            self.schedule.add(schedule.Assign(Address(tensor), Call("{}.data_ptr()", (tensor,)), is_light=True))

    def _address(self, step: Step, layout: Layout) -> Address:
        assert step.dtype is not None
        return Address(layout.base, self._size(layout.offset * step.dtype.itemsize))

    def _size(self, dim: Dim) -> Any:
        """A compound size is computed once, into a variable."""
        dim = plain(dim)
        return dim if isinstance(dim, int | sympy.Symbol) else self.schedule.once("{}", dim, is_size=True)

    def _dense(self, step: Step, shape: Dims | None = None) -> Address:
        """The address of the step's value as a contiguous tensor, of `shape` where it may broadcast to that."""
        if shape is not None and not same_shape((1,) * (len(shape) - len(step.shape)) + step.shape, shape):
            expanded = self.schedule.once("{}.expand({})", self.variable(step), shape)
            return self._address(step, self._copied(expanded, shape))
        layout = self.layout(step)
        if is_dense(step.shape, layout.strides):
            return self._address(step, layout)
        if copy := self._untransposed(step):
            return Address(copy.base)
        if not (layout.is_buffer and layout.strides[-1] == 1 and len(step.shape) <= MAX_COPIED_RANK):
            return self._address(step, self._copied(self.variable(step), step.shape))
        if step not in self._gathered:  # such as the first token of each sequence, which a pooler takes
            assert step.dtype is not None
            self._gathered[step] = copy = Layout(self.schedule.fresh(), dense_strides(step.shape))
            self.schedule.add(schedule.Allocate(copy.base, step.shape, None, step.dtype))
            self._copy_rows(step, self._address(step, layout), layout.strides, copy)
        return Address(self._gathered[step].base)

    def _strided(self, step: Step) -> tuple[Address, Dims]:
        """An address and strides, the last of which is 1."""
        layout = self.layout(step)
        if layout.strides[-1] != 1:
            layout = self._copied(self.variable(step), step.shape)
        return self._address(step, layout), layout.strides

    def _as_it_lies(self, step: Step) -> tuple[Address, Dims]:
        """An address and any strides, with no copy. Those of a value that torch made are read at run time."""
        base = step
        while base.kind in VIEWS and base.kind != "contiguous":
            base = base.args[0]
        if base in self._layouts and self._layouts[base].is_buffer:
            return self._address(step, layout := self.layout(step)), layout.strides
        self._read_address(tensor := self._as_made(step))
        axes = range(len(step.shape))
        return Address(tensor), tuple(self.schedule.once("{}.stride({})", tensor, axis, is_size=True) for axis in axes)

    def _allocate(self, step: Step, strides: Dims | None = None) -> Address:
        assert step.dtype is not None
        tensor = self._variables[step] = self.schedule.fresh()
        self.schedule.add(schedule.Allocate(tensor, step.shape, strides, step.dtype))
        self._layouts[step] = Layout(tensor, strides or dense_strides(step.shape), is_buffer=True)
        return Address(tensor)

    def _operands(self, steps: Sequence[Step], roles: Any, space: Dims, first: int = 0) -> dict[str, Address]:
        """Addresses, by the names of a formula's parameters."""
        return {
            f"{kind}{place}": self._dense(step, space if kind == "element" else None)
            for place, (step, (kind, _)) in enumerate(zip(steps, roles[first:], strict=True), first)
        }

    def _epilogue_fields(self, steps: Sequence[Step], formula: Formula | None, space: Dims) -> list[Address]:
        if formula is None or (plan := epilogue_plan(formula)) is None:
            return []
        operands = self._operands(steps, formula.operands, space, first=1)
        return [operands[name] for name in plan.stages[0].tensors if name in operands]

    def _function(self, name: str, file: str) -> Var:
        return self.schedule.bind(name, "kernel", {"file": file, "function": name})

    def _call(self, function: Var, *arguments: Any) -> None:
        args = tuple(self._size(one) if isinstance(one, sympy.Expr) else one for one in arguments)
        self.schedule.add(schedule.KernelCall(function, args))

    # Kernel calls. Each line of arguments follows the kernel's C++ signature.

    def gemm(self, step: Step, file: str, params: Params) -> None:
        (x, weights, biases, *others), spec = step.args, step.detail
        fields = self._epilogue_fields(others, spec.epilogue, step.shape)
        binding = {
            "file": file,
            "function": "run_linear",
            "tile": params["tile"],
            "blocking": [params["block_rows"], params["block_depth"], params["split_rows"]],
            "weights": [weight.detail for weight in weights],
            "biases": [bias.detail for bias in biases],
            "transposed": step.kwargs["transposed"],
        }
        if spec.precision != "exact":
            binding |= {"precision": spec.precision, "names": step.kwargs["names"]}
        owners = [weight.detail[:-1] or weight.detail for weight in weights]
        words = "_".join([_path_name(owners[0]), *(str(path[-1]) for path in owners[1:3])])
        arguments = (self._dense(x), math.prod(x.shape[:-1]), THREADS, self._allocate(step), *fields)
        self._call(self.schedule.bind(words, "product", binding), *arguments)

    def convolve(self, step: Step, file: str, params: Params) -> None:
        """The result is channels-last, unless it is observed to be contiguous or is only reshaped."""
        (x, weight, bias, *others), (batch, filters, *size), geometry = step.args, step.shape, step.detail.geometry
        fields = self._epilogue_fields(others, step.detail.epilogue, (plain(batch * math.prod(size)), filters))
        is_reshaped = all(user.kind in ("reshape", "contiguous") for user in self.users[step])
        is_first = is_dense(step.shape, step.strides) if step.strides else is_reshaped or not self.keep_layouts
        *weights, norm_axis = weight.args if weight.kind == "weight_norm" else (weight, None)
        binding = {
            "file": file,
            "sums": str(PurePosixPath(file).with_name(SUMS)),
            "filters": filters,
            "weights": [each.detail for each in weights],
            "norm_axis": norm_axis,
            "bias": bias and bias.detail,
            "geometry": [geometry.stride, geometry.before, geometry.dilation, geometry.groups, geometry.is_transposed],
        }
        (address, strides), unused = self._as_it_lies(x), (1,) * (3 - len(size))
        self._call(
            self.schedule.bind(_path_name(weights[0].detail[:-1] or weights[0].detail), "conv", binding),
            *(address, batch, *unused, *x.shape[2:], *strides[:2], *unused, *strides[2:]),
            *(self._allocate(step, None if is_first else channels_last_strides(step.shape)), *unused, *size, is_first),
            *(params["block_rows"], params["block_depth"], THREADS, *fields),
        )

    def pool(self, step: Step, file: str, params: Params) -> None:
        [x], spec = step.args, step.detail
        before, after = (shape[1:-1] if spec.channels_last else shape[2:] for shape in (x.shape, step.shape))
        outer, inner = (x.shape[0], x.shape[-1]) if spec.channels_last else (x.shape[0] * x.shape[1], 1)
        sizes = (0,) * len(before) if spec.adaptive else spec.size
        axes = zip(before, after, sizes, spec.stride, spec.padding, spec.dilation, strict=True)
        self._call(
            self._function("run_pool", file),
            *(self._dense(x), self._allocate(step), outer, inner),
            *((1, 1, 1, 1, 0, 1) * (3 - len(before)) + tuple(leaves(axes))),
            *(bool(spec.count_include_pad), spec.divisor_override or 0, THREADS),
        )

    def normalise(self, step: Step, file: str, params: Params) -> None:
        (x, weight, bias, *others), spec = step.args, step.detail
        tensors = [self._dense(each) if each else 0 for each in (x, weight, bias)]
        fields = self._epilogue_fields(others, spec.epilogue, step.shape)
        pixels = math.prod(x.shape[1:-1] if spec.channels_last else x.shape[2:])
        self._call(
            self._function("run_group_norm", file),
            *(*tensors, self._allocate(step), x.shape[0], spec.channels, pixels),
            *(spec.groups, spec.eps, spec.channels_last, THREADS, *fields),
        )

    def along_axis(self, step: Step, file: str, params: Params) -> None:
        [x], function = step.args, self._function(f"run_{step.detail.kind}", file)
        self._call(function, self._dense(x), self._allocate(step), *x.shape, THREADS)

    def multiply(self, step: Step, file: str, params: Params) -> None:
        (a, b), (_, rows, depth) = step.args, step.args[0].shape
        if 1 not in (layout := self.layout(b)).strides[1:]:
            layout = self._copied(self.variable(b), b.shape)
        self._call(
            self._function("run_bmm", file),
            *(self._dense(a), rows * depth, self._address(b, layout), *layout.strides),
            *(self._allocate(step), *step.shape, depth, THREADS),
        )

    def rows(self, step: Step, file: str, params: Params) -> None:
        spec, plan = step.detail, step.detail.plan
        [function] = stage_names(spec.name, plan)
        addresses = self._operands(step.args, spec.formula.operands, step.shape)
        addresses |= {plan.results[output.args[1]]: self._allocate(output) for output in self.users[step]}
        axis = 2 if spec.formula.channels else len(step.shape) - 1
        [(_, _, *periods)] = plan.sizes((1, *spec.formula.row_shape))
        self._call(
            self.schedule.bind(f"run_{function.removesuffix('_rows')}", "kernel", {"file": file, "function": function}),
            *(addresses[tensor] for tensor in plan.stages[0].tensors),
            *(math.prod(step.shape[:axis]), math.prod(step.shape[axis:]), *periods, THREADS, 0, False),
        )

    def attend(self, step: Step, file: str, params: Params) -> None:
        (q, k, v, mask), (batch, heads, queries, size) = step.args, step.shape
        tensors = [part for address, strides in map(self._strided, (q, k, v)) for part in (address, *strides[:3])]
        masking = self._mask(mask, (batch, heads, queries, k.shape[2])) if mask else (0, False, 0, 0, 0)
        strides = (queries * heads * size, size, heads * size, 1)  # token by token, as the next product reads it
        if step.strides and step.strides[-1] == 1:
            strides = step.strides
        scale = q.shape[3] ** -0.5 if step.kwargs["scale"] is None else float(step.kwargs["scale"])
        self._call(
            self._function("run_attention", file),
            *(*tensors, self._allocate(step, strides), *strides[:3], *masking),
            *(batch, heads, heads // k.shape[1], queries, k.shape[2], q.shape[3], size),
            *(bool(step.kwargs["is_causal"]), scale, params["key_block"], THREADS),
        )

    def append(self, step: Step) -> None:
        (holder, key, old, new), (_, heads, _, size) = step.args, step.shape
        source = self._strided(new)
        tensor, head_stride = self.schedule.fresh(), sympy.Symbol(self.schedule.fresh(is_size=True).name)
        args = (self.variable(holder), key, self.variable(old), new.shape[2])
        grown = Call(f"grown({step.detail}, {{}}, sys.getrefcount({{}}), {{}})", args)
        self.schedule.add(schedule.Assign(tensor, grown, is_light=True))
        self.schedule.add(schedule.Assign(head_stride, Call("{}.stride(1)", (tensor,)), is_light=True))
        self._read_address(tensor)
        self._variables[step], self._layouts[step] = tensor, Layout(tensor, (heads * head_stride, head_stride, size, 1))
        self._copy_rows(new, *source, self._layouts[step], first=old.shape[2])

    def _copy_rows(self, step: Step, source: Address, strides: Dims, target: Layout, first: Dim = 0) -> None:
        assert step.dtype is not None
        missing, itemsize = MAX_COPIED_RANK - len(step.shape), step.dtype.itemsize
        steps, target_steps = ((0,) * missing + tuple(x * itemsize for x in one) for one in (strides, target.strides))
        *counts, width = (1,) * missing + step.shape
        self._call(
            self.schedule.bind("run_copy_rows", "kernel", {"file": sequence.FILE, "function": "copy_rows"}),
            *(source, *steps[:3], Address(target.base), *target_steps[:2], first, *counts, width * itemsize, THREADS),
        )

    def _mask(self, mask: Step, scores: Dims) -> tuple[Any, ...]:
        if not equal(mask.shape[-1], scores[-1]):
            self.schedule.require("{} == {}", mask.shape[-1], scores[-1])
        (address, strides), missing = self._strided(mask), 4 - len(mask.shape)
        steps: list[Any] = [0] * missing
        for dim, stride, full in zip(mask.shape, strides, scores[missing:3], strict=False):
            if dim != 1 and not equal(dim, full):  # only the call shows whether it broadcasts
                stride = self.schedule.once("({} > 1) * {}", dim, self._size(stride), is_size=True)
            steps.append(0 if dim == 1 else stride)
        return address, not (mask.dtype and mask.dtype.is_floating_point), *steps

    def rotate(self, step: Step, file: str, params: Params) -> None:
        """All the batch's tokens go to the kernel as one sequence, so that each may have a position of its own."""
        (x, cos, sin), (batch, heads, length, size) = step.args, step.shape
        address, (batch_stride, head_stride, token_stride, _) = self._strided(x)
        token_stride = batch_stride if length == 1 else token_stride
        if batch != 1 and not equal(batch_stride, length * token_stride):
            by_token = self.schedule.once("{}.transpose(1, 2)", self.variable(x))
            address = self._address(x, self._copied(by_token, x.shape))
            head_stride, token_stride = size, heads * size
        tables = [self._dense(table, (batch, 1, length, size)) for table in (cos, sin)]
        most = params["threads"]
        threads = self.schedule.once("min({}, {})", most, THREADS, is_size=True) if most else THREADS
        self._call(
            self.schedule.bind("run_rope", "kernel", {"file": file, "function": "rope"}),
            *(address, *tables, self._allocate(step, (length * size, batch * length * size, size, 1))),
            *(1, heads, batch * length, size, 0, head_stride, token_stride, threads, params["stream"]),
        )
