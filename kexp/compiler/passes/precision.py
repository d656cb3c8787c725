"""Gives GEMMs the lower precision that was chosen for their weights."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from kexp.compiler.ir import Graph, Step
from kexp.compiler.passes.narrowing import narrow_activations
from kexp.kernels.spec import Gemm
from kexp.runtime.structure import joined


@dataclass(frozen=True)
class Mix:
    """A precision for each linear layer. The mappings are keyed by the names of parameters."""

    precisions: Mapping[str, str] = field(default_factory=dict)  # a weight that is not named stays exact
    smoothing: Mapping[str, str] = field(default_factory=dict)  # in the form that `runtime.precision` reads
    checksums: Mapping[str, int | None] = field(default_factory=dict)  # of every parameter, when the mix was judged
    attention: str = "exact"  # or bfloat16, where it lies between layers of that precision

    def text(self) -> str:
        smoothing = {name: self.smoothing[name] for name, precision in self.precisions.items() if precision == "int8"}
        return json.dumps({"smoothing": smoothing, "checksums": self.checksums}, indent=0) + "\n"


EXACT = Mix()


def gemms(graph: Graph, region: str) -> Iterator[tuple[Step, tuple[str, ...]]]:
    """Each GEMM step, with the names of its weights."""
    for step in graph.steps:
        if step.kind == "kernel" and isinstance(step.detail, Gemm):
            yield step, tuple(joined(region, ".".join(map(str, weight.detail))) for weight in step.args[1])


def lower_precision(graph: Graph, region: str, mix: Mix) -> Graph:
    """Mutates the graph. A merged GEMM whose weights were not calibrated together stays exact."""
    for step, names in gemms(graph, region):
        [(precision, _), *others] = {(mix.precisions.get(name), mix.smoothing.get(name)) for name in names}
        if precision and not others:
            step.detail = dataclasses.replace(step.detail, precision=precision)
            step.kwargs = step.kwargs | {"names": names}
    if "bfloat16" in mix.precisions.values():
        return narrow_activations(graph, mix.attention == "bfloat16")
    return graph
