"""The typed records that cross module and process borders, and that a run stores as they happen."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

Shape = tuple[int, ...]
Status = Literal["valid", "wrong", "build_error", "crashed", "timeout", "not_covered"]
Decision = Literal["promoted", "rejected", "inconclusive"]
Stage = Literal["screen", "confirm", "report", "rewrite"]


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


# What is asked for


@dataclass(frozen=True)
class OpSpec:
    """Enough for any process to load an op with `kexp.ops.load`."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)  # scalars and variants, such as eps
    inputs: str | None = None  # a file of saved tensors
    problem: "Candidate | None" = None  # the user's files, for the op named `file`


@dataclass(frozen=True)
class Workload:
    op: OpSpec
    shape: Shape
    dtype: str = "float32"
    level: str = "quick"  # of validation; `full` adds the slow cases
    dispatched: bool = False  # it shares a bundle with other shapes, so each call also pays for choosing a kernel
    model_bytes: int = 0  # of its model's weights, which pass through the caches between two uses of one weight
    varying: tuple[str, ...] = ()  # the sizes of a problem at whose other values a user's kernel is validated too
    backward: bool = False  # gradients are validated, and a call is timed with its backward pass
    narrow_bytes: int = 0  # of its saved float32 weights, those whose values all fit 16 bits


@dataclass(frozen=True)
class DeviceSpec:
    """The settings that every arm of a comparison shares."""

    kind: str = "cpu"
    threads: int = 1
    tf32: bool = False
    cache: str = "hot"
    allocator: str = "retain"  # freed memory, so that page faults do not drown a kernel; or the system's "default"
    index: int = 0
    clock: str = "wall"  # the one that decides, on a device that has several


@dataclass(frozen=True)
class Hypothesis:
    kind: str  # compute, memory, dispatch or fusion
    statement: str
    predicted_speedup: float  # over eager
    derived: bool
    limit: str | None = None  # what binds a good kernel, by the cost model: dispatch, memory or compute
    predicted_range: tuple[float, float] | None = None  # of the speedup, unless the user predicted it
    predicted_ns: dict[str, float] = field(default_factory=dict)  # each limit's part, the `candidate`'s sum, `eager`


@dataclass(frozen=True)
class Finding:
    """What the measurements say where a hypothesis did not hold."""

    points_to: str  # dispatch, memory, compute, allocation; or machine, if it changed; or model, if the kernel beat it
    evidence: str
    next: str  # what to try


# What is tried


@dataclass(frozen=True)
class Case:
    """A recipe for one set of inputs. `kexp.ops.inputs` lists the values and layouts."""

    name: str
    shape: Shape
    values: str = "normal"
    layout: str = "contiguous"
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)  # these override the op's
    float32: tuple[str, ...] = ()  # the arguments that are float32 beside a half-precision input
    sizes: dict[str, int] = field(default_factory=dict)  # these override a problem's
    optional: bool = False  # the op does not promise such a call, so a kernel may raise; it must not be silently wrong
    upstream: str = ""  # for a case of the backward pass, the kind of upstream gradient: see `kexp.ops.gradients`
    frozen: tuple[str, ...] = ()  # the arguments that then need no gradient


@dataclass(frozen=True)
class Candidate:
    """Source files, and the function among them that has the op's signature.

    The function returns `NotImplemented` for a call that it does not cover, and the runtime then falls back to eager.
    """

    family: str
    name: str  # short, and spells out the variant
    sources: dict[str, str]  # relative path to text
    entry: str = "kernel.py:kernel"
    params: dict[str, Any] = field(default_factory=dict)  # for people: whatever changes behaviour is in the sources

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps([self.entry, sorted(self.sources.items())]).encode()).hexdigest()

    @property
    def label(self) -> str:
        return f"{self.family}/{self.name}"

    @property
    def native_sources(self) -> list[str]:
        """The files that kexp builds. A user's kernel builds its own."""
        return [name for name in self.sources if self.family == "cpp" and name.endswith(".cpp")]


# What is found


@dataclass(frozen=True)
class Failure:
    """Why a candidate is wrong."""

    kind: str  # value, non_finite, dtype, shape, type, mutation, aliasing, state, exception, ...
    message: str
    case: Case | None = None


