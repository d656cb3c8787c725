"""What a reintegration is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kexp.gates import Gate
from kexp.kernels.spec import KernelSpec
from kexp.models.precision.measuring import Criterion
from kexp.models.precision.real_inputs import Accuracy
from kexp.models.scenario import Scenario
from kexp.models.timing import ModelSettings
from kexp.records import Candidate

GATINGS = ("together", "each", "none")


@dataclass(frozen=True)
class Searched:
    """What `optimize` found for one target."""

    spec: KernelSpec
    shares: Mapping[str, float]  # of the model's eager time, by scenario
    kernel: Candidate | None  # None where no kernel beat eager
    speedup: float = 1.0  # over eager, on its own


@dataclass(frozen=True)
class ModelPlan:
    scenarios: tuple[Scenario, ...]
    searched: Sequence[Searched]
    gate: Gate
    settings: ModelSettings
    baselines: Sequence[str] = ("eager",)
    gating: str = "together"  # of rewrites
    seed: int = 0
    accuracy: tuple[Accuracy, Criterion] | None = None  # None keeps every layer exact
