"""Pooling, group norm, reductions and running sums in C++. They are bound by memory, so little is left to tune."""

from typing import Any, NamedTuple

from kexp.kernels.cpp.gemm.epilogue import render_epilogue
from kexp.kernels.cpp.rows.passes import C_TYPES
from kexp.kernels.cpp.rows.search_space import widest_lanes
from kexp.kernels.cpp.sources import fill
from kexp.kernels.formula import epilogue_plan
from kexp.kernels.layer_specs import Cumsum, GroupNorm, Pool, Reduce
from kexp.records import Candidate, DeviceSpec, Shape

# The types of reduce.h.
REDUCTIONS = {
    "sum": "Total<false>",
    "mean": "Total<true>",
    "amax": "Peak<1>",
    "amin": "Peak<-1>",
    "argmax": "Position<1>",
    "argmin": "Position<-1>",
    "logsumexp": "LogSumExp",
}
MAX_WIDTH = 2**31 - 64  # that argmax and argmin count in 32 bits, with the last vector's spare lanes


class Config(NamedTuple):
    lanes: int


def configs(spec: Pool | GroupNorm | Reduce | Cumsum, shape: Shape, device: DeviceSpec) -> list[Config]:
    return [Config(16), Config(8)] if widest_lanes() == 16 else [Config(widest_lanes())]


def build(spec: Pool | GroupNorm | Reduce | Cumsum, config: Config) -> Candidate:
    values: dict[str, Any]
    match spec:
        case Pool(kind=kind):
            template, title = "pool", f"{kind} pooling in 1 to 3 dimensions"
            values = {"op": kind, "reduction": REDUCTIONS["amax" if kind == "max" else "mean"]}
        case GroupNorm(epilogue=formula):
            template, title = "group_norm", f"group norm, then\n{formula.text}" if formula else "group or instance norm"
            values = {"epilogue": render_epilogue(epilogue_plan(formula) if formula else None), "elements": C_TYPES}
            values["layout"] = spec.channels_last if formula else None
        case Reduce(kind=kind):
            template, title = "along_axis", f"{kind} along any axis"
            values = {"op": kind, "reduction": REDUCTIONS[kind], "max_width": MAX_WIDTH}
        case Cumsum():
            template, title, values = "along_axis", "cumsum along any axis", {"op": "cumsum"}
    values |= {"heading": f"{title}\nlanes={config.lanes}", "dtype": spec.dtype, "element": C_TYPES[spec.dtype]}
    sources = fill(template, "kernel.cpp", tuning=config, **values)
    return Candidate("cpp", f"v{config.lanes}", sources, params=config._asdict())
