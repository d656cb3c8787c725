"""Predicts eager's strides for each traced value, where they follow from its sizes and from guards on its inputs.

The stride of an axis of size 1 addresses nothing, and is not predicted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from kexp.compiler.capture.recording import Recording
from kexp.compiler.ir import VIEWS, Step
from kexp.compiler.layouts import Dims, Layout, channels_last_strides, dense_strides, is_dense, viewed
from kexp.compiler.printer import Var, short_name
from kexp.compiler.shapes import quotient, same_shape

Guard = tuple[str, Step]  # a condition on a value that has eager's strides

IS_CONTIGUOUS = "{}.is_contiguous()"
IS_ROW_MAJOR = "is_row_major({})"
NOT_CHANNELS_LAST = "{0}.stride(-1) < {0}.stride(1) * {0}.size(1)"
IS_CHANNELS_LAST = "{0}.stride() == ({0}.size(2) * {0}.stride(2), 1, {0}.size(3) * {0}.size(1), {0}.size(1))"
USES_FLASH = "torch.backends.cuda.flash_sdp_enabled()"  # the CPU's attention follows this switch too

# The results of these are contiguous whatever their inputs are.
DENSE_KINDS = ("linear", "matmul", "lookup", "contiguous")
DENSE_CALLS = {"layer_norm", "softmax", "log_softmax", "masked_fill", "mean", "sum", "amax", "amin", "var"}
DENSE_CALLS |= {"gather", "index_select", "new_zeros", "new_ones", "new_full"}
DENSE_CALLS |= {"std", "logsumexp", "linalg_vector_norm", "argmax", "argmin", "cumsum"}
COMPOSITE = (F.batch_norm, F.prelu, F.normalize, F.logsigmoid)  # their layout is known only for row-major inputs
CHANNELS_LAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
IN_ORDER = {"add", "sub", "mul", "div", "truediv"}  # for these, the operands' written order sets the output layout


@dataclass(frozen=True)
class Prediction:
    strides: Dims
    guards: frozenset[Guard] = frozenset()


class EagerStrides:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.derived: dict[Step, Prediction] = {}  # from the step's inputs
        for step in recording.steps:
            if step.dtype is not None and 0 not in step.shape:
                prediction = self._derive(step)
                if prediction and self._fits_example(step, prediction.strides):
                    self.derived[step] = prediction

    def of(self, step: Step, guard: str = IS_CONTIGUOUS) -> Prediction | None:
        """Return derived strides, or else dense ones under `guard`, if the example is dense even on size-1 axes."""
        if step in self.derived or step not in self.recording.strides or 0 in step.shape:
            return self.derived.get(step)
        example, dense = self.recording.strides[step], dense_strides(step.shape)
        strides = [stride for dim, stride in zip(step.shape, example, strict=True) if dim != 1]
        passes = step.was_contiguous and strides == sorted(strides, reverse=True)
        return Prediction(dense, frozenset([(guard, step)])) if passes else None

    def _fits_example(self, step: Step, strides: Dims) -> bool:
        hint, example = self.recording.sizes.hint, self.recording.strides.get(step)
        return example is None or all(
            hint(dim) == 1 or hint(stride) == real
            for dim, stride, real in zip(step.shape, strides, example, strict=True)
        )

    def _derive(self, step: Step) -> Prediction | None:
        original = self.recording.originals.get(step)
        if step.kind == "same" or (original and original.is_edit):
            return self.of(step.inputs[0]) if step.kind != "call" else None
        if step.kind in DENSE_KINDS or (original and short_name(step.function) in DENSE_CALLS):
            return Prediction(dense_strides(step.shape))
        if step.kind in VIEWS:
            return self._view(step)
        if step.kind == "group_norm" and (step.function is F.instance_norm or len(step.shape) < 4):
            return Prediction(dense_strides(step.shape))
        if step.kind == "pad" and not any(step.args[1]):  # torch only clones x
            return self._following(step, step.args[0])
        if step.kind in ("conv", "pad", "pool", "group_norm"):
            return self._image(step, step.args[:2] if step.kind == "conv" else step.args[:1])
        if step.kind != "call" and step.function is F.batch_norm and (last := self._channels_last(step, step.args[0])):
            return last
        if step.function is F.rms_norm or (step.kind != "call" and step.function in COMPOSITE):
            return self._row_major(step, step.inputs[:1] if step.function is F.batch_norm else step.inputs)
        if step.kind in ("pointwise", "shaped"):
            return self._pointwise(step)
        if step.kind == "cat":
            return self._cat(step)
        return self._attention(step) if step.kind == "attention" else None

    def _view(self, step: Step) -> Prediction | None:
        x = step.args[0]
        if (source := self.of(x)) is None:
            return None
        if step.kind == "reshape" and is_dense(x.shape, source.strides):
            return replace(source, strides=dense_strides(step.shape))
        layout = viewed(step, Layout(Var("x"), source.strides))
        return replace(source, strides=layout.strides) if layout else None

    def _pointwise(self, step: Step) -> Prediction | None:
        """torch orders any two axes as the first operand that spans both does."""
        operands = [x for x in step.inputs if sum(dim != 1 for dim in x.shape) > 1]
        is_in_order = len(operands) == 1 or (short_name(step.function) in IN_ORDER and not step.kwargs)
        if operands and is_in_order and (first := self._following(step, operands[0])):
            return first
        return self._row_major(step, operands)

    def _following(self, step: Step, x: Step) -> Prediction | None:
        """Return dense strides with the same axis order as `x`."""
        source = self.of(x, IS_ROW_MAJOR) if same_shape(x.shape, step.shape) else None
        if source is None or any(dim != 1 and stride == 0 for dim, stride in zip(x.shape, source.strides, strict=True)):
            return None
        if (order := _order(x.shape, source.strides)) is None:
            return None
        strides = dense_strides(tuple(step.shape[axis] for axis in order))
        return replace(source, strides=tuple(strides[order.index(axis)] for axis in range(len(order))))

    def _row_major(self, step: Step, operands: Sequence[Step]) -> Prediction | None:
        """Return contiguous strides, if every operand is row-major."""
        guards = frozenset[Guard]()
        for x in operands:
            source = self.of(x, IS_ROW_MAJOR)
            if source is None or _order(x.shape, source.strides) != list(range(len(x.shape))):
                return None
            guards |= source.guards
        return Prediction(dense_strides(step.shape), guards)

    def _image(self, step: Step, sources: Sequence[Step]) -> Prediction | None:
        """Channels-last if any of the sources looks so to torch, and contiguous if none does."""
        if len(step.shape) == 3 and step.kind == "conv":
            sources = sources[1:]  # a 1-D convolution makes its input contiguous first
        if last := next(filter(None, (self._channels_last(step, x) for x in sources)), None):
            return last
        found = [self._channels_first(x) for x in sources]
        if None in found:
            return None
        return Prediction(dense_strides(step.shape), frozenset[Guard]().union(*filter(None, found)))

    def _channels_first(self, x: Step) -> frozenset[Guard] | None:
        """The guards under which it does not look channels-last. That can hang on strides of axes of size 1."""
        if x.kind == "weight_norm":  # a guard on it would have it computed in each call
            return self._channels_first(x.args[0])
        known, example = self.derived.get(x), self.recording.strides.get(x)
        shape = tuple(map(self.recording.sizes.hint, x.shape))
        is_clear = isinstance(x.shape[1], int) and shape[1] > 1 and max(shape[2:]) > 1
        if known and is_clear and is_dense(x.shape, known.strides):
            return known.guards
        return frozenset([(NOT_CHANNELS_LAST, x)]) if example and example[-1] < example[1] * shape[1] else None

    def _channels_last(self, step: Step, x: Step) -> Prediction | None:
        """The step's strides if x is channels-last. With other than two spatial axes, torch's back ends differ."""
        if len(x.shape) != 4 or step.dtype not in CHANNELS_LAST_DTYPES or x not in self.recording.strides:
            return None
        shape, known = tuple(map(self.recording.sizes.hint, x.shape)), self.derived.get(x)
        if list(self.recording.devices) != [torch.device("cpu")] or self.recording.strides[x] != channels_last_strides(
            shape
        ):
            return None
        if not isinstance(x.shape[1], int) or shape[1] == 1:
            return None
        if known and min(shape[2:]) > 1 and same_shape(known.strides[1:], channels_last_strides(x.shape)[1:]):
            return Prediction(channels_last_strides(step.shape), known.guards)
        return Prediction(channels_last_strides(step.shape), frozenset([(IS_CHANNELS_LAST, x)]))

    def _cat(self, step: Step) -> Prediction | None:
        """Contiguous, unless every part is channels-last."""
        dense = Prediction(dense_strides(step.shape))
        if any(len(x.shape) not in (4, 5) for x in step.inputs):
            return dense
        witnesses = []
        for x in step.inputs:
            source, width = self.of(x), x.shape[-1]
            has_rows = isinstance(width, int) and width > 1
            if source and (is_dense(x.shape, source.strides) or (has_rows and source.strides[-1] == 1)):
                witnesses.append(source.guards)
        return replace(dense, guards=min(witnesses, key=len)) if witnesses else None

    def _attention(self, step: Step) -> Prediction | None:
        """CPU flash attention copies its query's layout; inputs that it cannot take give a contiguous result."""
        q, k, v, mask = step.args
        following = self._following(step, q)
        if following is None or list(self.recording.devices) != [torch.device("cpu")]:
            return None
        if is_dense(step.shape, following.strides):
            return following
        if mask is not None and len(mask.shape) not in (2, 4):
            return replace(following, strides=dense_strides(step.shape))
        sources = [source for x in (q, k, v) if (source := self.of(x)) and source.strides[-1] == 1]
        if len(sources) < 3:
            return None
        return replace(following, guards=frozenset([(USES_FLASH, q)]).union(*(source.guards for source in sources)))


def _order(shape: Dims, strides: Dims) -> list[int] | None:
    """Sort the axes outermost first; size-1 and stride-0 axes stay put. None if the order depends on sizes."""
    order = list(range(len(shape)))
    if is_dense(shape, strides):
        return order
    moving = [axis for axis in order if shape[axis] != 1 and strides[axis] != 0]
    inside = {axis: sum(quotient(strides[axis], strides[other]) is not None for other in moving) for axis in moving}
    if sorted(inside.values()) != list(range(1, len(moving) + 1)):
        return None
    for place, axis in zip(moving, sorted(moving, key=inside.__getitem__, reverse=True), strict=True):
        order[place] = axis
    return order
