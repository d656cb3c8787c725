"""The spec of a convolution."""

import math
from dataclasses import dataclass
from typing import Any

from kexp import ops
from kexp.kernels.formula import Formula
from kexp.ops.geometry import Geometry
from kexp.records import OpSpec, Workload, shape_text


@dataclass(frozen=True)
class Conv:
    """`epilogue(convolution, *operands)`, with a constant weight. To the epilogue, a pixel is a row."""

    dtype: str
    geometry: Geometry
    has_bias: bool
    epilogue: Formula | None = None

    @staticmethod
    def of(workload: Workload) -> "Conv":
        options = workload.op.options
        epilogue = Formula.from_json(options["formula"]) if "formula" in options else None
        return Conv(workload.dtype, Geometry.of(workload.shape, **options), options["has_bias"], epilogue)

    @property
    def label(self) -> str:
        own = self.geometry
        kind = f"depthwise {own.op_name}" if own.is_depthwise else own.op_name
        parts = [f"{kind} {shape_text(own.kernel)}", f"{own.channels} to {own.filters}"]
        parts += [f"{own.groups} groups"] if own.groups > 1 and not own.is_depthwise else []
        for name, usual in {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}.items():
            if name in own.options and set(values := own.options[name]) != {usual}:
                parts.append(f"{name} {shape_text(values[:1] if len(set(values)) == 1 else values)}")
        parts += [] if self.has_bias else ["no bias"]
        return ", ".join([*parts, *([f"then {'+'.join(self.epilogue.names)}"] if self.epilogue else [])])

    @property
    def title(self) -> str:
        title = f"{self.geometry.op_name}: {ops.load(OpSpec(self.geometry.op_name)).formula}"
        return title + (f", then\n{self.epilogue.text}" if self.epilogue else "")

    def workload(self, rows: int) -> Workload:
        """With about `rows` pixels in its output."""
        rank = len(self.geometry.kernel)
        size = self.geometry.input_size((math.ceil(rows ** (1 / rank)),) * rank)
        options: dict[str, Any] = self.geometry.options | {"has_bias": self.has_bias, "channels_last": True}
        options |= {"formula": self.epilogue.to_json()} if self.epilogue else {}
        op = OpSpec("fused" if self.epilogue else self.geometry.op_name, options)
        return Workload(op, (1, self.geometry.channels, *size), self.dtype)
