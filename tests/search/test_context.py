from dataclasses import replace

import pytest

from kexp.bench import second_opinions
from kexp.kernels import FAMILIES
from kexp.records import Candidate, Ceilings, DeviceSpec, Note, OpSpec, ShapeResult, Workload
from kexp.search.search import SearchPlan, search
from kexp.search.study import Study
from kexp.workflows.config.defaults import read_option
from kexp.workflows.session import gate_of

WORKLOAD = Workload(OpSpec("softmax"), (25, 500))  # 100 kB, which the scripted ceiling moves in 100 ns
GATE = gate_of(read_option("", "decision")["gate"] | read_option("gate", "sequential"))
KERNEL = Candidate("torch", "given", {"kernel.py": "def kernel(x):\n    return x.softmax(-1)\n"})


@pytest.fixture
def run(scripted_bench, monkeypatch):
    def run(candidate_ns, eager_ns):
        monkeypatch.setitem(FAMILIES, "given", (lambda request: [KERNEL], ()))
        scripted_bench.pace = lambda workload, arm: candidate_ns if arm == KERNEL else eager_ns
        plan = SearchPlan([WORKLOAD], DeviceSpec(), GATE, {"given": 1})
        records = scripted_bench.store(search(plan, scripted_bench, Study()))
        [result] = [record for record in records if isinstance(record, ShapeResult)]
        return result, records

    return run


def test_the_hypothesis_and_the_result_are_stated_against_the_ceiling(run):
    result, _ = run(candidate_ns=125, eager_ns=500)
    assert result.ceiling_fraction == pytest.approx({"candidate": 0.8, "eager": 0.2})
    claim = result.hypothesis
    low, high = claim.predicted_range
    assert claim.predicted_ns["eager"] == 500 and low < claim.predicted_speedup < high <= 1.5 * low
    assert result.beats_ceiling == ()


def test_a_time_that_beats_the_ceiling_is_flagged_after_measuring_it_again(run):
    result, records = run(candidate_ns=20, eager_ns=110)
    assert result.beats_ceiling == ("candidate",)
    assert sum(isinstance(record, Ceilings) for record in records) == 2
    assert any("500% of the memory ceiling" in record.text for record in records if isinstance(record, Note))
    assert (result.held, result.finding.points_to) == (False, "model")


def test_a_hypothesis_holds_inside_its_range_alone_and_else_says_what_to_try(run):
    predicted_ns = run(candidate_ns=125, eager_ns=500)[0].hypothesis.predicted_ns["candidate"]
    near, slow = (run(factor * predicted_ns, eager_ns=500)[0] for factor in (1.1, 3))
    assert (near.held, near.finding, slow.held) == (True, None, False)
    assert slow.finding.points_to == "memory" and "passes over its data" in slow.finding.evidence


def test_disturbed_times_test_no_hypothesis_and_are_given_no_share_of_a_ceiling(run, scripted_bench, monkeypatch):
    steady = scripted_bench._scripted
    monkeypatch.setattr(scripted_bench, "_scripted", lambda *arguments: replace(steady(*arguments), waiting_share=0.9))
    result, records = run(candidate_ns=125, eager_ns=500)
    assert (result.held, result.finding, result.ceiling_fraction) == (None, None, {})
    assert "contended" in result.disturbance
    assert any("times are doubtful" in record.text for record in records if isinstance(record, Note))


def test_a_second_opinion_that_fails_is_a_note_and_costs_no_other(run, monkeypatch):
    jobs = {"broken": divmod, "graph": second_opinions.graph}
    monkeypatch.setitem(second_opinions.JOBS, "cpu", jobs)
    result, records = run(candidate_ns=125, eager_ns=500)
    assert result.decision == "promoted"
    assert {clock: set(times) for clock, times in result.other_clocks_ns.items()} == {"graph": {"candidate", "eager"}}
    assert any("no times by broken" in record.text for record in records if isinstance(record, Note))
