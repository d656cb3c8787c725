import pytest

from tests.mutation import campaign, mutator, subjects


@pytest.mark.full
def test_nearly_every_mutant_that_changes_a_result_is_killed():
    found = list(campaign.verdicts(subjects.layernorm, "float16", seed=1))
    assert {verdict.mutant.kind for verdict in found if verdict.outcome == "quick"} == {
        *("constant", "bound", "operator", "rounding", "branch on size", "branch on calls")
    }
    assert campaign.killed_share(found, ("quick", "full")) >= 0.95


@pytest.mark.full
@pytest.mark.parametrize(("change", "differs"), [("10.0 -> 10.5", False), ("0.044715 -> 0.04695", True)])
def test_a_mutant_counts_only_if_it_changes_a_result(change, differs):
    mutant = next(each for each in mutator.mutants(subjects.gelu_tanh) if change in each.change)
    workload = campaign.workload_of(subjects.gelu_tanh, "float32", "quick")
    assert campaign.changes_a_result(workload, mutant, subjects.gelu_tanh) == differs
