from dataclasses import replace

from kexp.records import Interval, ProblemResult
from kexp.search.scoring import problem_fields, scores


def result(status, best=None, **speedups):
    return ProblemResult("", "", status, "", best, {name: Interval(x, x, x) for name, x in speedups.items()})


def test_every_share_is_of_all_the_problems():
    results = [
        result("promoted", "cpp/a", eager=3, compile=2.5),
        result("promoted", "cpp/a", eager=2),  # torch.compile failed on it
        result("promoted", "compile/default", eager=1.5, compile=1.01),  # the baseline itself
        result("inconclusive", "cpp/a", eager=1.01, compile=1.01),
        result("rejected", "file/k.py", eager=0.5, compile=0.4),
        *map(result, ("wrong", "skipped", "failed", "no_solution", "no_candidate")),
    ]
    found = scores(results, ["eager", "compile"])
    assert found["fast_p"] == {"eager": {"0": 0.5, "1": 0.4, "2": 0.1}, "compile": {"0": 0.5, "1": 0.2, "2": 0.1}}
    assert (found["promoted"], found["generated"]) == ({"count": 3, "share": 0.3}, {"count": 2, "share": 0.2})
    assert found["untimed"] == {"eager": 0, "compile": 1}
    assert (found["doubtful"], scores([replace(results[0], disturbance="busy"), *results], [])["doubtful"]) == (0, 1)


def test_a_problem_with_no_valid_candidate_says_why():
    shape = {"decision": "rejected", "reason": "no candidate was valid", "best": None}
    stored = {"shapes": [shape], "run_id": "1", "notes": ["Uncalibrated.", "The cpp family is left out: no kernel"]}
    tried = [{"name": "k.py", "status": status, "reason": status} for status in ("not_covered", "wrong")]
    assert problem_fields(stored | {"candidates": tried}) == {"status": "wrong", "reason": "k.py: wrong", "run_id": "1"}
    assert problem_fields(stored | {"candidates": []})["reason"] == "The cpp family is left out: no kernel"


def test_a_problem_keeps_the_reason_why_its_times_are_doubtful():
    shape = {"decision": "promoted", "reason": "", "best": "a", "speedup": None, "time_ns": {}, "disturbance": "busy"}
    candidate = {"sha256": "a", "family": "cpp", "name": "k", "status": "valid"}
    assert problem_fields({"shapes": [shape], "run_id": "1", "candidates": [candidate]})["disturbance"] == "busy"
