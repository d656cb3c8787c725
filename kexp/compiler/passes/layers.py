"""Gives kernels to pooling, group norm, reductions and running sums along any axis, and matmuls of two activations.

Such a kernel takes dense tensors. So the step becomes a view of its result, and its input is viewed with the axes in
the order in which they probably lie in memory. The views are free where that guess holds, and a copy where it does not.
"""

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kexp.compiler.capture.layer_rules import POSITIONS
from kexp.compiler.ir import Dim, Graph, Step, replaced
from kexp.compiler.kernels import Kernels
from kexp.compiler.layouts import Dims
from kexp.compiler.passes.channels_last import AS_ROWS, RowViews
from kexp.compiler.passes.placement import DTYPES, as_kernel, is_wanted
from kexp.compiler.printer import short_name
from kexp.compiler.shapes import plain, same_shape
from kexp.kernels.cpp.layers import MAX_WIDTH
from kexp.kernels.layer_specs import Bmm, Cumsum, GroupNorm, LayerSpec, Pool, Reduce
from kexp.kernels.rowir.tracer import dtype_name

Order = tuple[int, ...]  # axes, from the outermost in memory

MIN_FLOAT32_SIDE = 32  # of a matmul's M and N; under it, copying b into panels is too much of the work


def place_layers(graph: Graph, kernels: Kernels) -> Graph:
    if graph.device.type != "cpu":
        return graph
    placer, instead = _Placer(graph, kernels), dict[Step, Step]()
    for step in graph.steps:
        step.args, step.kwargs = replaced((step.args, step.kwargs), instead)
        if step.kind == "reshape" and step.args[0].detail is AS_ROWS and (image := step.args[0].args[0]) in placer.rows:
            instead[step] = placer.rows[image]  # with no views between them, what follows can be fused
        placer.visit(step)
        placer.steps.append(step)
    return dataclasses.replace(graph, steps=placer.steps).pruned()


def _memory_order(step: Step) -> Order | None:
    if step.kind == "permute":
        order = _memory_order(step.args[0])
        return order and tuple(step.args[1].index(axis) for axis in order)
    if step.is_channels_last:
        return _channels_last(step)
    return tuple(range(len(step.shape))) if step.was_contiguous else None


def _channels_last(step: Step) -> Order:
    return 0, *range(2, len(step.shape)), 1


def _size(dims: Any) -> Dim:
    return plain(math.prod(dims))


