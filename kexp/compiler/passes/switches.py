"""Keeps a region's forwards for both values of a boolean setting, such as `config.use_cache`, if both were traced.

A region has one set of guards. So such a setting leaves that set, and each forward checks the value that it needs.
"""

import dataclasses
from collections.abc import Sequence

from kexp.compiler.capture.tracing import Trace
from kexp.compiler.ir import Step


def check_switches(traces: Sequence[Trace]) -> Sequence[Trace]:
    seen = {switch for trace in traces for switch in trace.switches.items()}
    flipped = {path for path, value in seen if (path, not value) in seen}
    flipped -= {path for trace in traces for path in flipped if path in trace.guards and path not in trace.switches}
    checked = []
    for trace in traces:
        steps: list[Step] = []
        for path in (path for path in trace.switches if path in flipped):
            owner = Step("bound", detail=("value", path[:-1]))
            steps += owner, Step("check", "getattr({}, {}) is {}", (owner, path[-1], trace.switches[path]))
        if steps:
            graph = dataclasses.replace(trace.graph, steps=[*steps, *trace.graph.steps])
            guards = {path: text for path, text in trace.guards.items() if path not in flipped}
            trace = dataclasses.replace(trace, graph=graph, guards=guards)
        checked.append(trace)
    return checked
