"""Runs kexp's own search for the kernel benchmarks, and prints their tables."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kexp.bench import jobs
from kexp.bench.bench import Bench
from kexp.bench.worker import Limits
from kexp.devices import host
from kexp.records import Candidate, DeviceSpec, Note, OpSpec, Proposed, ShapeResult, Trial, Workload
from kexp.search.calibration.arms import GENERATED
from kexp.search.search import SearchPlan, search
from kexp.search.study import Study
from kexp.workflows.config.defaults import read_option
from kexp.workflows.config.workloads import parse_shapes
from kexp.workflows.session import gate_of


def arguments(description: str | None, ops: Sequence[str], shapes: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", choices=list(GENERATED))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--ops", nargs="+", default=ops)
    parser.add_argument("--shapes", nargs="+", default=shapes)
    parser.add_argument("--budget", type=int, help="candidates per shape; by default as many as `optimize` tries")
    return parser.parse_args()


def workload_of(op: str, shape: str, dtype: str, **options: Any) -> Workload:
    defaults = {key: value for key, value in read_option("op", op).items() if key not in ("name", "shape")}
    return Workload(OpSpec(op, defaults | options), parse_shapes(shape)[0], dtype)


@contextmanager
def open_bench(title: str, kind: str, cache: str | None = None) -> Iterator[Bench]:
    device = DeviceSpec(kind, host.default_threads(), cache=cache or read_option("device", kind)["cache"])
    with tempfile.TemporaryDirectory() as folder, Bench(device, Limits()) as bench:
        bench.attach(Path(folder), Path(folder) / "workers.log")
        model = bench.run(jobs.environment)["device_model"]
        print(f"\n## {title}\n\n{model}, {device.threads} threads, {device.cache} cache, torch {torch.__version__}\n")
        yield bench


def store(bench: Bench, candidate: Candidate) -> None:
    for name, text in candidate.sources.items():
        (bench.sources / candidate.sha256 / name).parent.mkdir(parents=True, exist_ok=True)
        (bench.sources / candidate.sha256 / name).write_text(text)


def best_generated(
    bench: Bench, workload: Workload, baselines: Sequence[str], budget: int | None
) -> tuple[ShapeResult, Candidate]:
    """The search of the generated family alone. A candidate that is not valid ends the benchmark."""
    family = GENERATED[bench.device.kind]
    gate = gate_of(read_option("", "decision")["gate"] | read_option("gate", "sequential"))
    plan = SearchPlan(
        [workload], bench.device, gate, {family: budget or read_option("family", family)["budget"]}, baselines
    )
    candidates = {}
    for record in search(plan, bench, Study()):
        if isinstance(record, Proposed):
            store(bench, record.candidate)
            candidates[record.candidate.sha256] = record.candidate
        if isinstance(record, Note):
            print(f"note on {workload.op.name} {workload.shape}: {record.text}", file=sys.stderr)
        if isinstance(record, Trial) and record.status != "valid":
            raise SystemExit(f"{workload}: {candidates[record.sha256].name} is {record.status}: {record.reason}")
    assert isinstance(record, ShapeResult) and record.best, record
    if missing := set(baselines) - set(record.speedup):
        raise SystemExit(f"The baseline {missing.pop()} did not run, so there is nothing fair to report.")
    return record, candidates[record.best]


def over_the_fastest(result: ShapeResult) -> float:
    assert result.speedup
    return min(interval.estimate for interval in result.speedup.values())