@dataclass(frozen=True)
class Trial:
    """The outcome of validating one candidate at one shape."""

    shape: Shape
    sha256: str
    status: Status
    reason: str = ""
    failure: Failure | None = None
    passed: int = 0  # cases
    not_covered: tuple[str, ...] = ()  # the cases that the candidate left to the fallback
    budget_used: float = 0.0  # the worst error over all cases, as a share of what was allowed


@dataclass(frozen=True)
class Timing:
    """One arm's samples in one replicate. Each is the time of one call, averaged over a block of `calls`."""

    samples_ns: tuple[float, ...]  # by the clock that decides
    calls: int
    page_faults: int = 0
    other_clocks_ns: dict[str, tuple[float, ...]] = field(default_factory=dict)
    new_values_slowdown: float | None = None  # one call on values never seen, over one on the usual values


@dataclass(frozen=True)
class Replicate:
    """All arms, timed in turn on one fresh placement of buffers and code. Sample i of each arm is from round i."""

    seed: int
    timings: dict[str, Timing]  # by arm
    worker: int = 0  # which process, counted from the start of the run
    waiting_share: float = 0.0  # how much of the time the worst-off thread was ready but had no core
    disturbances: tuple[str, ...] = ()  # what the device reported meanwhile, each with its remedy


@dataclass(frozen=True)
class Verdict:
    decision: Decision
    reason: str
    replicates: int
    unstable: bool = False  # the stability gate stopped it


@dataclass(frozen=True)
class Interval:
    """A median with its 95% interval."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Ceilings:
    """The most that a device was measured to do. The three tuples run in step, by rising size."""

    working_set_bytes: tuple[int, ...]
    read_bytes_per_s: tuple[float, ...]
    copy_bytes_per_s: tuple[float, ...]  # bytes read plus bytes written
    flops_per_s: dict[str, float]  # by dtype
    call_ns: float  # of an eager op on one element
    probes: str  # native or torch
    contended: bool = False  # other work got in the way, so the true ceilings are higher
    waking_ns: float = 0  # of a parallel region on a CPU, beyond its work
    cache_bytes: tuple[int, ...] = ()  # that a CPU's threads have at each level, from L1 on
    # Only where they were measured for one workload, on a CPU:
    streaming_speedup: float | None = None  # of a copy whose stores bypass the caches, over a plain one
    function_per_s: dict[str, float] = field(default_factory=dict)  # elements, through its exp, erf and the like
    cycles_per_s: float | None = None  # of all threads together
    tile_flops_per_s: float | None = None  # of its GEMM's register tile


@dataclass(frozen=True)
class Roof:
    """The least time that one call can take under a device's ceilings."""

    floor_ns: float
    limit: str  # which ceiling sets it: memory, compute or dispatch
    flops: int
    bytes_moved: int
    bytes_per_s: float  # the ceiling at this working set


# What a search yields, beside trials


@dataclass(frozen=True)
class Note:
    """Something that the user should know, such as why a family was left out."""

    text: str


@dataclass(frozen=True)
class Proposed:
    """Yielded, and so stored, before any of the candidate runs. Baselines are too, and each `kernel` of a model."""

    shape: Shape
    candidate: Candidate
    role: Literal["candidate", "baseline", "incumbent", "reference", "kernel"] = "candidate"


@dataclass(frozen=True)
class Measured:
    shape: Shape
    stage: Stage
    arms: dict[str, str]  # arm name to its candidate's hash
    replicate: Replicate


@dataclass(frozen=True)
class Decided:
    """The gate's verdict on the `confirm` replicates of this shape, whose arms are `candidate` and `incumbent`."""

    shape: Shape
    candidate: str
    incumbent: str
    attempt: int  # one more than the study's earlier confirmations that did not promote
    verdict: Verdict


