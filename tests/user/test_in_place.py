"""Problems whose purpose is to update an argument."""

import pytest
import torch

from kexp import devices, ops
from kexp.bench import mutants, validate
from kexp.bench.timer import Timer
from kexp.bench.validate import Validator
from kexp.errors import KexpError
from kexp.kernels import aten
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.user import kernels
from kexp.user.problem import define, problem_source
from kexp.user.problem.reading import stored_entry

PROBLEM = """
import torch
{top}
class Model(torch.nn.Module):
    def forward(self, cache, key, slots):
        {write}
        return {result}

def get_inputs():
    return [torch.randn(64, 16), torch.randn(8, 16), torch.randperm(64)[:8]]

def get_init_inputs():
    return []
"""
RIGHT = "cache.index_copy_(0, slots, key)"


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (9, 1.0))
    with torch.no_grad():
        yield


def workload_of(folder, write="cache[slots] = key", result="cache", top=""):
    (folder / "problem.py").write_text(PROBLEM.format(top=top, write=write, result=result))
    return Workload(OpSpec("file", problem=problem_source(folder / "problem.py", {})), (64, 16))


def candidate(folder, workload, result, top="KEXP = {'in_place': ['cache']}"):
    (folder / "k.py").write_text(f"{top}\ndef kernel(cache, key, slots): return {result}")
    return kernels.propose(str(folder / "k.py"), workload)[0]


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (RIGHT, "passed"),
        ("cache.index_copy(0, slots, key)", "after the call, cache["),
        (f"({RIGHT}, key.zero_())[0]", "it changed its argument key"),
        (f"({RIGHT}, cache.as_strided((1,), (1,), 0).zero_())[0]", "cache, or the memory beside it"),
    ],
)
def test_a_kernel_must_make_the_update_and_no_other_write(tmp_path, result, reason):
    validator = Validator(workload := workload_of(tmp_path), devices.make(DeviceSpec()))
    assert reason in validator.validate(stored_entry(candidate(tmp_path, workload, result))).reason


@pytest.mark.parametrize(
    ("returned", "result", "reason", "written_back"),
    [
        ("cache", RIGHT, "passed", None),
        ("cache", "cache.index_copy(0, slots, key)", "passed", "cache"),
        ("key * 2, cache", "key * 2, cache.index_copy(0, slots, key)", "passed", "cache"),
        ("cache", "cache.index_copy(0, slots, key)[:1]", "its output has shape", None),
        ("cache", "cache.index_add(0, slots, key)", "elements are wrong", "cache"),
        ("key * 2", "key * 2", 'KEXP = {"in_place": []}', None),
    ],
)
def test_new_values_that_a_kernel_returns_are_written_back(tmp_path, returned, result, reason, written_back):
    validator = Validator(workload := workload_of(tmp_path, result=returned), devices.make(DeviceSpec()))
    kernel = stored_entry(candidate(tmp_path, workload, result, top=""))
    assert reason in validator.validate(kernel).reason
    assert getattr(kernel, "written_back", None) == written_back


def test_an_in_place_op_may_not_reuse_its_other_outputs(tmp_path):
    validator = Validator(workload := workload_of(tmp_path, result="key * 2"), devices.make(DeviceSpec()))
    reusing = candidate(
        tmp_path, workload, f"({RIGHT}, OUT.copy_(key * 2))[1]", "import torch\nOUT = torch.empty(8, 16)"
    )
    assert validator.validate(stored_entry(reusing)).failure.kind == "reused_output"


def test_the_validators_own_mutants_fail(tmp_path):
    assert list(mutants.blind_spots(Validator(workload_of(tmp_path), devices.make(DeviceSpec())))) == []


def test_no_arm_is_timed_with_a_copy(tmp_path):
    workload = workload_of(tmp_path, "cache.index_add_(0, slots, key)")
    timer = Timer(workload, devices.make(DeviceSpec()), 0)
    arms = {"eager": aten.baseline(workload), "mine": candidate(tmp_path, workload, "cache.index_add_(0, slots, key)")}
    loaded = {arm: stored_entry(each) for arm, each in arms.items()}
    for kernel in loaded.values():
        cache = timer.values[0].clone()
        assert kernel(cache, *timer.values[1:]) is cache
    assert timer.replicate({arm: lambda kernel=kernel: kernel for arm, kernel in loaded.items()}, 0).timings


@pytest.mark.parametrize(
    ("write", "top", "updates"),
    [
        ("cache[:8].copy_(key)", "", ("cache",)),
        ("cache.relu_()", "", ()),
        ("cache.relu_()", "KEXP = {'in_place': ['cache']}", ("cache",)),
        ("cache[slots] = key", "KEXP = {'in_place': []}", ()),
    ],
)
def test_a_write_by_index_is_the_purpose_unless_the_problem_says_otherwise(tmp_path, write, top, updates):
    assert ops.load(workload_of(tmp_path, write, top=top).op).updates == updates


def test_a_problem_cannot_declare_an_input_that_it_leaves_alone(tmp_path):
    with pytest.raises(KexpError, match="Those are: cache"):
        define(workload_of(tmp_path, top="KEXP = {'in_place': ['key']}").op.problem)
