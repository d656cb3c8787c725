"""The types of the configuration. Defaults are defined in `conf/` alone."""

from dataclasses import asdict, dataclass, field
from typing import Any

Group = dict[str, Any]  # its keys depend on the option chosen, and are checked against what that option takes


@dataclass
class LimitsConfig:
    timeout_s: float
    memory_gib: float | None


@dataclass
class TrackingConfig:
    uri: str | None
    experiment: str | None
    sweep: str | None


@dataclass
class Config:
    # The dotted keys that the user set. They win over a value from a file of inputs or an earlier run; defaults do not.
    given: frozenset[str] = field(default=frozenset(), kw_only=True, metadata={"is_key": False})

    def as_stored(self) -> dict[str, Any]:
        """The keys and their values, which a run stores and `resume` compares."""
        return {key: value for key, value in asdict(self).items() if key != "given"}


@dataclass
class CommonConfig(Config):
    device: Group
    threads: int | None
    tf32: bool
    cache: str | None
    seed: int
    json: str | None
    limits: LimitsConfig
    tracking: TrackingConfig


@dataclass
class WorkloadConfig(CommonConfig):
    op: Group
    shape: Any
    dtype: str
    level: str
    backward: bool


@dataclass
class FamilyConfig:
    name: str
    budget: int | None


@dataclass
class HypothesisConfig:
    kind: str | None
    statement: str | None
    predicted_speedup: float | None


@dataclass
class OptimizeConfig(WorkloadConfig):
    gate: Group
    family: FamilyConfig
    baselines: list[str]
    hypothesis: HypothesisConfig
    resume: bool
    candidate: str | None
    study: str | None
    max_memory_rise: float | None
    incumbent: str


@dataclass
class CheckConfig(WorkloadConfig):
    candidate: str | None
    case: str | None


@dataclass
class ControlsConfig:
    decisions: int
    gains: list[float]
    planted_decisions: int
    load: bool


@dataclass
class ReplayConfig(CommonConfig):
    run: str


@dataclass
class RooflineConfig(CommonConfig):
    run: str | None
    refresh: bool
    ncu: bool
    gate: Group


@dataclass
class ModelConfig(CommonConfig):
    model: Group
    batch: Any
    seq: Any
    shape: Any
    inputs: str | None
    workload: str
    new_tokens: int
    dtype: str
    gate: Group


@dataclass
class CalibrateConfig(WorkloadConfig, ModelConfig):
    calibrate: ControlsConfig


@dataclass
class SuppliedConfig:
    path: str | None
    unit: str | None
    decimal: str | None


@dataclass
class ProfileConfig(ModelConfig):
    top: int
    supplied: SuppliedConfig


@dataclass
class SearchConfig:
    targets: int
    min_share: float
    min_gain: float
    max_call_ms: float
    budget: int


@dataclass
class ExtractConfig(ModelConfig):
    run: str
    search: SearchConfig


@dataclass
class AccuracyConfig:
    inputs: str | None
    loss: str
    max_loss: float | None


@dataclass
class VerdictConfig(ModelConfig):
    baselines: list[str]
    rewrites: str
    pack: bool
    precision: str
    accuracy: AccuracyConfig


@dataclass
class ReintegrateConfig(VerdictConfig):
    run: str


@dataclass
class TuneConfig(VerdictConfig):
    search: SearchConfig
    resume: bool
