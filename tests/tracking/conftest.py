import shutil
from dataclasses import replace

import pytest

from kexp.records import (
    Candidate,
    Case,
    Decided,
    Failure,
    Hypothesis,
    Interval,
    Measured,
    Proposed,
    Replicate,
    ShapeResult,
    Timing,
    Trial,
    Verdict,
)
from kexp.search.outcome import result_fields
from kexp.tracking import Store, start_run


@pytest.fixture
def store(tmp_path, empty_store):
    return Store(shutil.copytree(empty_store, tmp_path / "a b%20?é" / "mlruns"))


@pytest.fixture
def markup():
    return "<img src=x onerror=alert(1)> **bold** | [link](page) 'quoted'"


@pytest.fixture
def search(markup):
    """The records of a small search with made-up times, in which the user's text is full of markup."""
    shape = (8, 64)
    eager = Candidate("eager", "eager", {"kernel.py": "def kernel(x):\n    return x.sum(-1)\n"})
    fast = Candidate("cpp", "fast", {"kernel.py": f"# {markup}\n", "sum.cpp": "float sum;\n"}, params={"unroll": 4})
    wrong = Candidate("file", markup, {"kernel.py": "def kernel(x):\n    return x\n"})
    arms = {"candidate": fast.sha256, "incumbent": eager.sha256}
    timings = {"candidate": Timing((100.0, 100.0, 101.0), 5), "incumbent": Timing((200.0, 202.0, 201.0), 5)}
    return [
        Proposed(shape, eager, "baseline"),
        Proposed(shape, fast),
        Proposed(shape, wrong),
        Trial(shape, fast.sha256, "valid", passed=9, budget_used=0.25),
        Trial(shape, wrong.sha256, "wrong", markup, Failure("value", markup, Case("constant row", (1, 3)))),
        Measured(shape, "screen", {"fast": fast.sha256}, Replicate(0, {"fast": Timing((99.0, 98.0), 5)})),
        *(Measured(shape, "confirm", arms, Replicate(seed, timings)) for seed in range(4)),
        Decided(shape, fast.sha256, eager.sha256, 1, Verdict("promoted", "enough evidence", 4)),
        ShapeResult(
            shape,
            "promoted",
            "enough evidence",
            Hypothesis("memory", markup, 1.5, derived=False),
            fast.sha256,
            {"eager": Interval(2.0, 1.9, 2.1)},
            held=True,
            time_ns={"candidate": 100.0, "eager": 201.0},
            peak_bytes={"candidate": 32, "eager": 32},
        ),
    ]


@pytest.fixture
def record_search(search):
    def record(store, name="sum 8x64"):
        params = {"op": "sum", "shape": "8x64", "dtype": "float32", "device": "cpu"}
        with start_run(store, "optimize", name, {"seed": 0}, params) as run:
            for record in search:
                run.add(record)
            run.finish({"decision": "promoted", "speedup": search[-1].speedup})
        return run

    return record


@pytest.fixture
def record_edit(search, markup):
    """A run of a study, on one version of the user's kernel. Without a speedup, the kernel was wrong."""

    def record(store, decision, speedup=None, spent=0, disturbance=None):
        kernel, shape = Candidate("file", "k.py", {"kernel.py": f"# {decision} {speedup}\n"}), search[-1].shape
        result = ShapeResult(shape, decision, "by the gate", search[-1].hypothesis, disturbance=disturbance)
        if speedup:
            interval = Interval(speedup, speedup - 0.1, speedup + 0.1)
            times_ns = {"candidate": 1e5, "eager": speedup * 1e5}
            result = replace(result, best=kernel.sha256, speedup={"eager": interval}, time_ns=times_ns)
        trial = Trial(shape, kernel.sha256, "valid" if speedup else "wrong", markup)
        records = [Proposed(shape, kernel), trial, search[6], result]
        params = {"op": "sum", "shape": "8x64", "study": "mine", "gate": "sequential", "gate.alpha": 0.001}
        with start_run(store, "optimize", "sum 8x64", {}, params) as run:
            for each in records:
                run.add(each)
            run.finish(result_fields(records) | {"study": {"spent": spent}})
        return run

    return record
