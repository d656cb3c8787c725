import pytest

from kexp.records import Candidate, DeviceSpec, Note, OpSpec, Workload
from kexp.search.search import SearchPlan, search
from kexp.search.study import Study
from kexp.workflows.config.defaults import read_option
from kexp.workflows.session import gate_of

WORKLOAD = Workload(OpSpec("sum"), (8, 16))


def from_a_file(name, result):
    source = f"def kernel(x):\n    return {result} if x.shape == (8, 16) else NotImplemented\n"
    return Candidate("file", name, {"kernel.py": source})


@pytest.mark.full
def test_a_baseline_from_a_file_is_timed_only_if_it_is_valid(shared_bench):
    gate = gate_of(read_option("", "decision")["gate"] | read_option("gate", "sequential"))
    own = {WORKLOAD.shape: [from_a_file("mine.py", "x.sum(1)")]}
    rivals = {WORKLOAD.shape: [from_a_file("right.py", "x.sum(-1)"), from_a_file("wrong.py", "x.mean(-1)")]}
    plan = SearchPlan([WORKLOAD], DeviceSpec(), gate, {"file": 1}, ["right.py", "wrong.py"], own=own, rivals=rivals)
    *records, result = shared_bench.store(search(plan, shared_bench, Study()))
    assert list(result.speedup) == ["eager", "right.py"]
    assert any(
        "wrong.py is left out, with the status wrong: case" in each.text for each in records if isinstance(each, Note)
    )
