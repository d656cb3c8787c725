"""The derived hypothesis against the best generated kernel's measured speedup, for each built-in op at three sizes."""

from typing import TypeVar

from benchmarks.searching import arguments, open_bench, store, workload_of
from benchmarks.tables import heading, row

from kexp.bench.bench import Bench
from kexp.records import Hypothesis, Proposed, Workload
from kexp.search import context, hypothesis
from kexp.search.calibration.arms import GENERATED
from kexp.search.search import REPORT_S, SearchPlan, ShapeSearch
from kexp.search.stages import Steps
from kexp.search.study import Study
from kexp.workflows.config.defaults import options_of, read_option
from kexp.workflows.session import gate_of

T = TypeVar("T")

# Beside each op's own shape: one token, and a short request.
SMALLER = {
    **dict.fromkeys(("linear", "linear_bfloat16", "linear_int8", "matmul", "gated_mlp"), ("1x1536x576", "16x1536x576")),
    **dict.fromkeys(("rope", "rope_interleaved"), ("1x9x1x64", "1x9x128x64")),
    **dict.fromkeys(("conv", "conv_transpose"), ("1x128x7x7", "1x128x14x14")),
    **dict.fromkeys(("pool", "group_norm", "instance_norm", "batch_norm"), ("1x64x7x7", "1x64x28x28")),
    "bmm": ("12x1x256x64", "12x64x64x64"),
    "attention": ("1x12x1x64", "1x12x64x64"),
    "cross_entropy": ("1x4096", "16x49152"),
}
OPS = [name for name in options_of("op") if name not in ("file", "fused")]


def stored(bench: Bench, steps: Steps[T]) -> T:
    while True:
        try:
            if isinstance(record := next(steps), Proposed):
                store(bench, record.candidate)
        except StopIteration as end:
            return end.value


def tested(bench: Bench, workload: Workload, budget: int | None) -> tuple[Hypothesis, float]:
    """The search's own steps, without the validation and the gate, which the other parts go through.

    The report spans the least time that a command's does.
    """
    family = GENERATED[bench.device.kind]
    gate = gate_of(read_option("", "decision")["gate"] | read_option("gate", "sequential"))
    ceilings = stored(bench, context.measure_ceilings(bench, gate.max_waiting_share))
    families = {family: budget or read_option("family", family)["budget"]}
    search = ShapeSearch(
        SearchPlan([workload], bench.device, gate, families, ceilings=ceilings), bench, Study(), workload
    )
    eager = stored(bench, search.propose_baselines())["eager"]
    claim = search.hypothesise(eager)
    candidates = stored(bench, search.propose())
    bench.build(candidates)
    best = stored(bench, search.stages.screen(candidates))
    _, speedups = stored(bench, search.stages.report({"candidate": best, "eager": eager}, min(REPORT_S)))
    return claim, speedups["eager"].estimate


if __name__ == "__main__":
    asked = arguments(__doc__, OPS, [])
    with open_bench(f"Hypotheses, {asked.dtype}", asked.device) as bench:
        heading("op", "shape", "limit", "predicted", "measured", "inside")
        held = []
        for op in asked.ops:
            for shape in asked.shapes or [*SMALLER.get(op, ("1x768", "128x768")), read_option("op", op)["shape"]]:
                claim, speedup = tested(bench, workload_of(op, shape, asked.dtype), asked.budget)
                if claim.predicted_range is None:
                    raise SystemExit("The machine is disturbed, so there is no prediction.")
                held.append(hypothesis.holds(claim, speedup))
                predicted = "{:.2f} to {:.2f}".format(*claim.predicted_range)
                row(op, shape, claim.limit, predicted, speedup, "yes" if held[-1] else "no")
            bench.retire()
        print(f"\nInside the predicted range: {sum(held)} of {len(held)} ({sum(held) / len(held):.0%})")