class _Placer(RowViews):
    def __init__(self, graph: Graph, kernels: Kernels) -> None:
        super().__init__()
        self.graph, self.kernels = graph, kernels

    def visit(self, step: Step) -> None:
        """Add the steps that compute it, if any do. Those that turn out not to be wanted are pruned."""
        if step.kind not in ("pool", "group_norm", "reduce", "cumsum", "matmul", "linear"):
            return
        x = step.args[0]
        if x.dtype not in DTYPES or any(each.dtype is not x.dtype or 0 in each.shape for each in step.inputs):
            return
        if step.kind in ("matmul", "linear"):
            self._multiply(step)
        elif step.kind in ("pool", "group_norm"):
            self._on_image(step, _memory_order(x) == _channels_last(x))
        elif order := _memory_order(x):
            self._along_axes(step, order)

    def _on_image(self, step: Step, is_last: bool) -> None:
        x, dtype = step.args[0], dtype_name(step.args[0].dtype)
        order = _channels_last(x) if is_last else tuple(range(len(x.shape)))
        shape, dense = tuple(step.shape[axis] for axis in order), self._permuted(x, order)
        if step.kind == "pool":
            call = self._kernel(step, Pool(dtype, **step.detail, channels_last=is_last), shape, dense)
        else:
            (weight, bias), eps = step.args[2:4] if step.function is F.group_norm else step.args[3:5], step.args[-1]
            spec = GroupNorm(dtype, self.graph.hint(x.shape)[1], step.detail, eps, bool(weight), is_last)
            call = self._kernel(step, spec, shape, dense, weight, bias)
        if call and is_last and len(shape) > 2:
            call = self.rows[step] = self._reshaped(call, (_size(shape[:-1]), shape[-1]))
        if call:
            self._become_view(step, call, order)

    def _along_axes(self, step: Step, order: Order) -> None:
        """The axes must be neighbours in memory. One that is the last there gets a row kernel, which can fuse."""
        x, axes, kind = step.args[0], step.detail, short_name(step.function)
        places = sorted(map(order.index, axes))
        before, within, after = order[: places[0]], order[places[0] : places[-1] + 1], order[places[-1] + 1 :]
        if any(x.shape[axis] != 1 for axis in within if axis not in axes):
            return
        outer, width, inner = (_size(x.shape[axis] for axis in part) for part in (before, within, after))
        if step.kind == "cumsum":
            shape = outer, width, inner
            result = self._kernel(step, Cumsum(dtype_name(x.dtype)), shape, self._viewed(x, order, shape))
        elif kind not in POSITIONS and len(within) == 1 and not after:
            rows = self.as_rows(x) if len(order) > 2 and order == _channels_last(x) else self._permuted(x, order)
            result = self._add(Step("reduction", step.function, (rows, -1, True), {}, (*rows.shape[:-1], 1)), step)
            if len(rows.shape) < len(step.shape) == len(order):
                self.rows[step] = result
        else:
            if kind in POSITIONS and not (isinstance(width, int) and width <= MAX_WIDTH):
                self.steps.append(Step("check", "{} <= {}", (width, MAX_WIDTH)))
            spec, dense = Reduce(dtype_name(x.dtype), kind), self._viewed(x, order, (outer, width, inner))
            result = self._kernel(step, spec, (outer, inner), dense)
        left = [axis for axis in order if len(step.shape) == len(order) or axis not in axes]
        if result:
            self._become_view(step, result, tuple(sorted(left).index(axis) for axis in left))

    def _multiply(self, step: Step) -> None:
        a, b, *bias = step.args
        if step.kind == "linear" and not any(bias) and not as_kernel(step, self.graph):
            batch, rows, b = 1, _size(a.shape[:-1]), self._permuted(b, (1, 0))
        elif step.kind == "matmul" and same_shape(a.shape[:-2], b.shape[:-2]):
            batch, rows = _size(a.shape[:-2]), a.shape[-2]
        else:
            return
        if step.dtype is torch.float32 and min(self.graph.hint((rows, b.shape[-1]))) < MIN_FLOAT32_SIDE:
            return
        a, b = self._reshaped(a, (batch, rows, a.shape[-1])), self._reshaped(b, (batch, *b.shape[-2:]))
        if call := self._kernel(step, Bmm(dtype_name(step.args[0].dtype)), (batch, rows, b.shape[-1]), a, b):
            self._become_view(step, call, tuple(range(len(step.shape))))

    def _kernel(self, step: Step, spec: LayerSpec, shape: Dims, *args: Step | None) -> Step | None:
        call = Step("kernel", None, args, {}, shape, detail=spec)
        return self._add(call, step) if is_wanted(call, self.graph, self.kernels) else None

    def _become_view(self, step: Step, result: Step, order: Order) -> None:
        """`result` has the step's elements, with its axes in this order."""
        if order == tuple(sorted(order)):
            step.become("reshape", Tensor.reshape, result, step.shape)
            step.is_channels_last, step.was_contiguous = False, True
        else:
            turned = self._reshaped(result, tuple(step.shape[axis] for axis in order))
            step.become("permute", Tensor.permute, turned, tuple(map(order.index, range(len(order)))))

    def _viewed(self, x: Step, order: Order, shape: Dims) -> Step:
        return self._reshaped(self._permuted(x, order), shape)

    def _permuted(self, x: Step, order: Order) -> Step:
        if order == tuple(sorted(order)):
            return x
        return self._add(Step("permute", Tensor.permute, (x, order), {}, tuple(x.shape[axis] for axis in order)), x)

    def _reshaped(self, x: Step, shape: Dims) -> Step:
        return x if same_shape(x.shape, shape) else self._add(Step("reshape", Tensor.reshape, (x, shape), {}, shape), x)

    def _add(self, step: Step, like: Step) -> Step:
        step.dtype, step.site = like.dtype, like.site
        self.steps.append(step)
        return step