@dataclass(frozen=True)
class ShapeResult:
    shape: Shape
    decision: Decision
    reason: str
    hypothesis: Hypothesis
    best: str | None = None  # the hash of the fastest valid candidate, promoted or not
    speedup: dict[str, Interval] | None = None  # of `best`, by baseline
    held: bool | None = None  # whether the hypothesis did
    time_ns: dict[str, float] = field(default_factory=dict)  # by arm: `candidate` and the baselines
    peak_bytes: dict[str, int] = field(default_factory=dict)
    timer_overhead_ns: float | None = None  # per call
    packed_bytes: int = 0  # the copies of constants that `best` keeps between calls
    packing_ns: int = 0  # making them, once and outside every timing
    roof: Roof | None = None
    ceiling_fraction: dict[str, float] = field(default_factory=dict)  # by arm: the roof's floor over the arm's time
    beats_ceiling: tuple[str, ...] = ()  # the arms whose time is too short for the work
    other_clocks_ns: dict[str, dict[str, float]] = field(default_factory=dict)  # by clock, then by arm
    p95_ns: dict[str, float] = field(default_factory=dict)  # by arm, where single calls were timed
    saved_bytes: dict[str, int] = field(default_factory=dict)  # by arm: the tensors that forward saves for backward
    finding: Finding | None = None
    disturbance: str | None = None  # why the reported times are doubtful


@dataclass(frozen=True)
class FinalVerdict:
    """The decision on a whole model, from the `ShapeResult` of each size."""

    decision: Decision
    slower_at: tuple[Shape, ...] = ()  # the sizes that veto a promotion at the others


@dataclass(frozen=True)
class MixMeasured:
    """The loss of a model with some linear layers in lower precision, against the original, on real inputs."""

    name: str
    sha256: str
    split: str  # choose, or judge: the accuracy gate's verdict, on inputs that nothing else saw
    losses: tuple[float, ...]  # one for each input
    agreement: float | None  # for logits: the share of positions with the same top token
    bound: float  # on the mean loss, one-sided 95%; while choosing, a forecast of the judged one
    max_loss: float
    speedup: float  # over the exact variant, in a short screen
    kept_exact: tuple[str, ...]  # weights

    @property
    def passed(self) -> bool:
        return self.bound < self.max_loss


# What a profile finds


@dataclass(frozen=True)
class Hotspot:
    """All the calls of one kind in one run of a model."""

    label: str
    time_ns: float
    share: float  # of the unprofiled wall time, or of a supplied table's total
    calls: int | None = None
    sites: tuple[str, ...] = ()  # the modules that make the calls
    tensors: tuple[str, ...] = ()  # the dtype, shape and strides of the first call's arguments
    ceiling_fraction: float | None = None  # the least time that the device's ceilings allow, over the time
    limit: str | None = None  # which ceiling that is
    projected_speedup: float | None = None  # of the whole model, if these calls took that least time


@dataclass(frozen=True)
class Profiled:
    shape: Shape
    wall: Timing  # of runs with no profiler
    hotspots: tuple[Hotspot, ...]
    disturbance: str | None = None  # why these times are unreliable


# What a calibration yields, beside those


@dataclass(frozen=True)
class Protocol:
    """All that a calibration will do and what counts as a pass, fixed before its first sample."""

    workload: Workload
    device: DeviceSpec
    gate: dict[str, Any]
    subject: str  # the hash of the kernel that every arm is a copy of
    seed: int
    decisions: int  # null controls
    gains: tuple[float, ...]
    planted_decisions: int  # per gain
    load: bool
    max_promoted_share: float  # of the null controls
    max_unstable_share: float
    required_gain: float  # must be found at the required rate
    required_power: float

    @property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Planted:
    """Extra work in the incumbent, and the gain that it gave in replicates that neither sized it nor decide on it."""

    gain: float
    obtained: Interval


@dataclass(frozen=True)
class Control:
    """One decision whose right answer is known. A gain of 0 is a null control."""

    gain: float
    verdict: Verdict
    elapsed_s: float


@dataclass(frozen=True)
class ProblemResult:
    """One problem of a suite."""

    name: str  # its path in the suite's folder
    sha256: str  # of its files and its solutions'
    status: str  # a decision; the worst status if no candidate was valid; no_candidate, no_solution, skipped or failed
    reason: str
    best: str | None = None  # the label of the fastest valid candidate
    speedup: dict[str, Interval] = field(default_factory=dict)  # by baseline
    time_ns: dict[str, float] = field(default_factory=dict)  # by arm
    run_id: str | None = None  # of its `optimize`, if that finished
    elapsed_s: float = 0.0
    disturbance: str | None = None  # why its times are doubtful


Record = (
    Note
    | Ceilings
    | Proposed
    | Trial
    | Measured
    | Decided
    | ShapeResult
    | FinalVerdict
    | MixMeasured
    | Profiled
    | Protocol
    | Planted
    | Control
    | ProblemResult
)
