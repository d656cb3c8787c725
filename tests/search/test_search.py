import json
import random

import pytest
import torch

from kexp import runtime
from kexp.bench.bench import Bench
from kexp.bench.jobs import OpSubject
from kexp.bench.worker import Limits
from kexp.gates import SequentialGate
from kexp.kernels import BASELINES, FAMILIES
from kexp.records import Candidate, Decided, DeviceSpec, Measured, Note, OpSpec, Proposed, Trial, Workload
from kexp.search.bundling import write_bundle
from kexp.search.outcome import result_fields
from kexp.search.search import SearchPlan, search
from kexp.search.stages import Stages
from kexp.search.study import Study

GATE = SequentialGate(0.01, 0.15, 0.5, alpha=0.001, give_up=0.03, max_replicates=150)
SMALL, LARGE = (Workload(OpSpec("softmax"), shape) for shape in [(8, 64), (64, 64)])


def candidate(name, body="return torch.softmax(x, -1)", top=""):
    return Candidate("torch", name, {"kernel.py": f"import os, torch\n# {name}\n{top}\ndef kernel(x):\n    {body}\n"})


@pytest.fixture
def run(scripted_bench, monkeypatch):
    def run(candidates, paces, workloads=(SMALL,), study=None, **plan):
        monkeypatch.setitem(FAMILIES, "given", (lambda request: candidates, ()))
        scripted_bench.pace = lambda workload, arm: paces.get((arm.name, workload.shape), paces.get(arm.name, 100.0))
        plan = SearchPlan(workloads, DeviceSpec(), GATE, **{"families": {"given": 9}} | plan)
        return scripted_bench.store(search(plan, scripted_bench, study or Study()))

    return run


def statuses(records):
    return {entry["name"]: entry["status"] for entry in result_fields(records)["candidates"]}


def test_the_fastest_valid_candidate_is_promoted_and_the_others_are_recorded(run):
    candidates = [
        candidate("broken", top="import no_such_module"),
        candidate("crashing", "os.abort()"),
        candidate("wrong", "return torch.zeros_like(x)"),
        candidate("declining", "return NotImplemented"),
        candidate("slow"),
        candidate("fast"),
    ]
    records = run(candidates, {"slow": 80.0, "fast": 50.0, "wrong": 1.0})
    result = result_fields(records)
    assert list(statuses(records).values()) == ["build_error", "crashed", "wrong", "not_covered", "valid", "valid"]
    assert (result["decision"], result["shapes"][0]["best"]) == ("promoted", candidates[-1].sha256)
    assert result["speedup"]["eager"].estimate == pytest.approx(2)
    assert "SIGABRT" in result["candidates"][1]["reason"]
    assert result["candidates"][2]["failure"].case is not None


def test_every_source_is_yielded_before_anything_runs(run):
    kinds = [type(record) for record in run([candidate("a"), candidate("b")], {})]
    assert Proposed not in kinds[kinds.index(Trial) :]
    assert kinds.index(Trial) < kinds.index(Measured) < kinds.index(Decided)


def test_with_nothing_valid_the_run_is_rejected_and_has_no_speedup(run):
    result = result_fields(run([candidate("wrong", "return x + 0")], {}))
    assert (result["decision"], result["speedup"]) == ("rejected", None)


def test_a_candidate_that_idles_only_while_timed_is_dropped_and_the_next_one_wins(run):
    in_timer = "any(f.f_code.co_name == 'time_block' for f, _ in traceback.walk_stack(sys._getframe()))"
    cheat = candidate("cheat", f"return x * 0 if {in_timer} else torch.softmax(x, -1)", "import sys, traceback")
    records = run([cheat, candidate("honest")], {"cheat": 1.0, "honest": 50.0})
    assert statuses(records) == {"cheat": "wrong", "honest": "valid"}
    assert result_fields(records)["speedup"]["eager"].estimate == pytest.approx(2)


