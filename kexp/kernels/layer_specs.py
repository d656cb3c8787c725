"""The specs of pooling, group norm, reductions and running sums along any axis, and batched matmul.

Their sizes are arguments of the kernels, so specs that differ only in those share a build. `arguments` are
the scalars that follow the tensors in a call of the spec's op.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kexp.kernels.formula import Formula
from kexp.ops.geometry import per_axis
from kexp.records import OpSpec, Shape, Workload, shape_text

USUAL_CHANNELS = 24


def _layout(channels_last: bool) -> str:
    return ", channels last" if channels_last else ""


@dataclass(frozen=True)
class Pool:
    """The fields after `dtype` are the options of the op `pool`, with a size for each axis."""

    dtype: str
    kind: str
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool
    count_include_pad: bool
    divisor_override: int | None
    adaptive: bool
    channels_last: bool

    @property
    def label(self) -> str:
        if self.adaptive:
            return f"{self.kind} pool to {shape_text(self.size)}{_layout(self.channels_last)}"
        words = [
            f"{self.kind} pool {shape_text(self.size)}",
            f"stride {shape_text(self.stride)}" if self.stride != self.size else "",
            f"padding {shape_text(self.padding)}" if any(self.padding) else "",
            f"dilation {shape_text(self.dilation)}" if max(self.dilation) > 1 else "",
            "ceil mode" if self.ceil_mode else "",
            "" if self.count_include_pad else "padding not counted",
            f"divisor {self.divisor_override}" if self.divisor_override else "",
        ]
        return ", ".join(filter(None, words)) + _layout(self.channels_last)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return dataclasses.astuple(self)[1:]

    def workload(self, rows: int) -> Workload:
        *others, last = ((size - 1) * dilation + 2 for size, dilation in zip(self.size, self.dilation, strict=True))
        options = {key: list(value) if isinstance(value, tuple) else value for key, value in vars(self).items()}
        del options["dtype"]
        return Workload(OpSpec("pool", options), (1, USUAL_CHANNELS, *others, last + rows), self.dtype)


@dataclass(frozen=True)
class GroupNorm:
    """`epilogue(group norm, *operands)`. An instance norm has as many groups as channels."""

    dtype: str
    channels: int
    groups: int
    eps: float
    affine: bool
    channels_last: bool
    epilogue: Formula | None = None

    @property
    def label(self) -> str:
        fused = f", then {'+'.join(self.epilogue.names)}" if self.epilogue else ""
        return f"group norm {self.channels} in {self.groups}, eps {self.eps:g}{_layout(self.channels_last)}{fused}"

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.eps, self.channels_last, self.groups

    def workload(self, rows: int) -> Workload:
        options = {key: getattr(self, key) for key in ("eps", "affine", "channels_last", "groups")}
        options |= {"formula": self.epilogue.to_json()} if self.epilogue else {}
        op = OpSpec("fused" if self.epilogue else "group_norm", options)
        return Workload(op, (1, self.channels, rows), self.dtype)


@dataclass(frozen=True)
class Reduce:
    """In a model it runs over the middle axis of three, as `Cumsum` does."""

    dtype: str
    kind: str

    @property
    def label(self) -> str:
        return f"{self.kind} over an axis"

    @property
    def arguments(self) -> tuple[Any, ...]:
        return 1, self.kind

    def workload(self, rows: int) -> Workload:
        return Workload(OpSpec("reduce", {"dim": 1, "kind": self.kind}), (2, rows, USUAL_CHANNELS), self.dtype)


@dataclass(frozen=True)
class Cumsum:
    dtype: str
    kind = label = "cumsum"
    arguments = (1,)

    def workload(self, rows: int) -> Workload:
        return Workload(OpSpec("cumsum", {"dim": 1}), (2, rows, USUAL_CHANNELS), self.dtype)


@dataclass(frozen=True)
class Bmm:
    dtype: str
    label = "bmm"
    arguments = ()

    def workload(self, rows: int) -> Workload:
        return Workload(OpSpec("bmm"), (2, rows, 64, 64), self.dtype)


LayerSpec = Pool | GroupNorm | Reduce | Cumsum | Bmm


def _pool(workload: Workload) -> Pool:
    options, rank = dict(workload.op.options), len(workload.shape) - 2
    options["stride"] = options["size"] if options["stride"] is None else options["stride"]
    options |= {key: per_axis(options[key], rank) for key in ("size", "stride", "padding", "dilation")}
    return Pool(workload.dtype, **options)


def _group_norm(workload: Workload) -> GroupNorm:
    options, channels = workload.op.options, workload.shape[1]
    epilogue = Formula.from_json(options["formula"]) if "formula" in options else None
    own = {key: options[key] for key in ("eps", "affine", "channels_last")}
    return GroupNorm(workload.dtype, channels, options.get("groups", channels), **own, epilogue=epilogue)


SPECS: dict[str, Callable[[Workload], LayerSpec]] = {
    "pool": _pool,
    "group_norm": _group_norm,
    "instance_norm": _group_norm,
    "reduce": lambda workload: Reduce(workload.dtype, workload.op.options["kind"]),
    "argmax": lambda workload: Reduce(workload.dtype, "argmax"),
    "cumsum": lambda workload: Cumsum(workload.dtype),
    "bmm": lambda workload: Bmm(workload.dtype),
}
