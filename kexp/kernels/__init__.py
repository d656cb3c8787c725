"""Families propose candidates. Nothing here runs one."""

from collections.abc import Callable

from kexp.kernels import aten, cpp, inductor, triton
from kexp.kernels.family import Family, Request
from kexp.records import Candidate

# Each family, with the devices on which `family=auto` tries it.
FAMILIES: dict[str, tuple[Family, tuple[str, ...]]] = {
    "cpp": (cpp.propose, ("cpu",)),
    "triton": (triton.propose, ("cuda",)),
    "torch": (aten.propose, ("cpu", "cuda", "mps")),
    "compile": (inductor.propose, ("cpu", "cuda", "mps")),
}

BASELINES: dict[str, Callable[[Request], Candidate]] = {
    "eager": lambda request: aten.baseline(request.workload),
    "compile": inductor.baseline,
}