def test_each_shape_has_its_own_winner_and_eager_stays_where_nothing_beats_it(run, tmp_path):
    study, marked = Study(), candidate("marked", "CALLS.append(1); return torch.softmax(x, -1)", "CALLS = []")
    paces = {("marked", SMALL.shape): 25.0, ("marked", LARGE.shape): 400.0}
    result = result_fields(run([marked], paces, (SMALL, LARGE), study))
    assert [shape["decision"] for shape in result["shapes"]] == ["promoted", "rejected"]
    assert (result["decision"], result["speedup"]["eager"].estimate) == ("promoted", pytest.approx(1))

    write_bundle(tmp_path, DeviceSpec(), [(each, study.incumbents.get(each.shape)) for each in (SMALL, LARGE)], {})
    assert [bool(shape["kernel"]) for shape in json.loads((tmp_path / "manifest.json").read_text())["shapes"]] == [1, 0]
    x = torch.randn(8, 64)
    assert runtime.load(tmp_path)(x).equal(x.softmax(-1))


def test_a_rejection_spends_the_budget_and_a_promotion_gets_it_back(run):
    study = Study()
    attempts = [
        next(record.attempt for record in run([candidate(name)], paces, study=study) if isinstance(record, Decided))
        for name, paces in [("same", {}), ("good", {"good": 50.0}), ("no_better", {"good": 50.0, "no_better": 50.0})]
    ]
    assert (attempts, study.spent, study.incumbents[SMALL.shape].name) == ([1, 2, 2], 2, "good")


@pytest.mark.parametrize(("predicted", "held"), [(1.5, True), (3.0, False)])
def test_the_result_says_whether_the_users_hypothesis_held(run, predicted, held):
    claim = {"kind": "memory", "statement": "One pass.", "predicted_speedup": predicted}
    shape = result_fields(run([candidate("fast")], {"fast": 50.0}, hypothesis=claim))["shapes"][0]
    assert (shape["held"], shape["hypothesis"].derived, shape["hypothesis"].statement) == (held, False, "One pass.")


def test_a_baseline_that_fails_is_left_out_and_the_verdict_stands(run, monkeypatch):
    monkeypatch.setitem(BASELINES, "frail", lambda request: candidate("frail", "os.abort()"))
    records = run([candidate("fast")], {"fast": 50.0}, baselines=("eager", "frail"))
    assert sum(isinstance(record, Decided) for record in records) == 1
    assert list(result_fields(records)["speedup"]) == ["eager"]
    assert any("frail is left out" in note for note in result_fields(records)["notes"])


def test_without_a_compiler_the_run_says_how_to_get_one_and_goes_on(run, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    records = run([], {}, families={"cpp": 4, "torch": 4, "compile": 1}, baselines=("eager", "compile"))
    assert any("apt install g++" in record.text for record in records if isinstance(record, Note))
    assert statuses(records) == {"exp_in_place": "valid"}
    assert list(result_fields(records)["speedup"]) == ["eager"]


def test_a_search_against_the_default_kernel_reports_only_a_kernel_that_beats_it(run):
    default, rival = candidate("default"), candidate("rival")
    for pace, decision in ((60.0, "rejected"), (40.0, "promoted")):
        study = Study()
        records = run([default, rival], {"default": 50.0, "rival": pace}, study=study, defaults={SMALL.shape: default})
        assert default not in study.incumbents.values()
        [shape] = result_fields(records)["shapes"]
        assert (shape["decision"], bool(shape["speedup"])) == (decision, decision == "promoted")
    assert shape["speedup"]["default"].estimate == pytest.approx(1.25)


@pytest.mark.full
@pytest.mark.parametrize("is_quick_to_start", [True, False], ids=["as an op", "as a model"])
def test_a_report_comes_from_six_processes_and_a_slow_baseline_stays_in_one(tmp_path, monkeypatch, is_quick_to_start):
    monkeypatch.setattr(OpSubject, "is_quick_to_start", is_quick_to_start)
    arms = {"candidate": candidate("fast"), "eager": candidate("eager"), "compile": candidate("other")}
    with Bench(DeviceSpec(), Limits()) as bench:
        bench.attach(tmp_path, tmp_path / "workers.log")
        for arm in arms.values():
            (tmp_path / arm.sha256).mkdir()
            (tmp_path / arm.sha256 / "kernel.py").write_text(arm.sources["kernel.py"])
        steps = Stages(bench, GATE, OpSubject(SMALL), random.Random(0)).report(arms)
        records = [record for record in steps if isinstance(record, Measured)]
    workers = {name: {each.replicate.worker for each in records if name in each.arms} for name in arms}
    assert len(workers["compile"]) == 1 and len(workers["eager"] - workers["compile"]) >= 5 + is_quick_to_start
