"""Carries channels-last memory from a convolution through the steps that follow it.

Such a step is rewritten to work on a matrix with a row for each pixel and a column for each channel, between two views.
There a batch norm's vectors are columns and a softmax is over the last axis, so epilogues and row kernels take them.
The views cost nothing where the memory is channels-last, and are correct whatever it is.
"""

import dataclasses
import math

from torch import Tensor

from kexp.compiler.ir import Dim, Graph, Step, replaced
from kexp.compiler.kernels import Kernels
from kexp.compiler.passes.placement import as_kernel, is_wanted
from kexp.compiler.shapes import plain, same_shape

AS_ROWS, AS_IMAGE = "as rows", "as an image"  # they mark the first of the two views in each direction
SOFTMAXES = (Tensor.softmax, Tensor.log_softmax)


def carry_channels_last(graph: Graph, kernels: Kernels) -> Graph:
    rewriter, likely_last = _Rewriter(), set[Step]()
    for step in graph.steps:
        images = [x for x in step.inputs if x in likely_last and len(x.shape) == len(step.shape)]
        if step.kind == "conv" and (call := as_kernel(step, graph)) and is_wanted(call, graph, kernels):
            likely_last.add(step)
        elif images and step.kind not in ("permute", "reshape", "contiguous"):  # torch's own calls mostly keep it too
            likely_last.add(step)
            if any(same_shape(x.shape, step.shape) for x in images):
                rewriter.move_to_rows(step)
        elif step.kind == "reduce" and step.args[0] in likely_last and step.detail[0] > 1 and len(step.shape) > 2:
            likely_last.add(step)  # some of its spatial axes are left
        step.is_channels_last |= step in likely_last
        rewriter.steps.append(step)
    return dataclasses.replace(graph, steps=rewriter.steps).pruned()


def rows_view(image: Step) -> list[Step]:
    """The two views that make it a matrix."""
    batch, channels, *size = image.shape
    args, shape = (image, (0, *range(2, len(image.shape)), 1)), (batch, *size, channels)
    turned = Step("permute", Tensor.permute, args, {}, shape, image.dtype, detail=AS_ROWS, site=image.site)
    return [turned, _reshaped(turned, (plain(batch * math.prod(size)), channels))]


def only_view(step: Step, mark: str, users: dict[Step, list[Step]]) -> Step | None:
    """The value as rows or as an image, if that is its only use."""
    if len(users[step]) == 1 and (first := users[step][0]).detail is mark and len(users[first]) == 1:
        return users[first][0]
    return None


def _reshaped(x: Step, shape: tuple[Dim, ...], mark: str | None = None) -> Step:
    return Step("reshape", Tensor.reshape, (x, shape), {}, shape, x.dtype, detail=mark, site=x.site)


class RowViews:
    """The steps of a graph that is being rebuilt, and the matrix of pixels by channels of each image that has one."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.rows: dict[Step, Step] = {}

    def as_rows(self, image: Step) -> Step:
        if image.kind == "permute" and image.args[0].detail is AS_IMAGE:
            return image.args[0].args[0]
        if image not in self.rows:
            self.steps += rows_view(image)
            self.rows[image] = self.steps[-1]
        return self.rows[image]


class _Rewriter(RowViews):
    def move_to_rows(self, step: Step) -> None:
        """If it can run on rows, add a step that does, and make this one a view of its result."""
        batch, channels, *size = step.shape
        if not isinstance(channels, int) or 0 in step.shape:
            return
        if step.kind == "pointwise" and all(_broadcasts_by_channel(x, step.shape) for x in step.inputs):
            operands = {x: self._operand(x, step.shape) for x in step.inputs}
            twin = Step("pointwise", step.function, *replaced((step.args, step.kwargs), operands))
        elif step.kind == "by_channel":
            twin = Step("pointwise", step.function, (self.as_rows(step.args[0]), *step.args[1:]), step.kwargs)
        elif step.kind == "shaped" and step.function in SOFTMAXES and step.args[1] == 1:
            twin = Step("reduction", step.function, (self.as_rows(step.args[0]), -1, *step.args[2:]))
        else:
            return
        twin.shape, twin.dtype, twin.site = (plain(batch * math.prod(size)), channels), step.dtype, step.site
        turned = _reshaped(twin, (batch, *size, channels), AS_IMAGE)
        self.steps += twin, turned
        step.become("permute", Tensor.permute, turned, (0, len(size) + 1, *range(1, len(size) + 1)))

    def _operand(self, x: Step, space: tuple[Dim, ...]) -> Step:
        if not x.shape:
            return x
        if same_shape(x.shape, space):
            return self.as_rows(x)
        self.steps.append(_reshaped(x, (math.prod(x.shape),)))
        return self.steps[-1]


def _broadcasts_by_channel(x: Step, space: tuple[Dim, ...]) -> bool:
    """Whether it has a value for each element, for each channel, or one for all."""
    shape = (1,) * (len(space) - len(x.shape)) + x.shape
    return same_shape(x.shape, space) or (shape[1] in (1, space[1]) and set(shape[:1] + shape[2:]) == {1})
