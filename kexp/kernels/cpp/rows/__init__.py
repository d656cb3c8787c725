"""Row programs in C++."""

import dataclasses

from kexp.kernels.cpp.rows import render, search_space
from kexp.kernels.spec import RowKernel, RowOp
from kexp.records import Candidate, DeviceSpec, Shape

COLUMN_OUTPUTS = True
AT_RUN_TIME = ("threads", "rows_per_task", "stream")  # their best values depend on the number of rows


def configs(spec: RowKernel | RowOp, shape: Shape, device: DeviceSpec) -> list[render.Tuning]:
    choices = search_space.space(spec.plan, spec.plan.sizes(shape), device.threads)
    if isinstance(spec, RowKernel):  # a model calls one kernel at every size
        choices = {name: values for name, values in choices.items() if name not in AT_RUN_TIME}
    return search_space.ranked(choices)


def build(spec: RowKernel | RowOp, config: render.Tuning) -> Candidate:
    sources = render.render(spec.name, spec.title, spec.plan, config)
    return Candidate("cpp", config.name, sources, params=dataclasses.asdict(config))
