"""What a named study holds its runs to, and how it shows in a result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kexp.records import shape_text
from kexp.runtime.bundle import file_hash
from kexp.search.search import SearchPlan
from kexp.search.study import Study

GATE_KEYS = ("alpha", "threshold", "family_size")  # what the error bound rests on; a gate's patience may change
MACHINE_KEYS = ("device_model", "vector_isa")


def subject(plan: SearchPlan) -> dict[str, object]:
    first, device = plan.workloads[0], plan.device
    return {
        "op": first.op.name,
        "problem": first.op.problem and first.op.problem.sha256[:16],
        "op.inputs": first.op.inputs and file_hash(Path(first.op.inputs))[:16],
        **{f"op.{key}": value for key, value in first.op.options.items()},
        "shape": " ".join(sorted(shape_text(workload.shape) for workload in plan.workloads)),
        "dtype": first.dtype,
        "gate": plan.gate.name,
        **{f"gate.{key}": value for key, value in vars(plan.gate).items() if key in GATE_KEYS},
        "device": device.kind,
        **{key: getattr(device, key) for key in ("threads", "tf32", "cache", "allocator", "clock")},
    }


def machine(environment: Mapping[str, str]) -> dict[str, object]:
    return {key: environment.get(key) for key in MACHINE_KEYS}


def study_fields(study: Study) -> dict[str, Any] | None:
    if study.path is None:
        return None
    best = {shape_text(shape): candidate.sha256 for shape, candidate in study.incumbents.items()}
    return {"name": study.path.stem, "spent": study.spent, "incumbents": best, "bundle": study.bundle}
