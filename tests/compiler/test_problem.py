"""Problems in KernelBench's format, through the model compiler."""

import dataclasses
import gc
import weakref

import pytest
import torch

from kexp import devices, ops
from kexp.bench import jobs, validate
from kexp.bench.tolerance import Wrong
from kexp.bench.validate import Validator
from kexp.compiler.problem import compile_problem, propose
from kexp.kernels.family import Request, Unfit
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.runtime import FallbackError, load, packed
from kexp.search.bundling import write_bundle
from kexp.user.problem import define, problem_source
from kexp.user.problem.reading import stored_entry

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.library = nn.Linear(8, 8), nn.Linear(8, 8), torch
        self.state = torch.randn(8)

    def forward(self, x, mask):
        return {}

def get_inputs():
    return [torch.randn(5, 8), torch.ones(5, dtype=torch.bool)]

def get_init_inputs():
    return []
"""
CHAIN = "self.second(self.first(x).flip(0))"


@pytest.fixture
def problem(tmp_path, monkeypatch):
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (10, 1.0))

    def workload(forward=CHAIN, dtype="float32"):
        (tmp_path / "problem.py").write_text(PROBLEM.format(forward))
        return Workload(OpSpec("file", problem=problem_source(tmp_path / "problem.py", {})), (5, 8), dtype)

    return workload


def arguments_of(workload):
    return [x.clone() for x in ops.sample_arguments(workload, ops.timed_case(workload))]


@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        (CHAIN, "float32"),
        pytest.param(CHAIN, "bfloat16", marks=pytest.mark.full),
        ("self.second(self.first(x.mul_(2)).flip(0)), x", "float32"),
        ("self.second(self.first(x)[mask.nonzero()[:, 0]])", "float32"),
        ("setattr(self, 'state', self.first(x + self.state)) or self.second(self.state)", "float32"),
    ],
    ids=["a chain", "in bfloat16", "an edited input", "a forward that cannot be traced", "a replaced tensor"],
)
def test_a_compiled_problem_is_valid_on_its_own_weights_and_on_others(problem, forward, dtype):
    workload = problem(forward, dtype)
    [candidate] = propose(Request(workload, DeviceSpec(), 12))
    trial = Validator(workload, devices.make(DeviceSpec())).validate(stored_entry(candidate))
    assert (candidate.label, trial.status) == ("cpp/flat_forward", "valid"), trial.reason
    assert all(case.startswith("few_rows_strided") for case in trial.not_covered)


def test_its_sources_are_the_same_each_time(problem):
    """Studies and resumed runs know a candidate by their hash."""
    assert compile_problem(problem()).sha256 == compile_problem(problem()).sha256


def test_a_row_program_keeps_its_tuned_kernels(problem):
    names = [candidate.name for candidate in propose(Request(problem("x.softmax(1)"), DeviceSpec(), 3))]
    assert len(set(names)) == 3 and "flat_forward" not in names


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        ("x.sort()[0].flip(0)", False, "no kernel for any step"),
        ("x[mask.nonzero()[:, 0]]", False, "cannot be traced, since it calls nonzero"),
        (CHAIN, True, "not a row program"),
    ],
)
def test_a_forward_without_a_generated_kernel_is_no_candidate(problem, forward, backward, message):
    with pytest.raises(Unfit, match=message):
        propose(Request(dataclasses.replace(problem(forward), backward=backward), DeviceSpec(), 12))


@pytest.mark.parametrize(
    "forward",
    [f"{CHAIN} if mask.all() else x.flip(0)", f"{CHAIN} if len(mask.nonzero()) == 5 else x.flip(0)"],
    ids=["a guard fails", "no region runs"],
)
def test_a_call_that_would_run_eager_is_declined(problem, forward):
    workload = problem(forward)
    kernel, (x, mask, *weights) = stored_entry(compile_problem(workload)), arguments_of(workload)
    assert torch.is_tensor(kernel(x, mask, *weights))
    assert kernel(x, ~mask, *weights) is NotImplemented
    assert kernel(x, mask, *weights[:-2], weights[-2][:4], weights[-1][:4]) is NotImplemented
    assert kernel(x, mask, *weights[:-1], None) is NotImplemented


def test_a_call_that_is_declined_while_it_is_timed_is_a_fault(problem, tmp_path):
    workload = problem(f"{CHAIN} if mask.all() else x.flip(0)")
    candidate, (x, mask, *weights) = compile_problem(workload), arguments_of(workload)
    context = object.__new__(jobs.WorkerContext)  # its constructor would configure this process for timing
    context.load, context.device, context._kept = lambda *_: stored_entry(candidate), devices.make(DeviceSpec()), {}
    kernel = context.load_for_timing(jobs.Timer(workload, context.device, 0), candidate, "candidate")
    with pytest.raises(Wrong, match="declined a call while it was timed"):
        kernel(x, ~mask, *weights)


def test_code_that_has_changed_since_the_trace_is_reported_on_loading(problem, monkeypatch):
    candidate = compile_problem(problem())
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: x)
    with pytest.raises(FallbackError, match="forward"):
        stored_entry(candidate)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.mul_(2),
        lambda weight: setattr(weight, "data", weight.data * 2),
        lambda weight: setattr(weight, "data", weight.data.t()),
    ],
    ids=["in place", "uncounted", "other memory", "other strides"],
)
def test_a_bundle_follows_edits_of_the_weights_and_lets_them_go(problem, tmp_path, edit):
    workload = problem()
    (tmp_path / "bundle").mkdir()
    write_bundle(tmp_path / "bundle", DeviceSpec(), [(workload, compile_problem(workload))], {})
    model, arguments, eager = load(tmp_path / "bundle"), arguments_of(workload), define(workload.op.problem).model
    torch.testing.assert_close(model(*arguments[:2]), eager(*arguments))
    model(*arguments)
    assert packed.report(arguments).copies == 2
    edit(arguments[3])
    torch.testing.assert_close(model(*arguments), eager(*(x.clone() for x in arguments)))
    storage = weakref.ref(arguments[3].untyped_storage())
    del arguments
    gc.collect()
    assert storage() is None
